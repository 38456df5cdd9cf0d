//! Inside a program that initialises, uses and finalises MPI itself.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use dist_core::{Backends, Call, ErrorKind, Group, GroupOptions, ReduceOp, Result};
use dist_mpi::MpiBackend;
use dist_test::IdleDevice;
use dist_test::conformance::Suite;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};
use mpi::{Threading, ffi};

use crate::job::{PATIENCE, Rank, assert_fails, ranks};
use crate::spy;

fn sum_both_ways(theirs: &impl Communicator, ours: &Group) -> Result<()> {
    let (mut by_them, mut by_us) = (0, [theirs.rank() + 1]);
    theirs.all_reduce_into(&by_us[0], &mut by_them, SystemOperation::sum());
    ours.all_reduce(&mut by_us, ReduceOp::Sum)?;
    assert_eq!((by_them, by_us), (6, [6]));
    Ok(())
}

#[test]
fn a_program_without_thread_support_keeps_its_mpi() {
    ranks(3, |rank| {
        let universe = mpi::initialize().unwrap();
        let world = rank.world()?;
        sum_both_ways(&universe.world(), &world.split("all", 0, 0)?)?;
        let background = world.scope(|scope| scope.start(Call::barrier())?.wait());
        assert_fails(background, ErrorKind::Unsupported, &["MPI_THREAD_MULTIPLE"]);
        sum_both_ways(&universe.world(), &world)?;
        // SAFETY: MPI runs, and `handler` is only a place for the answer.
        unsafe {
            let mut handler = ffi::RSMPI_ERRORS_RETURN;
            ffi::MPI_Comm_get_errhandler(ffi::RSMPI_COMM_WORLD, &mut handler);
            assert_eq!(handler, ffi::RSMPI_ERRORS_ARE_FATAL);
        }

        drop(universe);
        assert_fails(world.barrier(), ErrorKind::Unavailable, &["finalised"]);
        assert_fails(rank.world(), ErrorKind::Unavailable, &["finalised"]);
        Ok(())
    });
}

#[test]
fn a_program_with_one_thread_at_a_time_conforms() {
    ranks(3, |rank| {
        let (universe, _) = mpi::initialize_with_threading(Threading::Serialized).unwrap();
        let world = rank.world()?;
        Suite::new().largest(1000).run(&world)?;
        sum_both_ways(&universe.world(), &world)
    });
}

#[test]
fn calls_on_a_device_are_compared_without_thread_support() {
    ranks(3, |rank| compare_device_calls(rank, Threading::Single));
}

#[test]
fn calls_on_a_device_are_compared_in_the_background() {
    ranks(3, |rank| compare_device_calls(rank, Threading::Multiple));
}

fn compare_device_calls(rank: &Rank, level: Threading) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(level).unwrap();
    let (me, mut options) = (universe.world().rank() as usize, GroupOptions::default());
    (options.device, options.timeout) = (IdleDevice::DEVICE, PATIENCE);
    let backends = Backends::new(Arc::new(MpiBackend::new())).with_device(Arc::new(IdleDevice));
    let world = Group::connect(backends, rank.store.clone(), me, 3, options)?;
    // SAFETY: the device is the idle one.
    let sum = |count| world.all_reduce(unsafe { IdleDevice::buffer(count) }, ReduceOp::Sum);
    sum(4).and_then(|()| world.confirm_device_calls())?;
    sum_both_ways(&universe.world(), &world)?;
    let differing = sum(4 + me / 2).and_then(|()| world.confirm_device_calls());
    assert_fails(differing, ErrorKind::Mismatch, &["rank 2: all_reduce #2 (f32, sum, count 5)"]);
    rank.meet("compared", 3)
}

/// Runs `ours` while the program waits for any message, which must then still be the program's.
fn beside_a_wildcard_receive(rank: &Rank, ours: impl FnOnce(usize) -> Result<()>) -> Result<()> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Multiple).unwrap();
    let (theirs, mut received) = (universe.world(), [0_i32; 16]);
    let (status, outcome) = mpi::request::scope(|scope| {
        let pending = theirs.any_process().immediate_receive_into(scope, &mut received[..]);
        let outcome = ours(theirs.rank() as usize).and_then(|()| rank.meet("ours is over", 3));
        theirs.process_at_rank((theirs.rank() + 1) % 3).send_with_tag(&[42; 16][..], 7);
        (pending.wait(), outcome)
    });
    outcome?;
    assert_eq!((status.tag(), received), (7, [42; 16]));
    Ok(())
}

fn count_ranks(group: &Group) -> Result<usize> {
    let mut count = [1_u64];
    group.all_reduce(&mut count, ReduceOp::Sum).map(|()| count[0] as usize)
}

fn connect(rank: &Rank, me: usize, size: usize) -> Result<Group> {
    rank.connect(me, size, |options| options.timeout = Duration::from_secs(30))
}

#[test]
fn groups_form_beside_the_programs_wildcard_receive() {
    ranks(3, |rank| {
        beside_a_wildcard_receive(rank, |me| {
            let world = connect(rank, me, 3)?;
            assert_eq!(count_ranks(&world)?, 3);
            if me > 0 {
                assert_eq!(count_ranks(&world.subgroup("pair", &[2, 1])?)?, 2);
            }
            assert_eq!(dist_mpi::broadcast(&[me as u8 + 5], PATIENCE)?, [5]);
            Ok(())
        })
    });
}

#[test]
fn some_processes_form_a_world_beside_a_wildcard_receive_once_all_have_identified() {
    ranks(3, |rank| {
        beside_a_wildcard_receive(rank, |me| {
            dist_mpi::identify(PATIENCE)?;
            assert!(me == 0 || count_ranks(&connect(rank, me - 1, 2)?)? == 2);
            Ok(())
        })
    });
}

#[test]
fn some_processes_form_a_world_while_the_others_never_call_us() {
    ranks(3, |rank| {
        let universe = mpi::initialize().unwrap();
        let (theirs, mut sum) = (universe.world(), 0);
        let me = theirs.rank() as usize;
        assert!(me == 0 || count_ranks(&connect(rank, me - 1, 2)?)? == 2);
        theirs.all_reduce_into(&1, &mut sum, SystemOperation::sum());
        assert_eq!(sum, 3);
        Ok(())
    });
}

#[test]
fn duplicating_the_world_has_a_deadline_and_can_be_taken_up_again() {
    ranks(2, |rank| {
        let universe = mpi::initialize().unwrap();
        if universe.world().rank() == 0 {
            let alone = dist_mpi::identify(Duration::from_millis(200));
            assert_fails(alone, ErrorKind::Timeout, &["not duplicated within 200ms"]);
        }
        rank.meet("tried", 2)?;
        rank.world()?.barrier()
    });
}

/// No call of ours can make MPI fail, so this sends too long a packet behind the group's back.
#[test]
fn an_mpi_error_is_returned_with_its_code() {
    ranks(2, |rank| {
        let world = rank.world()?;
        if world.rank() == 1 {
            let long = [0_u8; 3900];
            // SAFETY: the handle is the world group's, and the buffer is as long as its count.
            unsafe {
                let ours = ffi::RSMPI_Comm_f2c(spy::live_communicators()[0]);
                ffi::MPI_Send(long.as_ptr().cast(), 3900, ffi::RSMPI_UINT8_T, 0, 0, ours);
            }
        }
        let outcome = world.recv(&mut [0_u8], 1 - world.rank(), 0);
        let error = assert_fails(outcome, ErrorKind::Backend, &["MPI_Test failed", "truncated"]);
        assert!(error.vendor_code().is_some_and(|code| code != 0));
        Ok(())
    });
}
