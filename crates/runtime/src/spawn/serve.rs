//! The side of a process that was spawned.

use std::any::{TypeId, type_name};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::parent_id;
use std::sync::atomic::{AtomicBool, Ordering};

use dist_core::{Error, Group, Result};
use dist_env::Environment;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::AnyError;
use super::fault::{Fault, run_rank};
use super::mailbox::{decode, encode, read_from};
use crate::{Engine, EngineConfig, Init, World, config_error};

/// Holds the spawning process's id, which a rank's own children fail to match, and the function.
pub(super) const MARK: &str = "DIST_SPAWNED_BY";

/// Set once a rank runs its function, which may then spawn ranks of its own.
static SERVING: AtomicBool = AtomicBool::new(false);

/// What a spawned function is given: a [`World`] or an [`Engine`].
pub trait Spawned: sealed::Start {}

impl Spawned for World {}
impl Spawned for Engine {}

mod sealed {
    use super::*;

    pub trait Start: Sized {
        type Config: Serialize + DeserializeOwned;

        fn start(config: &Self::Config, init: Init) -> Result<Self>;

        fn world_group(&self) -> &Group;
    }

    impl Start for World {
        type Config = ();

        fn start((): &(), init: Init) -> Result<Self> {
            init.connect()
        }

        fn world_group(&self) -> &Group {
            self
        }
    }

    impl Start for Engine {
        type Config = EngineConfig;

        fn start(config: &EngineConfig, init: Init) -> Result<Self> {
            Self::start_with(config, init)
        }

        fn world_group(&self) -> &Group {
            self.world()
        }
    }
}

/// In a process that was spawned to run `worker`, runs it and exits. Anywhere else, returns.
///
/// Call it at the top of `main` so that ranks skip the work before [`spawn`](crate::spawn()), and
/// once for each function if the program spawns several.
pub fn serve_spawned<W, P, T, E, F>(worker: F)
where
    W: Spawned,
    P: DeserializeOwned,
    T: Serialize,
    E: Into<AnyError>,
    F: FnOnce(&W, P) -> Result<T, E> + 'static,
{
    if wanted_function().is_some_and(|wanted| wanted == identify::<F>()) {
        serve(|started, payload| worker(started, payload).map_err(Into::into));
    }
}

/// Ends a process that was spawned for another function than `F`. Going on would run the rest of
/// the parent's program in every rank.
pub(super) fn refuse_if_spawned<F>() {
    if wanted_function().is_some() {
        let wrong = config_error(format!(
            "it reached the spawn of {} before its own; call serve_spawned for each function at \
             the top of main",
            type_name::<F>()
        ));
        exit_with(|_, rank| (Err(Fault::of_error(rank, wrong.into())), None::<World>));
    }
}

/// The value of [`MARK`] for ranks that are to run `F`.
pub(super) fn mark<F: 'static>() -> String {
    format!("{} {}", std::process::id(), identify::<F>())
}

/// The same in every process of one executable, and different for every function and closure.
fn identify<F: 'static>() -> String {
    format!("{:?} {}", TypeId::of::<F>(), type_name::<F>())
}

fn wanted_function() -> Option<String> {
    let mark = std::env::var(MARK).ok().filter(|_| !SERVING.load(Ordering::Relaxed))?;
    mark.strip_prefix(&format!("{} ", parent_id())).map(str::to_owned)
}

fn serve<W: Spawned, P: DeserializeOwned, T: Serialize>(
    worker: impl FnOnce(&W, P) -> Result<T, AnyError>,
) -> ! {
    SERVING.store(true, Ordering::Relaxed);
    exit_with(|letter, rank| match decode::<(W::Config, P)>(&letter) {
        Ok((config, payload)) => {
            drop(letter);
            run_rank(rank, W::start(&config, Init::new()), |started| {
                Ok(encode(&Ok::<_, Fault>(worker(started, payload)?))?)
            })
        }
        Err(error) => (Err(Fault::of_error(rank, error.into())), None),
    })
}

/// Gives `run` what the mailbox holds and the rank, posts its outcome, and ends the process.
fn exit_with<W: Spawned>(
    run: impl FnOnce(Vec<u8>, usize) -> (Result<Vec<u8>, Fault>, Option<W>),
) -> ! {
    let exchange = || -> Result<bool> {
        let failed = |cause| Error::io("use the file that spawn passed as standard input", cause);
        let mailbox = File::from(std::io::stdin().as_fd().try_clone_to_owned().map_err(failed)?);
        let letter = read_from(&mailbox, 0).map_err(failed)?;
        let end = letter.len() as u64;
        let (result, started) = run(letter, Environment::current().number("RANK")?.unwrap_or(0));
        let succeeded = result.is_ok();
        let report = result.or_else(|fault| encode(&Err::<(), _>(fault)))?;
        let fits = dist_core::limits::check_file_size(end + report.len() as u64);
        fits.and_then(|()| mailbox.write_all_at(&report, end)).map_err(failed)?;
        if !succeeded {
            started.inspect(|started| started.world_group().abort(super::FAILED));
        }
        Ok(succeeded)
    };
    let succeeded = exchange().inspect_err(|error| {
        // One write, so that the ranks do not tear each other's lines.
        let line = format!("{error}\n");
        eprint!("{line}");
    });
    std::process::exit(i32::from(succeeded != Ok(true)))
}
