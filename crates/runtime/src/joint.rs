//! A joint world: ranks of separate jobs, each of which has its own launcher and its own world.

use dist_core::{Backends, Device, Error, ErrorKind, Result};
use dist_env::{Endpoint, Environment, Identity, Settings};

use crate::init::{find_backends, gpu_for};
use crate::registry::Choice;
use crate::{Init, World, config_error, meet};

/// The name of a joint world's group, by which errors tell it from a job's own.
const NAME: &str = "joint";
/// The advice when a rank is claimed twice or sizes differ.
pub(crate) const NUMBERING: &str = "number the ranks of all the jobs together, each once, and \
                                    give as the world size how many take part in all the jobs";

impl Init {
    /// Forms a new world of ranks from separate jobs, such as a trainer and an inference server.
    ///
    /// Each rank that takes part gives its own job's world, the same `address` and `secret`, and
    /// its [`rank`](Self::rank) in the new world and that world's [size](Self::world_size). The
    /// address is `HOST:PORT`: a free port on the host of the new rank 0.
    ///
    /// The rank keeps the device, backends and settings of `own`, unless this builder has others.
    /// Nothing that its launcher set counts. A failure in either world leaves the other unharmed,
    /// and the address is free again once rank 0 has dropped the new world or died.
    ///
    /// ```no_run
    /// # let (secret, mut weights) = ("", [0.0_f32; 4]);
    /// use dist_runtime::Init;
    ///
    /// // A server's ranks follow one rank of the trainer, which is rank 0.
    /// let own = dist_runtime::init()?;
    /// let init = Init::new().rank(1 + own.rank()).world_size(1 + own.size());
    /// init.connect_jobs(&own, "trainer0:29600", secret)?.broadcast(&mut weights, 0)?;
    /// # Ok::<(), dist_runtime::Error>(())
    /// ```
    pub fn connect_jobs(self, own: &World, address: &str, secret: &str) -> Result<World> {
        let at = parse_address(address)?;
        let (Some(rank), Some(size)) = (self.rank, self.world_size) else {
            return Err(config_error(
                "connect_jobs needs this rank's number in the joint world, and that world's size; \
                 give them with Init::rank and Init::world_size",
            ));
        };
        let settings = self.joint_settings(own, &at, secret)?;
        let (backends, device) = self.joint_backends(own, &settings)?;
        let no_launcher = Environment::default();
        let connect = || {
            let me = Identity::resolve(&no_launcher, &settings, Some(rank), Some(size))?;
            let job = meet::join(&no_launcher, settings, &me, meet::Way::Joint, Some(&backends))?;
            let options = job.options_on(device);
            let world = job.form_world(NAME, backends, options).map_err(advise_on_settings)?;
            // Shows rank 0 that nobody needs its store to finish forming the world. To keep that up
            // for the other job would hold up this one, and keep the address from its successor.
            world.barrier()?;
            world.job().server.iter().for_each(|server| server.wait_for_nobody());
            Ok(world)
        };
        connect().map_err(|error| explain(&error, &at, rank))
    }

    /// Those of `own`, less whatever says how and with whom its own job meets.
    fn joint_settings(&self, own: &World, at: &Endpoint, secret: &str) -> Result<Settings> {
        if secret.trim().is_empty() {
            return Err(config_error(
                "the secret of a joint world is empty; give every rank the same long random text",
            ));
        }
        let meeting = [
            ("init_method", &*format!("tcp://{at}")),
            ("token", secret),
            ("job_id", "joint world"),
            ("launcher", "none"),
            ("store_host", "auto"),
        ];
        let fix = |mut settings: Settings| {
            meeting.iter().try_for_each(|(key, value)| settings.set(key, value)).map(|()| settings)
        };
        let settings = self.overridden(fix(own.job().settings().clone())?)?;
        if self.store.is_some() || self.environment.is_some() || settings != fix(settings.clone())?
        {
            return Err(config_error(
                "a joint world meets by its address and secret alone; give connect_jobs no store, \
                 environment, init method, token, job id, launcher or store host",
            ));
        }
        Ok(settings)
    }

    fn joint_backends(&self, own: &World, settings: &Settings) -> Result<(Backends, Device)> {
        let name = settings.get("backend").unwrap_or("cpu");
        if self.backends.is_none() && Choice::parse(name)?.host == "mpi" {
            return Err(config_error(
                "the backend mpi reaches only the ranks of one job; give the joint world another, \
                 as with Init::backend(\"cpu\")",
            ));
        }
        let device = self.device.unwrap_or(own.device());
        Ok(match &self.backends {
            Some(backends) => (backends.clone(), device),
            None if !self.sets("backend") && self.device.is_none_or(|it| it == own.device()) => {
                (own.backends.clone(), device)
            }
            None => match find_backends(settings, self.device)? {
                (backends, false) => (backends, Device::Host),
                // The local rank in the joint world would choose another rank's GPU.
                (backends, true) if device == Device::Host => {
                    (backends, gpu_for(own.job().local_rank())?)
                }
                (backends, true) => (backends, device),
            },
        })
    }
}

/// The error does not quote the text, which is the secret if the two were swapped.
fn parse_address(text: &str) -> Result<Endpoint> {
    let text = text.trim();
    let at = Endpoint::parse(text.strip_prefix("tcp://").unwrap_or(text), None);
    at.ok().filter(|at| at.port != 0).ok_or_else(|| {
        config_error(
            "the address of a joint world must be HOST:PORT or [::1]:PORT, with the host of its \
             rank 0 and a free port other than 0",
        )
    })
}

/// Says which world is meant, and what an absent rank has to do.
fn explain(error: &Error, at: &Endpoint, rank: usize) -> Error {
    let fix = match error.kind() {
        ErrorKind::Timeout => {
            "\n  each rank that the world size counts must call connect_jobs, with this address \
             and the same secret"
        }
        _ => "",
    };
    reworded(error, &format!("cannot be rank {rank} of the joint world at {at}: {error}{fix}"))
}

/// For an error from comparing the settings of ranks that have all met.
pub(crate) fn advise_on_settings(error: Error) -> Error {
    if error.kind() != ErrorKind::Mismatch {
        return error;
    }
    let fix = "each rank brings its own job's settings; give all the same with Init::set";
    reworded(&error, &format!("{error}\n  {fix}"))
}

/// Adds a pointer to [`Init::connect_jobs`] to an error of `init`, for a rank that was given its
/// place by hand. `launched` is the size of the job that its launcher started, if one did.
pub(crate) fn suggest(error: Error, size: usize, launched: Option<usize>) -> Error {
    let is_likely = match error.kind() {
        ErrorKind::Unauthorized => true,
        ErrorKind::Timeout => launched.is_some_and(|launched| launched != size),
        _ => false,
    };
    if !is_likely {
        return error;
    }
    let hint = "to join ranks of separate jobs in one world, call Init::connect_jobs";
    reworded(&error, &format!("{error}\n  {hint}"))
}

fn reworded(error: &Error, message: &str) -> Error {
    error.peer().into_iter().fold(Error::new(error.kind(), message), Error::with_peer)
}
