//! Noticing at once that a rank has died in a roll call, on a store that leases keys.

use super::{Entry, Process, RollCall, decode, encode};
use crate::membership::alive_key;
use crate::store::Gather;
use crate::{Error, ErrorKind, Result};

/// What another rank knows of rank 0.
pub(super) enum Leader {
    Unseen,
    InRound(Option<Vec<u8>>),
    AtWork,
}

pub(super) fn rounds_key(session: &str) -> String {
    format!("{session}/rounds")
}

fn key(session: &str, rank: usize) -> String {
    format!("{session}/{}", alive_key(rank))
}

impl RollCall<'_> {
    /// Returns the process that has this rank's lease already, if one has.
    pub(super) fn lease(&self, me: &Entry, session: &str) -> Result<Option<Process>> {
        let Some(leases) = self.leases else { return Ok(None) };
        let holder = leases.lease(&key(session, self.rank), &encode(me)?)?;
        holder.map(|entry| Ok(decode::<Entry>(&entry)?.process)).transpose()
    }

    /// For rank 0, between its waits.
    pub(super) fn count_round(&self, session: &str) -> Result<()> {
        self.leases.map_or(Ok(()), |_| self.store.add(&rounds_key(session), 1).map(drop))
    }

    /// Whether rank 0 has been seen at work, and has no lease any more. A lease alone proves
    /// nothing, since that of an earlier run's rank 0 can outlast it.
    pub(super) fn has_lost_leader(&self, session: &str, seen: &mut Leader) -> Result<bool> {
        let Some(leases) = self.leases else { return Ok(false) };
        match seen {
            Leader::AtWork => return Ok(leases.try_get(&key(session, 0))?.is_none()),
            Leader::Unseen => *seen = Leader::InRound(self.store.try_get(&rounds_key(session))?),
            Leader::InRound(round) => {
                if *round != self.store.try_get(&rounds_key(session))? {
                    *seen = Leader::AtWork;
                }
            }
        }
        Ok(false)
    }

    /// A process that has handed in one of the `cards`, and whose lease is gone or a successor's.
    pub(super) fn find_lost(&self, session: &str, cards: &Gather<'_>) -> Result<Option<Process>> {
        let Some(leases) = self.leases else { return Ok(None) };
        let came = (1..).zip(&cards.values).filter(|(_, card)| !card.is_empty());
        let held = leases.multi_get(&Vec::from_iter(came.clone().map(|it| key(session, it.0))))?;
        let lost = came.zip(held).find(|((_, card), lease)| lease != *card);
        lost.map(|((_, card), _)| Ok(decode::<Entry>(card)?.process)).transpose()
    }
}

pub(super) fn lost(process: &Process) -> Error {
    let message = format!("{process} died or was cut off while it waited for the others");
    Error::new(ErrorKind::PeerLost, message).with_peer(process.rank)
}
