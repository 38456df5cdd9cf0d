//! Ranks that disagree on a call, and results that must not depend on the batch.

use std::thread;

use dist_runtime::ErrorKind::Mismatch;
use dist_runtime::ReduceOp::{Max, Sum};
use dist_runtime::{Call, Group, Result, bf16, init};

use crate::{LAYOUTS, assert_fails, everywhere, sum};

/// Rank 2 makes `call` with `true`. All must fail and hear both sides, for few and many elements.
#[track_caller]
fn differ(call: impl Fn(&Group, bool, usize) -> Result<()>, sides: impl Fn(usize) -> [String; 2]) {
    everywhere(4, &[], |world| {
        for len in [4, 200_000] {
            let group = world.subgroup("attn.tp", &[0, 1, 2, 3])?;
            sum(&group, 1)?;
            world.barrier()?;
            let [odd, usual] = sides(len);
            let words = [&*format!("rank 2: {odd}"), &format!("ranks 0-1, 3: {usual}"), "attn.tp"];
            assert_fails(call(&group, world.rank() == 2, len), Mismatch, 2, &words);
        }
        Ok(sum(&world, 1)?)
    });
}

fn all_reduce(dtype: &str, op: &str, len: usize) -> String {
    format!("all_reduce #2 ({dtype}, {op}, count {len})")
}

#[test]
fn differing_lengths_are_listed() {
    let odd_lens: [fn(usize) -> usize; 3] = [|len| len + 1, |len| 200_004 - len, |_| 0];
    for odd_len in odd_lens {
        differ(
            |group, odd, len| {
                group.all_reduce(&mut vec![1_f32; if odd { odd_len(len) } else { len }], Sum)
            },
            |len| [odd_len(len), len].map(|len| all_reduce("f32", "sum", len)),
        );
    }
}

#[test]
fn differing_types_of_one_size_are_both_named() {
    differ(
        |group, odd, len| match odd {
            true => group.all_reduce(&mut vec![1_i32; len], Sum),
            false => group.all_reduce(&mut vec![1_f32; len], Sum),
        },
        |len| ["i32", "f32"].map(|dtype| all_reduce(dtype, "sum", len)),
    );
}

#[test]
fn equal_buckets_in_opposite_order_are_told_apart_by_their_labels() {
    differ(
        |group, odd, len| {
            let mut buckets = [0, 1].map(|label| (label, vec![1_f32; len]));
            buckets.rotate_left(odd.into());
            group.scope(|scope| {
                let mut calls =
                    buckets.iter_mut().map(|it| Call::all_reduce(&mut it.1, Sum).label(it.0));
                calls.try_for_each(|call| scope.start(call).map(drop))
            })
        },
        |len| [1, 0].map(|label| format!("{} with label {label}", all_reduce("f32", "sum", len))),
    );
}

#[test]
fn a_label_differs_from_none_and_from_another_text() {
    differ(
        |group, odd, _| group.run(if odd { Call::barrier().label(0) } else { Call::barrier() }),
        |_| ["barrier #2 with label 0".into(), "barrier #2".into()],
    );
    differ(
        |group, odd, len| {
            let (input, counts) = (vec![1_u8; len], [len; 4]);
            let mut all = vec![0; 4 * len];
            let call = Call::all_gather_uneven(&input, &mut all, &counts);
            group.run(call.label(if odd { "keys" } else { "values" }))
        },
        |len| [(); 2].map(|()| format!("all_gather #2 (u8, uneven counts with total {}", 4 * len)),
    );
}

#[test]
fn differing_reductions_are_both_named() {
    differ(
        |group, odd, len| group.all_reduce(&mut vec![1_f32; len], if odd { Max } else { Sum }),
        |len| ["max", "sum"].map(|op| all_reduce("f32", op, len)),
    );
}

fn broadcast(len: usize, root: usize) -> String {
    format!("broadcast #2 (f32, count {len}, root {root})")
}

#[test]
fn differing_calls_are_both_named() {
    differ(
        |group, odd, len| match odd {
            true => group.broadcast(&mut vec![1_f32; len], 2),
            false => group.all_reduce(&mut vec![1_f32; len], Sum),
        },
        |len| [broadcast(len, 2), all_reduce("f32", "sum", len)],
    );
}

