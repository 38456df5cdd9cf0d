//! Communicators that this rank has left, but that are not safe to free yet.
//!
//! MPI reuses a freed communicator's id, so a message still on its way could turn up in a later
//! group. Each is freed only when every member's last packet has arrived.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_core::Result;
use dist_core::fork::lock;

use crate::calls::{check_thread, checked};
use crate::control::ControlChannel;
use crate::pending::poll_for;

static CLOSING: Mutex<Vec<Arc<Mutex<ControlChannel>>>> = Mutex::new(Vec::new());

pub(crate) fn add(control: Arc<Mutex<ControlChannel>>) {
    lock(&CLOSING).push(control);
    sweep();
}

/// Frees what can be freed now, and says whether that was everything.
pub(crate) fn sweep() -> bool {
    let mut closing = lock(&CLOSING);
    if check_thread().is_ok() {
        closing.retain(|control| !settle(&mut lock(control)).unwrap_or(true));
    }
    closing.is_empty()
}

/// Gives ranks that end together the time to free everything before MPI is finalised.
pub(crate) fn finish() {
    let _ = poll_for(Duration::from_secs(1), || Ok(sweep()));
    lock(&CLOSING).clear();
}

/// Whether there is no more to do for `control`.
fn settle(control: &mut ControlChannel) -> Result<bool> {
    control.poll()?;
    let quiet = control.is_flushed()? && control.left.len() == control.peers;
    if quiet {
        // SAFETY: this is the last use of the communicator; MPI lets our receive on it end later.
        unsafe { checked!(MPI_Comm_free(&mut control.comm.0))? };
    }
    // A failed communicator has collectives that never end, so it is never freed.
    Ok(quiet || control.reported.is_some())
}
