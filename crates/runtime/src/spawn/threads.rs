//! One thread for each rank.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use dist_core::auth::Token;
use dist_core::{Error, ErrorKind, MemoryStore, Result, Store};

use super::AnyError;
use super::fault::{Fault, run_rank};
use crate::{Init, World};

/// Runs `worker` on `ranks` threads that form a world of their own, and returns each rank's
/// value, or the first error or panic with its rank.
///
/// A failure wakes the other ranks' calls with an error. Threads cannot be killed, so this
/// returns only when all have ended. [`Init::spawn_threads`] takes settings.
///
/// ```
/// let ranks = dist_runtime::spawn_threads(3, |world| world.all_gather_value(&world.rank()))?;
/// assert_eq!(ranks, [[0, 1, 2]; 3]);
/// # Ok::<(), dist_runtime::Error>(())
/// ```
pub fn spawn_threads<T: Send, E: Into<AnyError>>(
    ranks: usize,
    worker: impl Fn(&World) -> Result<T, E> + Sync,
) -> Result<Vec<T>> {
    Init::new().spawn_threads(ranks, worker)
}

impl Init {
    /// [`spawn_threads`] with this builder's settings and backends.
    pub fn spawn_threads<T: Send, E: Into<AnyError>>(
        self,
        ranks: usize,
        worker: impl Fn(&World) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>> {
        let token = self.settings()?.token().map_or_else(Token::generate, Ok)?;
        let store = Arc::new(UntilFailure::default());
        let init = self.set("token", token.expose()).store(store.clone());
        let init = init.world_size(ranks).rank(0);
        init.identity()?;
        let run = |rank| {
            let world = init.clone().rank(rank).connect();
            let (result, world) = run_rank(rank, world, |world| worker(world).map_err(Into::into));
            if result.is_err() {
                let _ = store.failed.set(rank);
                world.inspect(|world| world.abort(super::FAILED));
            }
            result
        };
        let results = std::thread::scope(|scope| {
            let start = |rank| {
                let thread = std::thread::Builder::new().name(format!("rank {rank}"));
                thread.stack_size(8 << 20).spawn_scoped(scope, move || run(rank)).map_err(|cause| {
                    let _ = store.failed.set(rank);
                    Error::io(format!("start a thread for rank {rank}"), cause)
                })
            };
            let threads: Vec<_> = (0..ranks).map(start).collect::<Result<_>>()?;
            let joined = threads.into_iter().map(|thread| thread.join());
            Ok(joined
                .map(|result| result.unwrap_or_else(|p| std::panic::resume_unwind(p)))
                .collect::<Vec<_>>())
        })?;
        let mut faults = Vec::new();
        let values =
            results.into_iter().filter_map(|result| result.map_err(|f| faults.push(f)).ok());
        let values = values.collect();
        Fault::first(faults, None).map_or(Ok(values), |fault| Err(fault.error))
    }
}

/// A store whose waits end once a rank has failed, as it may have before any group exists.
#[derive(Debug, Default)]
struct UntilFailure {
    keys: MemoryStore,
    failed: OnceLock<usize>,
}

impl Store for UntilFailure {
    forward_all_but_get!(keys);

    fn get(&self, key: &str, mut timeout: Duration) -> Result<Vec<u8>> {
        const SLICE: Duration = Duration::from_millis(500);
        loop {
            let value = self.keys.get(key, timeout.min(SLICE));
            timeout = timeout.saturating_sub(SLICE);
            match (&value, self.failed.get()) {
                (Err(_), Some(&rank)) => {
                    let error = Error::new(ErrorKind::Aborted, format!("rank {rank} failed"));
                    return Err(error.with_peer(rank));
                }
                (Err(_), None) if !timeout.is_zero() => {}
                _ => return value,
            }
        }
    }
}