#[test]
fn two_roots_are_both_named() {
    differ(
        |group, odd, len| group.broadcast(&mut vec![1_f32; len], if odd { 2 } else { 0 }),
        |len| [2, 0].map(|root| broadcast(len, root)),
    );
}

#[test]
fn a_sender_whose_counts_are_not_expected_fails_by_its_next_call() {
    everywhere(4, &[], |world| {
        let sent = if world.rank() == 2 { [1, 3, 1, 1] } else { [1; 4] };
        let input = vec![7_u8; sent.iter().sum()];
        let first = world.all_to_all_uneven(&input, &sent, &mut [0_u8; 4], &[1; 4]);
        assert!(first.is_err() || world.rank() != 1);
        let words = ["rank 2 sends 3 elements to rank 1, which expects 1"];
        assert_fails(first.and_then(|()| world.barrier()), Mismatch, 2, &words);
        Ok(())
    });
}

#[test]
fn a_message_that_does_not_fit_its_receive_fails_both_ends() {
    everywhere(2, &[], |world| {
        let outcome = match world.rank() {
            0 => world.send(&[1_i32; 4], 1, 0).and_then(|()| world.barrier()),
            _ => world.recv(&mut [0_f32; 4], 0, 0),
        };
        assert_fails(outcome, Mismatch, 0, &["send (i32, count 4", "recv (f32, count 4"]);
        Ok(())
    });
}

#[test]
fn threads_that_receive_with_one_tag_each_get_whole_messages() {
    const LEN: usize = 1 << 20;
    everywhere(2, &[], |world| {
        if world.rank() == 0 {
            return Ok((0..12).try_for_each(|index: u8| world.send(&vec![index; LEN], 1, 0))?);
        }
        let receive = || {
            let mut message = vec![0_u8; LEN];
            world.recv(&mut message, 0, 0).unwrap();
            assert!(message == vec![message[0]; LEN], "two messages were mixed");
            message[0]
        };
        let mut indexes = thread::scope(|threads| {
            let threads = [(); 3].map(|()| threads.spawn(|| [(); 4].map(|()| receive())));
            threads.map(|thread| thread.join().unwrap()).concat()
        });
        indexes.sort_unstable();
        assert!(indexes.into_iter().eq(0..12));
        Ok(())
    });
}

#[test]
fn deterministic_rows_have_the_same_bits_in_any_batch_and_layout() {
    const ROW: usize = 96;
    // Magnitudes far apart, so that the order of the additions shows.
    let value = |rank: usize, index: usize| {
        (1.0 + (rank * ROW + index) as f32).sin() * 10_f32.powi(((rank + index) % 5) as i32)
    };
    for (layout, size) in LAYOUTS.into_iter().flat_map(|layout| [(layout, 3), (layout, 10)]) {
        layout.ranks(size).env("DIST_DETERMINISTIC", "true").run_bare(|rank| {
            let world = init()?;
            let row = |of: &dyn Fn(usize) -> f32| (0..ROW).map(of).collect::<Vec<_>>();
            let expected = row(&|index| (0..size).map(|rank| value(rank, index)).sum());
            assert_ne!(expected, row(&|index| (0..size).rev().map(|it| value(it, index)).sum()));
            let rounded = |rank, index| bf16::from_f32(value(rank, index)).to_f32();
            let to_halves = |row: Vec<f32>| row.into_iter().map(bf16::from_f32).collect::<Vec<_>>();
            let halves = to_halves(row(&|index| (0..size).map(|it| rounded(it, index)).sum()));
            for rows in [1, 3, 100, 1500] {
                let mine = row(&|index| value(rank, index));
                let (mut batch, mut half_batch) = (mine.repeat(rows), to_halves(mine).repeat(rows));
                world.all_reduce(&mut batch, Sum)?;
                world.all_reduce(&mut half_batch, Sum)?;
                assert!(batch == expected.repeat(rows), "f32 in a batch of {rows}");
                assert!(half_batch == halves.repeat(rows), "bf16 in a batch of {rows}");
            }
            Ok(())
        });
    }
}
