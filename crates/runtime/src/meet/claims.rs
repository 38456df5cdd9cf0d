//! Tells a rank that comes after its world has formed why it is waiting in vain.
//!
//! Each rank of a running world leases a key, which the server frees when that rank leaves.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use dist_core::auth::random_id;
use dist_core::{Error, ErrorKind, PrefixStore, Result, Store};
use dist_store::TcpStore;
use serde::{Deserialize, Serialize};

/// How long a claim's last holder gets to be seen leaving.
const HANDOVER: Duration = Duration::from_millis(500);

#[derive(Debug, Serialize, Deserialize)]
struct Claim {
    /// Unlike a pid, unique among containers. A forked child has its parent's.
    process: String,
    host: String,
    pid: u32,
    world_size: usize,
}

/// One rank's view of the claims.
#[derive(Debug)]
pub(super) struct Claims<'a> {
    client: &'a TcpStore,
    prefix: String,
    rank: usize,
    mine: Claim,
    advice: Option<&'static str>,
}

impl<'a> Claims<'a> {
    pub(super) fn new(client: &'a TcpStore, meeting: &super::Meeting<'_>) -> Self {
        static THIS_PROCESS: OnceLock<String> = OnceLock::new();
        let mine = Claim {
            process: THIS_PROCESS.get_or_init(|| random_id().unwrap_or_default()).clone(),
            host: meeting.host.clone(),
            pid: std::process::id(),
            world_size: meeting.me.world_size,
        };
        // A launcher's next attempt must not find the claims of a node that was cut off.
        // Our launcher's keys end with a number that counts free restarts too.
        let own = meeting.launcher_keys.as_ref().and_then(|it| it.rsplit('/').next()?.parse().ok());
        let attempt = own.unwrap_or(meeting.me.attempt);
        let prefix = format!("dist/{}/claims/{attempt}", meeting.credentials.job_id);
        Self { client, prefix, rank: meeting.me.rank, mine, advice: meeting.advice() }
    }

    pub(super) fn take(&self) -> Result<()> {
        if self.client.is_pytorch() {
            return Ok(());
        }
        let claim = dist_core::codec::encode(&self.mine)
            .map_err(|cause| Error::new(ErrorKind::Protocol, cause.to_string()))?;
        self.client.lease(&format!("{}/{}", self.prefix, self.rank), &claim).map(drop)
    }

    /// Fails if a running world has this rank already, or is too small to have it.
    pub(super) fn check(&self) -> Result<()> {
        let Some(objection) = self.objection()? else { return Ok(()) };
        let began = Instant::now();
        while began.elapsed() < HANDOVER {
            std::thread::sleep(Duration::from_millis(20));
            if self.objection() == Ok(None) {
                return Ok(());
            }
        }
        Err(Error::new(ErrorKind::Mismatch, objection).with_peer(self.rank))
    }

    fn holder(&self, rank: usize) -> Result<Option<Claim>> {
        let claim = self.client.try_get(&format!("{}/{rank}", self.prefix))?;
        Ok(claim.and_then(|claim| dist_core::codec::decode(&claim).ok()))
    }

    fn objection(&self) -> Result<Option<String>> {
        let (rank, Claim { process, host, pid, world_size }) = (self.rank, &self.mine);
        if let Some(rival) =
            self.holder(rank)?.filter(|it| it.process != *process || it.pid != *pid)
        {
            return Ok(Some(format!(
                "two processes claim rank {rank}: pid {} on {} and pid {pid} on {host}\n  the first \
                 is in a running job; {}",
                rival.pid,
                rival.host,
                self.advice.unwrap_or("give each process its own rank, and each job its own port")
            )));
        }
        let advice = self.advice.map(|advice| format!("\n  {advice}")).unwrap_or_default();
        Ok(self.holder(0)?.filter(|leader| rank >= leader.world_size).map(|leader| {
            format!(
                "ranks disagree on the world size: rank {rank} ({host}, pid {pid}) has \
                 {world_size}, but the running job of rank 0 ({}, pid {}) has {}{advice}",
                leader.host, leader.pid, leader.world_size
            )
        }))
    }
}

/// A store that checks the claims after each wait: a world can form while a rank arrives.
#[derive(Debug)]
pub(super) struct CheckingClaims<'a> {
    pub(super) keys: PrefixStore,
    pub(super) claims: &'a Claims<'a>,
}

impl Store for CheckingClaims<'_> {
    forward_all_but_get!(keys);

    fn get(&self, key: &str, timeout: Duration) -> Result<Vec<u8>> {
        self.keys.get(key, timeout).or_else(|error| self.claims.check().and(Err(error)))
    }
}
