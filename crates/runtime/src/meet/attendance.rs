//! Notices a rank that dies while a joint world forms, since no launcher then ends the others.
//!
//! A rank that answers a roll call takes a number `N`, leases `alive/N` and then sets `came/N`. It
//! has died if only the second is left. Rank 0 looks after each of its waits.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_core::fork::lock;
use dist_core::{Error, ErrorKind, Result, Store};

use super::Meeting;
use super::hosted::StoreHandle;

const COUNTER: &str = "dist/attendance";

/// The joint world's store, whose waits on rank 0 fail once a rank that has come is dead.
#[derive(Debug)]
pub(crate) struct Attendance {
    store: Arc<StoreHandle>,
    /// The numbers that rank 0 watches. While ranks still come, the range has no end.
    watched: Mutex<Range<i64>>,
    /// This rank's latest lease.
    lease: Mutex<Option<String>>,
}

fn key(kind: &str, number: i64) -> String {
    format!("{COUNTER}/{kind}/{number}")
}

impl Attendance {
    pub(super) fn new(store: Arc<StoreHandle>) -> Self {
        Self { store, watched: Mutex::default(), lease: Mutex::default() }
    }

    /// Holds roll calls until one ends for another reason than a death. So a rank that dies
    /// while it waits is as if it had never come, and its successor takes its place.
    pub(super) fn repeat<T>(&self, rank: usize, roll_call: impl Fn() -> Result<T>) -> Result<T> {
        loop {
            if rank == 0 {
                self.forget()?;
                *lock(&self.watched) = self.next_number()?..i64::MAX;
            }
            match roll_call() {
                Err(error) if error.kind() == ErrorKind::PeerLost && error.peer().is_some() => {}
                Err(error) => {
                    // Ends the lease, so that the others hear this rank's reason and not of a death.
                    let _ = lock(&self.lease).take().map(|key| self.store.set(&key, b"+"));
                    return Err(error);
                }
                met => return met,
            }
        }
    }

    /// For every rank but 0, before it hands in its card.
    pub(super) fn arrive(&self, meeting: &Meeting<'_>) -> Result<()> {
        let number = self.store.add(COUNTER, 1)?;
        self.store.client.lease(&key("alive", number), b"+")?;
        *lock(&self.lease) = Some(key("alive", number));
        let (rank, host, pid) = (meeting.me.rank, &meeting.host, std::process::id());
        self.store.set(&key("came", number), format!("{rank} ({host}, pid {pid})").as_bytes())
    }

    /// For rank 0, once it has every card.
    pub(super) fn close(&self) -> Result<()> {
        let numbers = self.numbers()?;
        *lock(&self.watched) = numbers;
        self.check()
    }

    /// Once every rank has the world. From then on the store ends with rank 0's world: to wait
    /// for the other job would hold up this one, and keep the address from its successor.
    pub(crate) fn finish(&self) -> Result<()> {
        self.store.server.iter().for_each(|server| server.wait_for_nobody());
        self.forget()
    }

    fn next_number(&self) -> Result<i64> {
        Ok(self.store.add(COUNTER, 0)?.saturating_add(1))
    }

    fn numbers(&self) -> Result<Range<i64>> {
        let watched = lock(&self.watched).clone();
        Ok(if watched.end == i64::MAX { watched.start..self.next_number()? } else { watched })
    }

    fn forget(&self) -> Result<()> {
        let changes = Vec::from_iter(self.numbers()?.map(|number| (key("came", number), None)));
        *lock(&self.watched) = 0..0;
        self.store.multi_write(&changes)
    }

    fn check(&self) -> Result<()> {
        let numbers = self.numbers()?;
        let read = |kind| {
            self.store.multi_get(&Vec::from_iter(numbers.clone().map(|number| key(kind, number))))
        };
        // In the opposite order to that in which they are written.
        let mut ranks = read("came")?.into_iter().zip(read("alive")?);
        let Some((who, _)) = ranks.find(|(came, alive)| !came.is_empty() && alive.is_empty())
        else {
            return Ok(());
        };
        let who = String::from_utf8_lossy(&who);
        let rank = who.split(' ').next().and_then(|rank| rank.parse().ok()).unwrap_or_default();
        Err(Error::new(ErrorKind::PeerLost, format!("rank {who} died")).with_peer(rank))
    }
}

impl Store for Attendance {
    forward_all_but_get!(store);

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        let value = self.store.get(key, timeout);
        self.check().and(value)
    }
}
