//! Calls that differ between ranks, under the default settings.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{Connect, Context, Op};
use dist_core::{
    Backend, Backends, Call, Communicator, Error, ErrorKind, Group, GroupOptions, PrefixStore,
    ReduceOp, Result,
};
use dist_cpu::CpuBackend;
use dist_nccl::{NcclBackend, input, output};
use dist_test::{IdleDevice, Ranks, ThreadRanks};

use crate::rig::{Bench, SHORT, assert_says, each_rank, equip, failure_of, ranks, set};
use crate::suite::cuda;

/// The CPU backend as one that can only block, and whose comparisons come long after the GPU's work.
#[derive(Debug)]
struct Slow<T>(T, Duration);

impl Backend for Slow<CpuBackend> {
    fn name(&self) -> &str {
        "slow"
    }

    fn probe(&self, options: &GroupOptions) -> Result<String> {
        self.0.probe(options)
    }

    fn connect(&self, request: &Connect) -> Result<Box<dyn Communicator>> {
        let delay = if request.only_compares { self.1 } else { Duration::ZERO };
        Ok(Box::new(Slow(self.0.connect(request)?, delay)))
    }
}

// SAFETY: it passes everything on.
unsafe impl Communicator for Slow<Box<dyn Communicator>> {
    unsafe fn run(&self, ops: &[Op<'_>], context: Context) -> Result<()> {
        std::thread::sleep(self.1);
        // SAFETY: the caller's promise is passed on.
        unsafe { self.0.run(ops, context) }
    }

    fn abort(&self, cause: &Error) {
        self.0.abort(cause);
    }

    fn failure(&self) -> Option<Error> {
        self.0.failure()
    }
}

/// Ranks whose comparisons go through shared memory, over TCP, and slowly on threads.
fn hosts(size: usize) -> [ThreadRanks; 3] {
    let over_tcp = ranks(size).options(|_, options| set(options, "transport", "tcp"));
    let slow = Backends::new(Arc::new(Slow(CpuBackend::new(), SHORT / 6)))
        .with_device(Arc::new(NcclBackend::new()));
    [ranks(size), over_tcp, ThreadRanks::new(size, slow).options(|_, options| equip(options))]
}

fn assert_mismatch(error: &Error, rank: usize, parts: &[&str]) {
    assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(rank)), "{error}");
    assert_says(error, parts);
}

/// Rank 2's call, in place of a sum of four `f32`.
type OddCall = fn(&Group, &mut Bench) -> Result<()>;

#[test]
fn no_wait_succeeds_after_a_collective_that_differs_on_one_rank() {
    let odd_calls: [(OddCall, &str); 4] = [
        (
            |group, Bench { stream, .. }| {
                let mut integers = cuda(stream.clone_htod(&[1_i32; 4]))?;
                group.all_reduce(&mut output(&mut integers, stream)?, ReduceOp::Sum)
            },
            "rank 2: all_reduce #2 (i32, sum, count 4)",
        ),
        (
            |group, Bench { stream, data, .. }| {
                group.all_reduce(&mut output(&mut data.slice_mut(..3), stream)?, ReduceOp::Sum)
            },
            "rank 2: all_reduce #2 (f32, sum, count 3)",
        ),
        (
            |group, Bench { stream, data, .. }| {
                group.all_reduce(&mut output(data, stream)?, ReduceOp::Max)
            },
            "rank 2: all_reduce #2 (f32, max, count 4)",
        ),
        (
            |group, Bench { stream, data, .. }| group.broadcast(&mut output(data, stream)?, 2),
            "rank 2: broadcast #2 (f32, count 4, root 2)",
        ),
    ];
    for (odd_call, described) in odd_calls {
        for ranks in hosts(3) {
            ranks.run(move |group| {
                let mut bench = Bench::new(group)?;
                assert_eq!(bench.sum(group)?, 6.0);
                group.barrier()?;
                let call = if group.rank() == 2 {
                    odd_call
                } else {
                    |it: &_, bench: &mut Bench| bench.enqueue_sum(it)
                };
                let waited =
                    call(group, &mut bench).and_then(|()| dist_nccl::wait(group, &bench.stream));
                let usual = "ranks 0-1: all_reduce #2 (f32, sum, count 4)";
                assert_mismatch(&waited.unwrap_err(), 2, &[described, usual]);
                Ok(())
            });
        }
    }
}

