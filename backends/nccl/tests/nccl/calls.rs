use dist_core::{Call, ErrorKind, ReduceOp};
use dist_nccl::cudarc::driver::CudaContext;
use dist_nccl::{input, output, wait};

use crate::rig::{Bench, Gpu, assert_says, equip, eventually, ranks};
use crate::suite::{cuda, stream_for};

#[test]
fn views_of_slices_are_read_and_written_at_their_offsets() {
    let results = ranks(2).run(|group| {
        let stream = stream_for(group)?;
        let base = 10 * group.rank() as i32;
        let from = cuda(stream.clone_htod(&[base, base + 1, base + 2]))?;
        let mut to = cuda(stream.alloc_zeros::<i32>(6))?;
        let (part, mut room) = (from.slice(1..), to.slice_mut(1..5));
        group.all_gather(&input(&part, &stream)?, &mut output(&mut room, &stream)?)?;
        wait(group, &stream)?;
        cuda(stream.clone_dtoh(&to))
    });
    assert_eq!(results, [[0, 1, 2, 11, 12, 0]; 2]);
}

#[test]
fn a_call_returns_while_its_peer_has_not_come_and_other_streams_wait_for_it() {
    let results = ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        let other = cuda(bench.stream.context().new_stream())?;
        let waits = || ["cuStreamSynchronize", "cuCtxSynchronize"].map(|it| bench.gpu.calls(it));
        let before = waits();
        if group.rank() == 1 {
            group.barrier()?;
            std::thread::sleep(crate::rig::SHORT);
        }
        group.all_reduce(&mut output(&mut bench.data, &other)?, ReduceOp::Sum)?;
        assert_eq!(waits(), before);
        if group.rank() == 0 {
            group.barrier()?;
        }
        cuda(bench.stream.clone_dtoh(&bench.data))
    });
    assert_eq!(results, [[3.0; 4]; 2]);
}

#[test]
fn what_nccl_cannot_do_is_refused_by_name_before_anything_is_enqueued() {
    ranks(2).run(|group| {
        let mut bench = Bench::without_events(group)?;
        let (stream, peer) = (bench.stream.clone(), 1 - group.rank());
        let (mut a, mut b) =
            (cuda(stream.alloc_zeros::<u32>(4))?, cuda(stream.alloc_zeros::<u32>(4))?);
        let (mut a, mut b) = (output(&mut a, &stream)?, output(&mut b, &stream)?);
        for op in [ReduceOp::And, ReduceOp::Or, ReduceOp::Xor] {
            let mut batch = [Call::all_reduce(&mut a, ReduceOp::Sum), Call::all_reduce(&mut b, op)];
            let error = group.batch(&mut batch).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert_says(&error, &[&format!("NCCL has no `{op}`")]);
        }
        let error = group.all_reduce(&mut a, ReduceOp::Avg).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert_says(&error, &["no exact `avg` of u32"]);
        assert_says(&group.recv(&mut a, peer, 7).unwrap_err(), &["no tags", "tag 7"]);
        assert_eq!(bench.gpu.calls("ncclGroupStart"), 0);
        assert_eq!(bench.sum(group)?, 3.0);
        Ok(())
    });
}

#[test]
fn memory_or_a_stream_of_another_gpu_is_refused_and_the_threads_gpu_is_kept() {
    ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        let mut elsewhere = group.options().clone();
        equip(&mut elsewhere);
        let other = cuda(CudaContext::new(Gpu::of(&elsewhere).0 as usize))?;
        let stream = other.default_stream();
        let mut foreign = cuda(stream.alloc_zeros::<f32>(4))?;
        let error = group.all_reduce(&mut output(&mut foreign, &stream)?, ReduceOp::Sum);
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_says(&output(&mut bench.data, &stream).unwrap_err(), &["the stream is on cuda:"]);

        let mut ours = output(&mut bench.data, &bench.stream)?;
        cuda(other.bind_to_thread())?;
        group.all_reduce(&mut ours, ReduceOp::Sum)?;
        let current = cuda(dist_nccl::cudarc::driver::result::ctx::get_current())?;
        assert_eq!(current, Some(other.cu_ctx()));
        drop(ours);
        assert_eq!(bench.result(group)?, 3.0);
        Ok(())
    });
}

