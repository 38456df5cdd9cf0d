//! The errors that name a rank.

use std::io;

use dist_core::{Error, ErrorKind};

use super::Control;
use super::message::Departure;

impl Control {
    /// Such as `rank 2 (node7, pid 4711)`.
    pub(crate) fn describe(&self, rank: usize) -> String {
        match self.roster().get(rank) {
            Some(member) => member.process.to_string(),
            None => format!("rank {}", self.global(rank)),
        }
    }

    pub(super) fn lost(&self, rank: usize, what_happened: &str) -> Error {
        Error::new(ErrorKind::PeerLost, format!("{} {what_happened}", self.describe(rank)))
            .with_peer(self.global(rank))
    }

    /// The error for a connection to `peer` that ended with `cause` and no goodbye.
    pub(crate) fn cut_off(&self, peer: usize, cause: &io::Error) -> Error {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        match cause.kind() {
            BrokenPipe | ConnectionReset | UnexpectedEof => self.lost(peer, "died"),
            ConnectionRefused => {
                let at = self.roster().get(peer).map(|member| format!(" at {}", member.address));
                self.lost(peer, &format!("is gone (nothing listens{})", at.unwrap_or_default()))
            }
            _ => {
                let me = self.global(self.rank);
                self.lost(peer, &format!("cannot be reached from rank {me} ({cause})"))
            }
        }
    }

    /// A rank that left because of a failure is not the one to blame.
    pub(super) fn departed(&self, departure: &Departure) -> Error {
        departure.cause.clone().unwrap_or_else(|| {
            let when = match departure.completed {
                0 => "before its first collective".to_owned(),
                completed => format!("after collective #{completed}"),
            };
            self.lost(
                departure.rank,
                &format!("exited or dropped the group {when}, and was missed"),
            )
        })
    }

    pub(crate) fn counts_differ(&self, sender: usize, sent: usize, expected: usize) -> Error {
        let (sender, me) = (self.global(sender), self.global(self.rank));
        let message = format!(
            "mismatch: rank {sender} sends {sent} elements to rank {me}, which expects {expected}"
        );
        Error::new(ErrorKind::Mismatch, message).with_peer(sender)
    }
}