#[test]
fn a_receive_of_another_dtype_or_count_names_the_sender() {
    for (count, words) in [(4, "which expects 4 of i32"), (0, "which expects 0")] {
        for ranks in hosts(2) {
            ranks.run(move |group| {
                let Bench { stream, data, .. } = Bench::new(group)?;
                let mut integers = cuda(stream.clone_htod(&[0_i32; 4]))?;
                let outcome = match group.rank() {
                    0 => group.send(&input(&data, &stream)?, 1, 0).and_then(|()| group.barrier()),
                    _ => {
                        (group.recv(&mut output(&mut integers.slice_mut(..count), &stream)?, 0, 0))
                            .and_then(|()| dist_nccl::wait(group, &stream))
                    }
                };
                let parts = ["rank 0 sends 4 elements of f32 to rank 1", words];
                assert_mismatch(&outcome.unwrap_err(), 0, &parts);
                Ok(())
            });
        }
    }
}

#[test]
fn uneven_counts_that_differ_in_one_pair_fail_every_ranks_wait() {
    for ranks in hosts(3) {
        ranks.run(|group| {
            let bench = Bench::new(group)?;
            let mut to = cuda(bench.stream.alloc_zeros::<f32>(4))?;
            let mut exchange = |expected: [usize; 3]| {
                let (from, mut to) =
                    (bench.data.slice(..3), to.slice_mut(..expected.iter().sum::<usize>()));
                let (from, mut to) =
                    (input(&from, &bench.stream)?, output(&mut to, &bench.stream)?);
                group.all_to_all_uneven(&from, &[1; 3], &mut to, &expected)?;
                dist_nccl::wait(group, &bench.stream)
            };
            exchange([1; 3])?;
            group.barrier()?;
            let error = exchange([1, 1 + usize::from(group.rank() == 0), 1]).unwrap_err();
            assert_mismatch(&error, 1, &["rank 1 sends 1 elements to rank 0, which expects 2"]);
            Ok(())
        });
    }
}

#[test]
fn comparing_makes_no_call_wait_and_takes_no_place_among_the_hosts_collectives() {
    for ranks in hosts(2).into_iter().take(2) {
        ranks.run(|group| {
            let mut bench = Bench::new(group)?;
            bench.sum(group)?;
            // Rank 0 makes all its calls before the barrier, and rank 1 after it.
            (group.rank() == 1).then(|| group.barrier()).transpose()?;
            (0..20).try_for_each(|_| bench.enqueue_sum(group))?;
            (group.rank() == 0).then(|| group.barrier()).transpose()?;
            assert_eq!(bench.result(group)?, 3.0 * (1 << 20) as f32);
            Ok(())
        });
    }
}

#[test]
fn a_wait_is_not_held_up_by_calls_that_still_run_on_another_stream() {
    for ranks in hosts(2) {
        ranks.run(|group| {
            let (mut first, mut second) = (Bench::new(group)?, Bench::new(group)?);
            let pass_on = |Bench { stream, data, .. }: &mut Bench| match group.rank() {
                0 => group.recv(&mut output(data, stream)?, 1, 0),
                _ => group.send(&input(data, stream)?, 0, 0),
            };
            pass_on(&mut second)?;
            second.sum(group)?;
            first.enqueue_sum(group)?;
            // Rank 1 makes these calls only once rank 0's wait has returned.
            (group.rank() == 1).then(|| group.barrier()).transpose()?;
            pass_on(&mut second)?;
            second.enqueue_sum(group)?;
            assert_eq!(first.result(group)?, 3.0);
            (group.rank() == 0).then(|| group.barrier()).transpose()?;
            assert_eq!(second.result(group)?, 8.0);
            Ok(())
        });
    }
}

#[test]
fn a_timeout_among_many_ranks_names_the_one_that_never_made_the_call() {
    let errors = ranks(4).run(|group| {
        let mut bench = Bench::new(group)?;
        bench.sum(group)?;
        group.barrier()?;
        Ok(match group.rank() {
            2 => failure_of(group),
            _ => bench.sum(&group.with_timeout(SHORT)).unwrap_err(),
        })
    });
    for error in errors {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Timeout, Some(2)), "{error}");
        assert_says(&error, &["all_reduce #2"]);
    }
}

#[test]
fn a_rank_that_drops_its_group_with_calls_enqueued_still_compares_them() {
    each_rank(
        2,
        |_, _| {},
        |group| {
            let group = group.unwrap();
            let mut bench = Bench::new(&group).unwrap();
            bench.sum(&group).unwrap();
            if group.rank() == 1 {
                // Longer than dropping a group waits.
                std::thread::sleep(Duration::from_millis(2500));
            }
            (0..3).try_for_each(|_| bench.enqueue_sum(&group)).unwrap();
            match group.rank() {
                0 => drop(group),
                _ => assert_eq!(bench.result(&group), Ok(24.0)),
            }
            bench.stream.synchronize().unwrap();
        },
    );
}

