//! Communicators that this rank has left, but that are not safe to free yet.
//!
//! MPI reuses a freed communicator's id, so a message still on its way could turn up in a later
//! group. Each is freed only when every member's last notice has arrived.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_core::Result;

use crate::calls::{check_thread, checked};
use crate::lock;
use crate::mailbox::Mailbox;
use crate::pending::poll_for;

static CLOSING: Mutex<Vec<Arc<Mutex<Mailbox>>>> = Mutex::new(Vec::new());

pub(crate) fn add(mailbox: Arc<Mutex<Mailbox>>) {
    lock(&CLOSING).push(mailbox);
    sweep();
}

/// Frees what can be freed now, and says whether that was everything.
pub(crate) fn sweep() -> bool {
    let mut closing = lock(&CLOSING);
    if check_thread().is_ok() {
        closing.retain(|mailbox| !settle(&mut lock(mailbox)).unwrap_or(true));
    }
    closing.is_empty()
}

/// Gives ranks that end together the time to free everything before MPI is finalised.
pub(crate) fn finish() {
    let _ = poll_for(Duration::from_secs(1), || Ok(sweep()));
    lock(&CLOSING).clear();
}

/// Whether there is no more to do for `mailbox`.
fn settle(mailbox: &mut Mailbox) -> Result<bool> {
    mailbox.pump()?;
    let quiet = mailbox.is_flushed()? && mailbox.left.len() == mailbox.peers;
    if quiet {
        // SAFETY: this is the last use of the communicator; MPI lets our receive on it end later.
        unsafe { checked!(MPI_Comm_free(&mut mailbox.comm.0))? };
    }
    // A failed communicator has collectives that never end, so it is never freed.
    Ok(quiet || mailbox.reported.is_some())
}
