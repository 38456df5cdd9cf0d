//! Streams.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::gpu::{self, Gpu};
use crate::graph::{Capture, Graph};
use crate::work::{Mark, Work};
use crate::{leak, lock, require};

/// A stream as C names it: by its address, or by one of the numbers of the default streams.
pub(crate) type On = usize;
pub(crate) const PER_THREAD: On = 2;

thread_local! {
    static THIS_THREADS: RefCell<Vec<&'static Stream>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Stream {
    pub(crate) gpu: &'static Gpu,
    queue: Mutex<Option<Sender<Work>>>,
    capture: Mutex<Option<Capture>>,
    unfinished: AtomicU64,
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

    pub(crate) fn named(on: On) -> &'static Self {
        match on {
            0 | 1 => gpu::current().default_stream.get_or_init(Self::create),
            PER_THREAD => THIS_THREADS.with_borrow_mut(|streams| {
                let known = streams.iter().find(|it| std::ptr::eq(it.gpu, gpu::current())).copied();
                known.unwrap_or_else(|| {
                    streams.push(Self::create());
                    streams[streams.len() - 1]
                })
            }),
            // SAFETY: any other handle came from `create`, and streams are never freed.
            address => unsafe { &*(address as *const Self) },
        }
    }

    pub(crate) fn destroy(&self) {
        lock(&self.gpu.streams).retain(|stream| !std::ptr::eq(*stream, self));
        lock(&self.queue).take();
    }

    pub(crate) fn push(&self, work: impl Fn() + Send + Sync + 'static) {
        match &mut *self.capture() {
            Some(capture) => capture.push(Arc::new(work)),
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

    /// The open capture that this stream began, or has joined.
    pub(crate) fn capture(&self) -> MutexGuard<'_, Option<Capture>> {
        let mut capture = lock(&self.capture);
        capture.take_if(|capture| !capture.is_open());
        capture
    }

    pub(crate) fn begin_capture(&self) {
        static CAPTURES: AtomicU64 = AtomicU64::new(1);
        *self.capture() = Some(Capture::new(CAPTURES.fetch_add(1, Ordering::Relaxed)));
        self.gpu.open_captures.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn end_capture(&self) -> Graph {
        self.gpu.open_captures.fetch_sub(1, Ordering::SeqCst);
        self.capture().take().expect("a capture has begun").end()
    }
}