/// NCCL would hand the message to the all-to-all, and the all-to-all's part to the receive.
#[test]
fn a_message_that_crosses_a_collective_made_of_messages_is_a_mismatch() {
    ranks(2).run(|group| {
        let Bench { stream, mut data, .. } = Bench::new(group)?;
        let (from, mut to) =
            (cuda(stream.alloc_zeros::<f32>(8))?, cuda(stream.alloc_zeros::<f32>(8))?);
        let mut exchange =
            || group.all_to_all(&input(&from, &stream)?, &mut output(&mut to, &stream)?);
        exchange()?;
        let outcome = match group.rank() {
            0 => (group.send(&input(&data, &stream)?, 1, 0))
                .and_then(|()| exchange())
                .and_then(|()| group.barrier()),
            _ => exchange()
                .and_then(|()| group.recv(&mut output(&mut data, &stream)?, 0, 0))
                .and_then(|()| dist_nccl::wait(group, &stream)),
        };
        assert_mismatch(&outcome.unwrap_err(), 0, &["rank 0 sends to rank 1 before collective #2"]);
        Ok(())
    });
}

#[test]
fn an_empty_gather_along_an_axis_does_not_fuse_its_batch() {
    ranks(2).run(|group| {
        let (mut bench, group) = (Bench::new(group)?, &group.with_timeout(30 * SHORT));
        let (Bench { stream, data, .. }, mut other) = (&mut bench, Bench::new(group)?);
        let (mut none, mut third) =
            (cuda(stream.alloc_zeros::<f32>(0))?, cuda(stream.alloc_zeros::<f32>(4))?);
        {
            let empty = other.data.slice_mut(..0);
            let (from, mut to) = (input(&empty, stream)?, output(&mut none, stream)?);
            let (mut first, mut second) = (output(data, stream)?, output(&mut third, stream)?);
            let mut calls = [
                Call::all_gather_inner(&from, &mut to, 2),
                Call::all_reduce(&mut first, ReduceOp::Sum),
                Call::all_reduce(&mut second, ReduceOp::Sum),
            ];
            match group.rank() {
                0 => group.batch(&mut calls)?,
                _ => calls.into_iter().try_for_each(|call| group.run(call))?,
            }
        }
        assert_eq!(bench.result(group)?, 3.0);
        Ok(())
    });
}

#[test]
fn a_rank_that_exits_with_no_wait_still_compares_its_calls() {
    Ranks::new(2).expendable(0).run(|world| {
        let (mut options, rank) = (world.options().clone(), world.rank());
        options.device = IdleDevice::DEVICE;
        let backends = Backends::new(Arc::new(CpuBackend::new())).with_device(Arc::new(IdleDevice));
        let store = Arc::new(PrefixStore::new("idle", world.job().store()));
        let group = Group::connect(backends, store, rank, 2, options)?;
        if rank == 1 {
            group.recv(&mut [0_u8], 0, 0)?;
            std::thread::sleep(SHORT / 3);
        }
        // SAFETY: the device is the idle one.
        let buffer = || unsafe { IdleDevice::buffer(4) };
        (0..10).try_for_each(|_| group.all_reduce(buffer(), ReduceOp::Sum))?;
        if rank == 0 {
            group.send(&[0_u8], 1, 0)?;
            std::process::exit(0);
        }
        Ok(group.confirm_device_calls()?)
    });
}

#[test]
fn many_groups_on_two_hosts_compare_apart_and_one_mismatch_ends_only_its_own() {
    let backends = Backends::new(Arc::new(CpuBackend::new())).with_device(Arc::new(IdleDevice));
    let ranks = ThreadRanks::new(4, backends).options(|rank, options| {
        (options.device, options.host) = (IdleDevice::DEVICE, format!("host{}", rank / 2));
    });
    ranks.run(|world| {
        let groups = (0..60).map(|_| world.subgroup("all", &[0, 1, 2, 3]));
        let mut groups = groups.collect::<Result<Vec<_>>>()?;
        let odd = world.subgroup("odd", &[0, 1, 2, 3])?;
        // SAFETY: the device is the idle one.
        let buffer = |count| unsafe { IdleDevice::buffer(count) };
        world.barrier()?;
        // Each rank takes the groups in an order of its own.
        groups.rotate_left(15 * world.rank());
        for group in &groups {
            (1..=20).try_for_each(|count| group.all_reduce(buffer(count), ReduceOp::Sum))?;
        }
        let differing = odd.all_reduce(buffer(4 + world.rank() / 3), ReduceOp::Sum);
        let error = differing.and_then(|()| odd.confirm_device_calls()).unwrap_err();
        assert_mismatch(&error, 3, &["rank 3: all_reduce #1 (f32, sum, count 5)"]);
        groups.iter().try_for_each(Group::confirm_device_calls)?;
        world.barrier()
    });
}
