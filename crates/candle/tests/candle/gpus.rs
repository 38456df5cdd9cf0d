//! What only a GPU can get wrong.

use candle_core::{DType, Device, Tensor, Var};
use dist_candle::{all_gather, all_reduce, broadcast, recv, send, send_recv, wait};
use dist_runtime::ErrorKind::{InvalidArgument, LimitExceeded, Mismatch, Unsupported};
use dist_runtime::{Group, ReduceOp};

use crate::sample::numbers;
use crate::{Kind, assert_fails, ranks};

#[test]
fn tensors_on_the_wrong_device_are_refused() {
    skip_without_gpus!();
    ranks(Kind::Cuda, 2, |world, gpu| {
        let (me, ones) = (world.rank(), |on: &Device| Tensor::new(&[1_f32; 2], on));
        let sum = |group, on: &Device| all_reduce(group, &ones(on)?, ReduceOp::Sum);
        assert_fails(sum(world, [gpu, &Device::Cpu][me]), Mismatch, &["on a GPU", "on the CPU"]);
        assert_fails(sum(world, &Device::new_cuda(2)?), InvalidArgument, &["cuda:2, the group on"]);
        let alone = Group::solo()?;
        assert_fails(sum(&alone, gpu), InvalidArgument, &["the group has no GPU"]);
        let told = broadcast(world, Some(&ones(&Device::Cpu)?), 0, gpu);
        assert_fails(told, [InvalidArgument, Mismatch][me], &["the root's tensor is on Cpu"]);
        assert_fails(send(world, &ones(gpu)?, 1 - me, 5), Unsupported, &["use tag 0"]);
        assert_fails(recv(world, 1 - me, 5, gpu), Unsupported, &["use tag 0"]);

        for device in [gpu, &Device::Cpu] {
            assert_eq!(numbers(world, &sum(world, device)?)?, [2.0; 2]);
        }
        Ok(())
    });
}

#[test]
fn a_view_that_candles_kernels_cannot_count_is_refused() {
    skip_without_gpus!();
    ranks(Kind::Cuda, 1, |world, gpu| {
        let huge = Tensor::zeros(1, DType::U8, gpu)?.broadcast_as(1 << 31)?;
        assert_fails(all_gather(world, &huge, 0), LimitExceeded, &["can be rearranged"]);
        Ok(())
    });
}

#[test]
fn a_result_on_a_gpu_stays_in_the_graph() {
    skip_without_gpus!();
    ranks(Kind::Cuda, 2, |world, gpu| {
        let sum = all_reduce(world, &*Var::new(&[1_f32, 2.0], gpu)?, ReduceOp::Sum)?;
        assert_eq!((sum.track_op(), numbers(world, &sum)?), (true, vec![2.0, 4.0]));
        Ok(())
    });
}

#[test]
fn wait_fails_for_a_call_that_returned_and_never_finished() {
    skip_without_gpus!();
    ranks(Kind::Cuda, 2, |world, gpu| {
        let (ones, other) = (Tensor::new(&[1_f32; 2], gpu)?, 1 - world.rank());
        assert_eq!(numbers(world, &send_recv(world, &ones, other, other, 0)?)?, [1.0; 2]);
        if world.rank() == 1 {
            world.recv(&mut [0_u8], 0, 1)?;
            world.abort("as the test wants");
            return Ok(());
        }
        send(world, &ones, 1, 0)?;
        world.send(&[0_u8], 1, 1)?;
        assert!(wait(world, gpu).unwrap_err().to_string().contains("as the test wants"));
        Ok(())
    });
}
