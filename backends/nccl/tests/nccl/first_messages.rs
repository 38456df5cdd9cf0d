use dist_core::{Call, ErrorKind, Group, Result};
use dist_nccl::{input, output, wait};

use crate::rig::{Bench, SHORT, assert_says, failure_of, ranks};
use crate::scenarios::{crossed_sends, one_sided_batches};
use crate::suite::cuda;

#[test]
fn first_messages_may_be_batched_on_one_side_only() {
    for size in 2..=4 {
        ranks(size).run(one_sided_batches);
    }
}

#[test]
fn split_and_shrunk_groups_connect_their_own_ranks() {
    ranks(3).run(|world| {
        one_sided_batches(world)?;
        one_sided_batches(&world.split("reversed", 0, -(world.rank() as i64))?)?;
        // It can fail, if rank 1 is quick.
        let _ = world.barrier();
        if world.rank() == 1 {
            world.abort("it is leaving");
            return Ok(());
        }
        failure_of(world);
        one_sided_batches(&world.shrink(10 * SHORT)?)
    });
}

#[test]
fn a_gather_leaves_no_pair_half_connected() {
    ranks(4).run(|group| {
        let bench = Bench::new(group)?;
        let mut all = cuda(bench.stream.alloc_zeros::<f32>(16))?;
        let ours = input(&bench.data, &bench.stream)?;
        group.gather(&ours, &mut output(&mut all, &bench.stream)?, 2)?;
        one_sided_batches(group)
    });
}

#[test]
fn two_ranks_that_both_send_first_keep_their_cuda_contexts() {
    ranks(2).run(|pair| crossed_sends(&pair.with_timeout(3 * SHORT)));
}

/// Rank 0 sends a value round the ring, and awaits it in the same batch.
fn pass_round(group: &Group) -> Result<f32> {
    let (mut bench, rank) = (Bench::new(group)?, group.rank());
    if rank == 0 {
        let token = cuda(bench.stream.clone_htod(&[7.0_f32; 4]))?;
        let (from, mut to) =
            (input(&token, &bench.stream)?, output(&mut bench.data, &bench.stream)?);
        group.batch(&mut [Call::send(&from, 1, 0), Call::recv(&mut to, 2, 0)])?;
        wait(group, &bench.stream)?;
    } else {
        group.recv(&mut output(&mut bench.data, &bench.stream)?, rank - 1, 0)?;
        group.send(&input(&bench.data, &bench.stream)?, (rank + 1) % 3, 0)?;
    }
    bench.result(group)
}

#[test]
fn a_batch_whose_new_peers_wait_for_each_other_is_told_a_remedy_that_works() {
    let errors = ranks(3).run(|group| {
        let hurried = group.with_timeout(SHORT);
        Ok(pass_round(if group.rank() == 0 { &hurried } else { group }).unwrap_err())
    });
    for error in errors {
        assert_says(&error, &["rank 0 did not connect", "one of ranks 1-2", "one `all_to_all`"]);
    }
    let values = ranks(3).run(|group| {
        let mut bench = Bench::new(group)?;
        let from = cuda(bench.stream.alloc_zeros::<f32>(3))?;
        let (from, mut to) = (input(&from, &bench.stream)?, bench.data.slice_mut(..3));
        group.all_to_all(&from, &mut output(&mut to, &bench.stream)?)?;
        pass_round(group)
    });
    assert_eq!(values, [7.0; 3]);
}

#[test]
fn connecting_to_a_new_peer_puts_no_message_behind_one_with_an_old_peer() {
    ranks(3).run(|group| crate::scenarios::ring_with_one_new_peer(&group.with_timeout(30 * SHORT)));
}

#[test]
fn a_first_message_is_refused_in_a_capture_and_a_later_one_replays() {
    ranks(2).run(|group| {
        let mut bench = Bench::without_events(group)?;
        let message = |bench: &mut Bench| match group.rank() {
            0 => group.send(&input(&bench.data, &bench.stream)?, 1, 0),
            _ => group.recv(&mut output(&mut bench.data, &bench.stream)?, 0, 0),
        };
        bench.capture(|bench| {
            let error = message(bench).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert_says(&error, &["first message", "once beforehand"]);
            Ok(())
        })?;
        message(&mut bench)?;
        let graph = bench.capture(message)?;
        cuda(bench.stream.memcpy_htod(&[5.0 + group.rank() as f32; 4], &mut bench.data))?;
        cuda(graph.launch())?;
        assert_eq!(bench.result(group)?, 5.0);
        Ok(())
    });
}
