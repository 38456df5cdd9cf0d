//! Inside a program that initialises, uses and finalises MPI itself.
#![allow(unsafe_code)]

use dist_core::{Call, ErrorKind, Group, ReduceOp, Result};
use dist_test::conformance::Suite;
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives};
use mpi::{Threading, ffi};

use crate::job::{assert_fails, ranks};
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

/// No call of ours can make MPI fail, so this sends too long a notice behind the group's back.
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
