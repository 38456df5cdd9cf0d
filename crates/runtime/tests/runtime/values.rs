//! Serde values in groups, steps and `spawn`: each arrives equal, or is an error.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use dist_runtime::{
    Bytes, ErrorKind, ReduceOp, Result, Spawn, StepLeader, StepWorker, World, spawn_threads,
};

use crate::assert_says;

/// What plain MessagePack turns into `None`.
type Subtle = (Option<Option<u8>>, Option<()>);
const SUBTLE: Subtle = (Some(None), Some(()));

#[test]
fn options_arrive_whole_in_groups() {
    let got = spawn_threads(2, |world| -> Result<_> {
        let mut got = world.all_gather_value(&SUBTLE)?;
        got.push(world.broadcast_value(Some(&SUBTLE), 0)?);
        got.extend(world.gather_value(&SUBTLE, 1)?.into_iter().flatten());
        Ok(got)
    });
    assert_eq!(got.unwrap().concat(), [SUBTLE; 8]);
}

#[test]
fn large_bytes_arrive_in_their_places_however_many_each_rank_has() {
    let value_of = |rank: usize| {
        let lengths = [&[300_000, 5, 200_000][..], &[], &[0, 131_072]][rank].iter();
        let bytes = |&len| Bytes::from(Vec::from_iter((0..len).map(|at| (at % 251 + rank) as u8)));
        (Vec::from_iter(lengths.map(bytes)), rank)
    };
    dist_test::ranks(3, |world| {
        let (rank, all) = (world.rank(), [0, 1, 2].map(value_of));
        assert!(world.all_gather_value(&all[rank])? == all);
        for root in 0..3 {
            assert!(world.broadcast_value(Some(&all[rank]), root)? == all[root]);
            assert!(world.gather_value(&all[rank], root)? == (rank == root).then(|| all.to_vec()));
        }
        Ok(())
    });
}

#[test]
fn options_arrive_whole_in_steps_and_no_reply_is_rounded() {
    spawn_threads(2, |world| -> Result<_> {
        if world.rank() == 1 {
            let mut worker = StepWorker::<Subtle, f64>::new(world)?;
            assert_eq!(worker.recv()?, Some(SUBTLE));
            worker.reply(&1e300)?;
            return worker.recv().map(drop);
        }
        let mut leader = StepLeader::<Subtle, f32>::new(world)?;
        leader.request(&SUBTLE)?;
        assert_says(&leader.collect().unwrap_err(), &["rank 1", "1e300 has no exact f32"]);
        leader.finish()
    })
    .unwrap();
}

#[test]
fn options_arrive_whole_in_spawn() {
    let ranks = Spawn::new(1).args(["--exact", std::thread::current().name().unwrap()]);
    let echo = |_: &World, payload: Subtle| -> Result<_> { Ok(payload) };
    assert_eq!(ranks.run(&SUBTLE, echo).unwrap(), [SUBTLE]);
}

#[test]
fn a_value_that_one_rank_cannot_read_or_give_shifts_no_later_collective() {
    spawn_threads(2, |world| -> Result<_> {
        if world.rank() == 0 {
            world.broadcast_value(Some(&1e300), 0)?;
        } else {
            let error = world.broadcast_value::<f32>(None, 0).unwrap_err();
            assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(0)));
        }
        let deep = (0..300 * world.rank()).fold(serde_json::Value::Null, |it, _| vec![it].into());
        assert_eq!(world.all_gather_value(&deep).unwrap_err().kind(), ErrorKind::InvalidArgument);
        let mut sum = [1 + world.rank() as u64];
        world.all_reduce(&mut sum, ReduceOp::Sum)?;
        assert_eq!(sum, [3]);
        Ok(())
    })
    .unwrap();
}

thread_local! {
    /// The size of the allocations that fail on this thread.
    static DENIED: Cell<usize> = const { Cell::new(0) };
}

struct Denying;

#[global_allocator]
static ALLOCATOR: Denying = Denying;

// SAFETY: it is the system's allocator, or fails.
unsafe impl GlobalAlloc for Denying {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() == DENIED.get() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn a_rank_with_no_memory_for_the_values_ends_the_group() {
    // With its header, a string of this length takes 100,005 bytes.
    let text = "x".repeat(100_000);
    let calls: [fn(&World, &String) -> Result<()>; 3] = [
        |world, text| world.all_gather_value(text).map(drop),
        |world, text| world.gather_value(text, 1).map(drop),
        |world, text| world.broadcast_value(Some(text), 0).map(drop),
    ];
    for (call, bytes) in calls.into_iter().zip([200_010, 200_010, 100_005]) {
        let errors = spawn_threads(2, |world| -> Result<_> {
            DENIED.set(bytes * world.rank());
            Ok((call(world, &text).and_then(|()| world.barrier()).unwrap_err(), world.barrier()))
        });
        for (first, next) in errors.unwrap() {
            assert_says(&first, &["cannot allocate"]);
            assert_says(&next.unwrap_err(), &["rank 1", "cannot allocate"]);
        }
    }
}
