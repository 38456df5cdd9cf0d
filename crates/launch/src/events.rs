//! The one queue on which a launcher waits. Whatever blocks runs on a thread that reports here,
//! so a signal is never kept waiting.

use std::process::ExitStatus;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, ThreadId};
use std::time::Instant;

use dist_core::Result;
use dist_core::membership::Change;
use rustix::process::Signal;

use crate::cluster::Share;
use crate::{signals, start_thread};

pub(crate) enum Event {
    Signal(Signal),
    /// The worker with this process id has ended.
    Exited(u32, Result<ExitStatus>),
    /// It is time to start this node's workers.
    Begin(Share),
    /// Of the attempt with this number.
    News(usize, News),
    /// This launcher's part in the job has ended.
    Over,
    /// A worker's output has nowhere left to go.
    OutputLost,
    /// The task of [`Events::unless_signalled`] on this thread has finished.
    Done(ThreadId),
}

pub(crate) enum News {
    /// The attempt is over.
    Stop,
    Changed(Change),
    /// Start this newcomer.
    Replace {
        local_rank: usize,
        rank: usize,
    },
    /// Every change from before this rank's exit has been told.
    Looked(usize),
}

pub(crate) struct Events {
    pub(crate) sender: Sender<Event>,
    receiver: Receiver<Event>,
}

impl Events {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver }
    }

    /// The next event, or `None` at the deadline.
    pub(crate) fn next(&self, deadline: Option<Instant>) -> Option<Event> {
        match deadline {
            Some(at) => {
                self.receiver.recv_timeout(at.saturating_duration_since(Instant::now())).ok()
            }
            None => self.receiver.recv().ok(),
        }
    }

    /// The next event while there are no workers, or a signal that ends jobs.
    pub(crate) fn next_while_idle(&self) -> Result<Event, Signal> {
        loop {
            match self.next(None) {
                Some(Event::Signal(signal)) if signals::ends_job(signal) => return Err(signal),
                Some(Event::Signal(Signal::TSTP)) => signals::suspend_self(),
                Some(event) => return Ok(event),
                None => {}
            }
        }
    }

    /// Runs `task` while there are no workers. A signal that ends jobs abandons it.
    pub(crate) fn unless_signalled<T: Send + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Result<T, Signal>> {
        struct ReportsDone(Sender<Event>);
        impl Drop for ReportsDone {
            fn drop(&mut self) {
                let _ = self.0.send(Event::Done(thread::current().id()));
            }
        }
        let done = ReportsDone(self.sender.clone());
        let thread = start_thread("dist-launch", move || {
            let _done = done;
            task()
        })?;
        loop {
            match self.next_while_idle() {
                Err(signal) => return Ok(Err(signal)),
                Ok(Event::Done(id)) if id == thread.thread().id() => {
                    return thread.join().unwrap_or_else(|p| std::panic::resume_unwind(p)).map(Ok);
                }
                _ => {}
            }
        }
    }
}