#[test]
fn the_rows_of_an_inner_all_gather_are_one_launch() {
    ranks(2).run(|group| {
        let bench = Bench::new(group)?;
        let mut to = cuda(bench.stream.alloc_zeros::<f32>(8))?;
        let from = input(&bench.data, &bench.stream)?;
        group.all_gather_inner(&from, &mut output(&mut to, &bench.stream)?, 4)?;
        assert_eq!(cuda(bench.stream.clone_dtoh(&to))?, [1.0, 2.0].repeat(4));
        assert_eq!(["ncclAllGather", "ncclGroupEnd"].map(|it| bench.gpu.calls(it)), [4, 1]);
        Ok(())
    });
}

#[test]
fn ranks_may_batch_their_collectives_differently() {
    ranks(2).run(|group| {
        let mut first = Bench::new(group)?;
        let mut second = cuda(first.stream.clone_htod(&[5.0_f32; 4]))?;
        let (mut a, mut b) =
            (output(&mut first.data, &first.stream)?, output(&mut second, &first.stream)?);
        if group.rank() == 0 {
            group.all_reduce_many([&mut a, &mut b], ReduceOp::Sum)?;
        } else {
            group.all_reduce(&mut a, ReduceOp::Sum)?;
            group.all_reduce(&mut b, ReduceOp::Sum)?;
        }
        drop((a, b));
        assert_eq!(first.result(group)?, 3.0);
        Ok(())
    });
}

#[test]
fn events_are_reused() {
    ranks(2).run(|group| {
        let mut bench = Bench::new(group)?;
        bench.sum(group)?;
        // The watchdog hands the first event back within a tick or two.
        let mut reused = false;
        for _ in 0..100 {
            std::thread::sleep(crate::rig::SHORT / 6);
            let created = bench.gpu.calls("cuEventCreate");
            bench.enqueue_sum(group)?;
            let mut all = [u8::from(bench.gpu.calls("cuEventCreate") == created)];
            group.all_reduce(&mut all, ReduceOp::Min)?;
            reused = all == [1];
            if reused {
                break;
            }
        }
        assert!(reused);
        Ok(())
    });
}

#[test]
fn deterministic_calls_on_two_streams_take_turns_with_the_staging_buffer() {
    ranks(2).options(|_, options| options.deterministic = true).run(|group| {
        let (mut first, mut second) = (Bench::new(group)?, Bench::new(group)?);
        cuda(second.stream.memcpy_htod(&[50.0; 4], &mut second.data))?;
        first.gpu.inject("our kernels are slow");
        first.enqueue_sum(group)?;
        second.enqueue_sum(group)?;
        eventually(|| first.gpu.calls("cuLaunchKernel") == 2);
        // Time for the second call to overwrite what the first has not combined yet.
        std::thread::sleep(crate::rig::SHORT);
        first.gpu.heal();
        assert_eq!((first.result(group)?, second.result(group)?), (3.0, 100.0));
        Ok(())
    });
}

#[test]
fn checking_calls_names_the_rank_that_differs_before_nccl_sees_it() {
    let errors = ranks(3).options(|_, options| options.check_device_calls = true).run(|group| {
        let mut bench = Bench::new(group)?;
        let op = if group.rank() == 2 { ReduceOp::Max } else { ReduceOp::Sum };
        let error = group.all_reduce(&mut output(&mut bench.data, &bench.stream)?, op);
        assert_eq!(bench.gpu.calls("ncclAllReduce"), 0);
        Ok(error.unwrap_err())
    });
    for error in errors {
        assert_eq!((error.kind(), error.peer()), (ErrorKind::Mismatch, Some(2)), "{error}");
        assert_says(&error, &["f32, max", "f32, sum"]);
    }
}

#[test]
fn checking_calls_compares_uneven_counts_pair_by_pair() {
    let errors = ranks(2).options(|_, options| options.check_device_calls = true).run(|group| {
        let bench = Bench::new(group)?;
        let expected = if group.rank() == 0 { [2, 3] } else { [2, 2] };
        let mut to = cuda(bench.stream.alloc_zeros::<f32>(expected.iter().sum()))?;
        let (from, mut to) = (input(&bench.data, &bench.stream)?, output(&mut to, &bench.stream)?);
        Ok(group.all_to_all_uneven(&from, &[2, 2], &mut to, &expected).unwrap_err())
    });
    for error in errors {
        assert_says(&error, &["rank 1 sends 2 elements to rank 0, which expects 3"]);
    }
}
