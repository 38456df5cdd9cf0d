//! Running a test's body as the ranks of an MPI job.

use std::process::Output;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use dist_core::auth::Credentials;
use dist_core::{Backends, Error, ErrorKind, Group, GroupOptions, PrefixStore, Result, Store};
use dist_mpi::MpiBackend;
use dist_store::{ClientOptions, ServerOptions, TcpServer, TcpStore};

use crate::launcher;

pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
const PORT: &str = "MPI_TEST_STORE_PORT";

/// One process of a job. Its store is the test's, so it works whatever MPI does.
pub(crate) struct Rank {
    pub(crate) store: Arc<dyn Store>,
}

impl Rank {
    fn new(port: u16) -> Self {
        let options = ClientOptions::new(Credentials::new("test", None), PATIENCE);
        Self { store: Arc::new(TcpStore::connect("127.0.0.1", port, &options).unwrap()) }
    }

    pub(crate) fn world(&self) -> Result<Group> {
        self.world_with(|_| {})
    }

    pub(crate) fn world_with(&self, adjust: impl FnOnce(&mut GroupOptions)) -> Result<Group> {
        let (rank, size) = dist_mpi::identify(PATIENCE)?;
        self.connect(rank, size, adjust)
    }

    pub(crate) fn connect(
        &self,
        rank: usize,
        size: usize,
        adjust: impl FnOnce(&mut GroupOptions),
    ) -> Result<Group> {
        let mut options = GroupOptions::default();
        options.timeout = PATIENCE;
        adjust(&mut options);
        let store = Arc::new(PrefixStore::new("groups", self.store.clone()));
        Group::connect(Backends::new(Arc::new(MpiBackend::new())), store, rank, size, options)
    }

    /// Waits until `count` ranks have come to the place `name`, without MPI.
    pub(crate) fn meet(&self, name: &str, count: i64) -> Result<()> {
        if self.store.add(&format!("{name}/count"), 1)? == count {
            self.store.set(name, b"")?;
        }
        self.store.get(name, PATIENCE).map(drop)
    }
}

/// In the test's own process, runs the job and gives its output and how many ranks got through
/// `body`. In a rank, runs `body` and gives `None`.
pub(crate) fn launch(
    size: usize,
    variables: &[(&str, &str)],
    body: impl FnOnce(&Rank) -> Result<()>,
) -> Option<(Output, usize)> {
    if let Ok(port) = std::env::var(PORT) {
        let rank = Rank::new(port.parse().unwrap());
        body(&rank).and_then(|()| rank.store.add("done", 1)).unwrap();
        return None;
    }
    // MPI ranks poll, so jobs side by side only slow each other down.
    static ONE_JOB: Mutex<()> = Mutex::new(());
    let _turn = ONE_JOB.lock().unwrap_or_else(PoisonError::into_inner);
    let options = ServerOptions::new(Credentials::new("test", None));
    let server = TcpServer::bind("127.0.0.1", 0, &options).unwrap();
    let port = server.local_addr().port();
    let output = launcher::command(std::env::var_os("MPIRUN").unwrap_or("mpirun".into()))
        .args(["-n", &size.to_string()])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .envs(variables.iter().copied())
        .env(PORT, port.to_string())
        .output()
        .expect("the MPI that this was built with must have its mpirun on PATH, or in MPIRUN");
    Some((output, Rank::new(port).store.add("done", 0).unwrap() as usize))
}

/// Runs `body` on `size` ranks, all of which must succeed and end cleanly.
pub(crate) fn ranks(size: usize, body: impl FnOnce(&Rank) -> Result<()>) {
    ranks_with(size, &[], body);
}

pub(crate) fn ranks_with(
    size: usize,
    variables: &[(&str, &str)],
    body: impl FnOnce(&Rank) -> Result<()>,
) {
    let Some((output, done)) = launch(size, variables, body) else { return };
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && done == size, "{}, {done} done\n{errors}", output.status);
}

#[track_caller]
pub(crate) fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, phrases: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("it succeeded, but must fail with {phrases:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    for phrase in phrases {
        assert!(error.to_string().contains(phrase), "no {phrase:?} in: {error}");
    }
    error
}
