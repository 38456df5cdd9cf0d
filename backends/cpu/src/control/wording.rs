//! The errors that name a rank.

use dist_core::{Error, ErrorKind};

use super::Protocol;
use super::message::{Loss, LossKind};
use super::peers::Gone;
use crate::members::GroupId;

impl Protocol {
    pub(super) fn global(&self, peer: usize) -> usize {
        self.world.globals[peer]
    }

    /// Such as `rank 2 (node7, pid 4711)`.
    pub(crate) fn describe(&self, peer: usize) -> String {
        match self.roster() {
            Some(roster) => roster[peer].process.to_string(),
            None => format!("rank {}", self.global(peer)),
        }
    }

    pub(crate) fn lost(&self, peer: usize, what_happened: &str) -> Error {
        Error::new(ErrorKind::PeerLost, format!("{} {what_happened}", self.describe(peer)))
            .with_peer(self.global(peer))
    }

    pub(super) fn describe_loss(&self, &Loss { peer, witness, ref kind }: &Loss) -> Error {
        match kind {
            LossKind::Died if peer != self.me() => self.lost(peer, "died"),
            // Neither end is lost, so neither is blamed.
            LossKind::Died | LossKind::Reset => {
                let [a, b] = [peer.min(witness), peer.max(witness)].map(|it| self.describe(it));
                let message = format!("the connection between {a} and {b} was reset");
                Error::new(ErrorKind::PeerLost, message)
            }
            LossKind::Unreachable(cause) => {
                let witness = self.global(witness);
                let at =
                    self.roster().map(|it| format!(" at {}", it[peer].address)).unwrap_or_default();
                self.lost(peer, &format!("cannot be reached from rank {witness}{at} ({cause})"))
            }
            LossKind::Exhausted(cause) => {
                let who = self.describe(peer);
                let message =
                    format!("{who} cannot open a connection ({cause}); raise `ulimit -n`");
                Error::new(ErrorKind::LimitExceeded, message).with_peer(self.global(peer))
            }
        }
    }

    /// The error for waiting on `peer`, which has left group `id`. One that left because of a
    /// failure is not the one to blame.
    pub(crate) fn missed(&self, id: GroupId, peer: usize) -> Error {
        let parent = self.forming.get(&id).copied().flatten();
        let known =
            || self.departures(id).chain(parent.into_iter().flat_map(|it| self.departures(it)));
        let Some(departure) = known().find(|it| it.peer == peer) else {
            // It had gone before it was asked, so it could not pass its cause on.
            return known().find_map(|it| it.cause.clone()).unwrap_or_else(|| self.vanished(peer));
        };
        departure.cause.clone().unwrap_or_else(|| {
            let when = match departure.next {
                _ if self.forming.contains_key(&id) => " before it joined".to_owned(),
                0 => String::new(),
                1 => " before its first collective".to_owned(),
                next => format!(" after collective #{}", next - 1),
            };
            self.lost(peer, &format!("exited or dropped the group{when}, and was missed"))
        })
    }

    fn vanished(&self, peer: usize) -> Error {
        match (self.gone.get(&peer), self.roster()) {
            (Some(Gone::Unexplained), Some(roster)) => {
                self.lost(peer, &format!("is gone (nothing listens at {})", roster[peer].address))
            }
            _ => self.lost(peer, "exited or dropped the group, and was missed"),
        }
    }
}
