//! The calling process as the first rank, with the launcher on a thread beside it.

use std::fs::File;
use std::sync::mpsc;

use dist_core::{Error, Result};
use dist_launch::{Caller, Launch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fault::run_rank;
use super::processes::collect;
use super::{AnyError, Spawn, Spawned};
use crate::{Engine, EngineConfig, Init, World, config_error};

impl Spawn {
    /// Runs `leader` as rank 0 on this thread, and `worker` on a fresh process for each other
    /// rank. Returns the leader's value once all have ended, or the first failure with its rank.
    ///
    /// The leader may borrow anything, and has this process's standard streams. When a worker
    /// fails the others are ended and the leader's calls fail, but nothing else interrupts it.
    /// No worker outlives this process. Workers start as under [`spawn`](crate::spawn()).
    ///
    /// ```standalone_crate
    /// use dist_runtime::{Result, Spawn, World};
    ///
    /// fn follow(world: &World, step: usize) -> Result<()> {
    ///     world.gather_value(&(step * world.rank()), 0).map(drop)
    /// }
    ///
    /// let mut seen = None;
    /// Spawn::new(3).lead(&10, follow, |world| world.gather_value(&0, 0).map(|all| seen = all))?;
    /// assert_eq!(seen, Some(vec![0_usize, 10, 20]));
    /// # Ok::<(), dist_runtime::Error>(())
    /// ```
    pub fn lead<P, T, E, F>(
        self,
        payload: &P,
        worker: F,
        leader: impl FnOnce(&World) -> Result<T, E>,
    ) -> Result<T>
    where
        P: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&World, P) -> Result<(), E> + 'static,
    {
        self.lead_with(&(), payload, worker, leader)
    }

    /// Like [`lead`](Self::lead), but each rank starts an [`Engine`] with `config`.
    ///
    /// This process is pinned like any rank, and gets its cores back before the call returns.
    /// The config's init method is not used.
    pub fn lead_engine<P, T, E, F>(
        self,
        config: &EngineConfig,
        payload: &P,
        worker: F,
        leader: impl FnOnce(&Engine) -> Result<T, E>,
    ) -> Result<T>
    where
        P: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&Engine, P) -> Result<(), E> + 'static,
    {
        let _unpin = config.pin.then(dist_affinity::Unpin::on_drop);
        // Only on the launcher's store does this rank learn that a worker has failed to start.
        let config = EngineConfig { init_method: None, ..config.clone() };
        self.lead_with(&config, payload, worker, leader)
    }

    fn lead_with<W, P, T, E, F>(
        mut self,
        config: &W::Config,
        payload: &P,
        worker: F,
        leader: impl FnOnce(&W) -> Result<T, E>,
    ) -> Result<T>
    where
        W: Spawned,
        P: Serialize + DeserializeOwned,
        E: Into<AnyError>,
        F: FnOnce(&W, P) -> Result<(), E> + 'static,
    {
        let (mut commands, mailboxes, start) = self.prepare(1, config, payload, worker)?;
        self.check_devices()?;
        let (seat, seated) = mpsc::channel();
        let has_result = |file: &File| file.metadata().is_ok_and(|it| it.len() > start);
        let (launch, mailboxes): (&Launch, &[File]) = (&self.launch, &mailboxes);
        std::thread::scope(|scope| {
            let launcher = std::thread::Builder::new().name("dist-launcher".into());
            let launcher = launcher.spawn_scoped(scope, move || {
                launch.run_beside(
                    |rank| commands[rank].take().expect("spawn never restarts"),
                    &move |caller| drop(seat.send(caller)),
                    &|rank| has_result(&mailboxes[rank - 1]),
                )
            });
            let launcher = launcher.map_err(|cause| Error::io("start a thread", cause))?;
            let led = seated.recv().ok().map(|mut caller: Caller| {
                let mut init = Init::new().environment(caller.variables.clone());
                init.is_launcher = true;
                let started = W::start(config, init);
                let (result, started) =
                    run_rank(caller.rank, started, |it| leader(it).map_err(Into::into));
                match &result {
                    Ok(_) => caller.succeed(),
                    Err(_) => started.iter().for_each(|it| it.world_group().abort(super::FAILED)),
                }
                // First, so that a worker that is stuck cannot hold up the drop of the world.
                drop(caller);
                result
            });
            let outcome = launcher.join().unwrap_or_else(|it| std::panic::resume_unwind(it))?;
            let (value, fault) = led.map_or((None, None), |led| match led {
                Ok(value) => (Some(value), None),
                Err(fault) => (None, Some(fault)),
            });
            collect::<()>(mailboxes, start, &outcome, fault)?;
            Ok(value.expect("a job whose first rank never ran has failed"))
        })
    }

    /// The GPU runtimes read this process's own variables, which are not ours to set.
    fn check_devices(&self) -> Result<()> {
        for (name, value) in &self.variables {
            let text = name.display().to_string();
            let lists_gpus = text.ends_with("_VISIBLE_DEVICES") || text == "CUDA_DEVICE_ORDER";
            if lists_gpus && std::env::var_os(name).as_ref() != Some(value) {
                return Err(config_error(format!(
                    "Spawn::env cannot set {text} for this process, which would then number its \
                     GPUs unlike the other ranks; start the program with it"
                )));
            }
        }
        Ok(())
    }
}
