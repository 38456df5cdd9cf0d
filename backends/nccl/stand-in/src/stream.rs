//! Streams, marks in them, and graph capture.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};

use crate::gpu::{self, Gpu};
use crate::{leak, lock, require};

pub(crate) type Work = Arc<dyn Fn() + Send + Sync>;
pub(crate) type Graph = Vec<Work>;

pub(crate) struct Stream {
    pub(crate) gpu: &'static Gpu,
    queue: Mutex<Option<Sender<Work>>>,
    capture: Mutex<Option<(u64, Graph)>>,
    unfinished: AtomicU64,
}

/// A point in a stream.
#[derive(Clone, Default)]
pub(crate) struct Mark(Arc<OnceLock<()>>);

impl Mark {
    pub(crate) fn pass(&self) {
        let _ = self.0.set(());
    }

    pub(crate) fn is_passed(&self) -> bool {
        self.0.get().is_some()
    }

    pub(crate) fn wait(&self) {
        self.0.wait();
    }
}

impl Stream {
    pub(crate) fn create() -> &'static Self {
        let (queue, works) = channel::<Work>();
        let gpu = gpu::current();
        let stream = leak(Self {
            gpu,
            queue: Mutex::new(Some(queue)),
            capture: Mutex::default(),
            unfinished: AtomicU64::new(0),
        });
        lock(&gpu.streams).push(stream);
        std::thread::spawn(move || {
            for work in works {
                work();
                stream.unfinished.fetch_sub(1, Ordering::SeqCst);
            }
        });
        stream
    }

    pub(crate) fn or_default(stream: Option<&'static Self>) -> &'static Self {
        stream.unwrap_or_else(|| gpu::current().default_stream.get_or_init(Self::create))
    }

    pub(crate) fn destroy(&self) {
        lock(&self.gpu.streams).retain(|stream| !std::ptr::eq(*stream, self));
        lock(&self.queue).take();
    }

    pub(crate) fn push(&self, work: impl Fn() + Send + Sync + 'static) {
        match &mut *lock(&self.capture) {
            Some((_, graph)) => graph.push(Arc::new(work)),
            None => require(self.enqueue(Arc::new(work)), "the stream has been destroyed"),
        }
    }

    fn enqueue(&self, work: Work) -> bool {
        self.unfinished.fetch_add(1, Ordering::SeqCst);
        lock(&self.queue).as_ref().is_some_and(|queue| queue.send(work).is_ok())
    }

    /// A launch blocks while the queue is full.
    pub(crate) fn wait_for_room(&self) {
        crate::wait_until(|| self.unfinished.load(Ordering::SeqCst) < 256);
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished.load(Ordering::SeqCst) == 0
    }

    /// The end of what has been enqueued so far.
    pub(crate) fn mark(&self) -> Mark {
        let mark = Mark::default();
        let passed = mark.clone();
        if !self.enqueue(Arc::new(move || passed.pass())) {
            mark.pass();
        }
        mark
    }

    pub(crate) fn capture(&self) -> Option<u64> {
        lock(&self.capture).as_ref().map(|(id, _)| *id)
    }

    pub(crate) fn begin_capture(&self) {
        static CAPTURES: AtomicU64 = AtomicU64::new(1);
        *lock(&self.capture) = Some((CAPTURES.fetch_add(1, Ordering::Relaxed), Vec::new()));
        self.gpu.open_captures.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn end_capture(&self) -> Graph {
        self.gpu.open_captures.fetch_sub(1, Ordering::SeqCst);
        lock(&self.capture).take().expect("a capture has begun").1
    }
}
