//! How the ranks of a host come to map the same memory.
//!
//! The first of them makes a file that has no name, and passes its descriptor to each of the
//! others over a local socket. So nothing is left after a crash, the size of `/dev/shm` does not
//! matter, and only a process of the same user that was given the descriptor can open it.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, Result};
use memmap2::{MmapOptions, MmapRaw};

use crate::control::Control;
use crate::sys::{self, Mailbox};

#[derive(Debug)]
pub(crate) struct Handoff {
    pub(crate) mailbox: Mailbox,
    /// The group's ranks on this host, in order.
    pub(crate) neighbours: Vec<usize>,
}

impl Handoff {
    /// Maps `bytes` of zeroed memory that all neighbours share. They all make this call.
    pub(crate) fn map(
        &self,
        bytes: usize,
        control: &Control,
        timeout: Duration,
    ) -> Result<MmapRaw> {
        let failed = |cause: io::Error| {
            let me = control.describe(control.rank);
            Error::io(format_args!("share {bytes} bytes of memory on {me}"), cause)
                .with_peer(control.global(control.rank))
        };
        let file = if self.neighbours[0] == control.rank {
            let file = sys::anonymous_file(bytes).map_err(failed)?;
            for &rank in &self.neighbours[1..] {
                match sys::post(&control.roster()[rank].mailbox, &control.session, &file) {
                    Err(cause) if is_hang_up(&cause) => {
                        return Err(control.gone(rank));
                    }
                    posted => posted.map_err(failed)?,
                }
            }
            file
        } else {
            self.receive(control, timeout, failed)?
        };
        if file.metadata().map_err(failed)?.len() != bytes as u64 {
            return Err(failed(io::Error::other("it has another size on the first rank")));
        }
        MmapOptions::new().len(bytes).map_raw(&file).map_err(failed)
    }

    fn receive(
        &self,
        control: &Control,
        timeout: Duration,
        failed: impl Fn(io::Error) -> Error,
    ) -> Result<File> {
        let (started, giver) = (Instant::now(), self.neighbours[0]);
        loop {
            let trouble = control.failure().or_else(|| control.departure_of(giver));
            let slice = Duration::from_millis(20);
            if let Some(file) = self.mailbox.receive(&control.session, slice).map_err(&failed)? {
                return Ok(file);
            }
            if let Some(error) = trouble {
                return Err(error);
            }
            if started.elapsed() >= timeout {
                let message = format!(
                    "{} did not share its memory within {timeout:?}",
                    control.describe(giver)
                );
                return Err(
                    Error::new(ErrorKind::Timeout, message).with_peer(control.global(giver))
                );
            }
        }
    }
}

fn is_hang_up(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
    matches!(cause.kind(), BrokenPipe | ConnectionRefused | ConnectionReset)
}
