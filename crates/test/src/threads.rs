//! Ranks as threads of the test's own process.

use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dist_core::{Backends, Error, ErrorKind, Group, GroupOptions, MemoryStore, Result};

/// How long aborted ranks get to return before their threads are abandoned.
const GRACE: Duration = Duration::from_secs(2);

/// Runs a body on ranks that are threads and meet through a [`MemoryStore`].
#[derive(Debug)]
pub struct ThreadRanks {
    backends: Backends,
    options: Vec<GroupOptions>,
    deadline: Duration,
}

/// Each rank's group for as long as its body runs.
struct Live(Mutex<Vec<Option<Group>>>);

impl Live {
    fn replace(&self, rank: usize, group: Option<Group>) -> Option<Group> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)[rank], group)
    }

    fn groups(&self) -> Vec<Option<Group>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl ThreadRanks {
    /// `size` ranks on `backends`, with default options but for a timeout of 60 s.
    pub fn new(size: usize, backends: Backends) -> Self {
        let mut options = GroupOptions::default();
        options.timeout = Duration::from_secs(60);
        Self { backends, options: vec![options; size], deadline: Duration::from_secs(120) }
    }

    /// Lets `adjust` change each rank's options.
    #[must_use]
    pub fn options(mut self, mut adjust: impl FnMut(usize, &mut GroupOptions)) -> Self {
        self.options.iter_mut().enumerate().for_each(|(rank, options)| adjust(rank, options));
        self
    }

    /// How long the whole run may take. The default is 120 s.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Runs `body` on every rank and returns its results in rank order. A rank leaves its group
    /// when its body returns.
    ///
    /// # Panics
    /// With the error of [`try_run`](Self::try_run).
    #[track_caller]
    pub fn run<T: Send + 'static>(
        &self,
        body: impl Fn(&Group) -> Result<T> + Send + Sync + 'static,
    ) -> Vec<T> {
        match self.try_run(body) {
            Ok(results) => results,
            Err(error) => panic!("{error}"),
        }
    }

    /// Like [`run`](Self::run), but returns the first failure, with that rank as its
    /// [`peer`](Error::peer). A panic is `Remote`. A passed deadline is `Timeout`, and lists each
    /// rank's last call. The other ranks are aborted, and a thread that ignores that is abandoned.
    pub fn try_run<T: Send + 'static>(
        &self,
        body: impl Fn(&Group) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Vec<T>> {
        let size = self.options.len();
        if size == 0 {
            return Err(Error::new(ErrorKind::InvalidArgument, "a test needs at least one rank"));
        }
        let (body, store) = (Arc::new(body), Arc::new(MemoryStore::new()));
        let live = Arc::new(Live(Mutex::new(vec![None; size])));
        let (report, reports) = channel();
        for (rank, options) in self.options.iter().cloned().enumerate() {
            let (body, store, live, report) =
                (body.clone(), store.clone(), live.clone(), report.clone());
            let backends = self.backends.clone();
            let run = move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| {
                    let group = Group::connect(backends, store, rank, size, options)?;
                    live.replace(rank, Some(group.clone()));
                    body(&group)
                }));
                let outcome = outcome.unwrap_or_else(|panic| Err(panicked(&*panic)));
                // A failure is reported before the peers can notice this rank leave, and a success
                // after it has let go of its resources.
                let _held = live.replace(rank, None).filter(|_| outcome.is_err());
                let _ = report.send((rank, outcome));
            };
            let thread = std::thread::Builder::new().name(format!("rank {rank}"));
            thread.spawn(run).map_err(|cause| Error::io("start a rank's thread", cause))?;
        }
        drop(report);
        self.supervise(&reports, &live)
    }

    fn supervise<T>(&self, reports: &Receiver<(usize, Result<T>)>, live: &Live) -> Result<Vec<T>> {
        let started = Instant::now();
        let mut results: Vec<Option<T>> = self.options.iter().map(|_| None).collect();
        let end_the_rest = |reason| {
            live.groups().iter().flatten().for_each(|group| group.abort(reason));
            let aborted = Instant::now();
            let next = || reports.recv_timeout(GRACE.saturating_sub(aborted.elapsed())).ok();
            std::iter::from_fn(next).filter_map(|(rank, it)| Some((rank, it.err()?))).collect()
        };
        while results.iter().any(Option::is_none) {
            match reports.recv_timeout(self.deadline.saturating_sub(started.elapsed())) {
                Ok((rank, Ok(result))) => results[rank] = Some(result),
                Ok((rank, Err(error))) => {
                    let later: Vec<_> = end_the_rest("another rank failed");
                    return Err(first_cause((rank, error), later));
                }
                Err(_) => {
                    let error = self.hung(&results, live);
                    end_the_rest("the test passed its deadline");
                    return Err(error);
                }
            }
        }
        Ok(results.into_iter().flatten().collect())
    }

    fn hung<T>(&self, results: &[Option<T>], live: &Live) -> Error {
        let mut message = format!("the ranks did not finish within {:?}", self.deadline);
        for (rank, (group, result)) in live.groups().iter().zip(results).enumerate() {
            let _ = match (group, result) {
                (Some(group), _) => write!(message, "\n{}", group.flight_record()),
                (None, Some(_)) => write!(message, "\nrank {rank} finished"),
                (None, None) => write!(message, "\nrank {rank} is joining or leaving the group"),
            };
        }
        Error::new(ErrorKind::Timeout, message)
    }
}

fn panicked(payload: &(dyn std::any::Any + Send)) -> Error {
    Error::new(ErrorKind::Remote, format!("it panicked: {}", crate::panics::message(payload)))
}

/// A rank that aborts its group may report after the ranks that it woke.
fn first_cause(first: (usize, Error), later: Vec<(usize, Error)>) -> Error {
    let is_echo = |error: &Error| matches!(error.kind(), ErrorKind::Aborted | ErrorKind::PeerLost);
    let blamed = first.1.peer().filter(|_| is_echo(&first.1));
    let cause = later.into_iter().find(|(rank, error)| Some(*rank) == blamed && !is_echo(error));
    let (rank, error) = cause.unwrap_or(first);
    Error::new(error.kind(), format!("rank {rank} failed first: {error}")).with_peer(rank)
}
