//! What counts as a wait on a backend whose started calls run on threads, such as MPI.
#![allow(unsafe_code)]

use std::pin::Pin;
use std::sync::{Arc, RwLock};
use std::task::{self, Waker};
use std::thread;
use std::time::{Duration, Instant};

use dist_core::backend::{Backend, Communicator, Connect, Context, Op};
use dist_core::flight::diagnose;
use dist_core::{Backends, Call, Error, Group, GroupOptions, MemoryStore, ReduceOp, Result};

/// Its calls block while the lock is held.
#[derive(Clone, Debug, Default)]
struct Blocking(Arc<RwLock<()>>);

impl Backend for Blocking {
    fn name(&self) -> &str {
        "blocking"
    }

    fn probe(&self, _: &GroupOptions) -> Result<String> {
        Ok(String::new())
    }

    fn connect(&self, _: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it touches no buffer.
unsafe impl Communicator for Blocking {
    unsafe fn run(&self, _: &[Op<'_>], _: Context) -> Result<()> {
        drop(self.0.read());
        Ok(())
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        None
    }
}

fn comes_to_show(group: &Group, text: &str) -> bool {
    let began = Instant::now();
    while !diagnose(&[group.flight_record()]).contains(text) {
        if began.elapsed() > Duration::from_secs(10) {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}

#[test]
fn a_polled_future_and_a_call_behind_a_started_one_are_waits() {
    let (backend, store) = (Blocking::default(), Arc::new(MemoryStore::new()));
    let connect = |rank| {
        let backends = Backends::new(Arc::new(backend.clone()));
        Group::connect(backends, store.clone(), rank, 2, GroupOptions::default()).unwrap()
    };
    let (group, _other) = thread::scope(|scope| {
        let other = scope.spawn(|| connect(1));
        (connect(0), other.join().unwrap())
    });
    let waits = "rank 0 waits for rank 1";
    let shown = [true, false].map(|polls| {
        let held = backend.0.write().unwrap();
        let calls = group.stats().calls;
        let mut call = group.start([1], |it| Call::all_reduce(it, ReduceOp::Sum)).unwrap();
        while group.stats().calls == calls {
            thread::yield_now();
        }
        let before = diagnose(&[group.flight_record()]).contains(waits);
        let after = thread::scope(|scope| {
            match polls {
                true => _ = Pin::new(&mut call).poll(&mut task::Context::from_waker(Waker::noop())),
                false => _ = scope.spawn(|| group.barrier().unwrap()),
            }
            let after = comes_to_show(&group, waits);
            drop(held);
            after
        });
        call.wait().unwrap();
        (before, after)
    });
    assert_eq!(shown, [(false, true); 2]);
}
