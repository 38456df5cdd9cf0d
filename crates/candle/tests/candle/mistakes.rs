//! Calls that cannot give a right result are errors, on every rank that would be misled.

use candle_core::{DType, Device, Tensor, Var};
use dist_candle::{
    all_gather, all_reduce, all_to_all, all_to_all_uneven, broadcast, recv, reduce_scatter, send,
    send_recv,
};
use dist_runtime::ErrorKind::{
    Aborted, InvalidArgument, LimitExceeded, Mismatch, Protocol, Unsupported,
};
use dist_runtime::Group;
use dist_runtime::ReduceOp::{Max, Sum, Xor};
use dist_test::TestResult;

use crate::sample::{self, ONLY_MOVED, labels, numbers};
use crate::{Kind, assert_fails, ranks};

on_each_device!(
    ranks_that_differ_in_all_but_their_bytes_are_named,
    a_refusal_on_one_rank_fails_all_and_leaves_them_in_step,
    bad_arguments_are_refused_by_name,
);

fn still_works(world: &Group, device: &Device) -> TestResult {
    let ranks = all_gather(world, &Tensor::new(&[world.rank() as u32], device)?, 0)?;
    assert_eq!(numbers(world, &ranks)?, Vec::from_iter((0..world.size()).map(|it| it as f64)));
    Ok(())
}

fn ranks_that_differ_in_all_but_their_bytes_are_named(kind: Kind) {
    ranks(kind, 3, |world, device| {
        let odd = usize::from(world.rank() == 1);
        let tensor = |dims, dtype| sample::tensor(&labels(0, dims)?, dtype, device);
        let names_rank_1 = |outcome, parts: &[&str]| {
            assert_eq!(assert_fails(outcome, Mismatch, parts).peer(), Some(1));
        };

        let turned = tensor([[3, 6, 3], [3, 3, 6]][odd], DType::F32)?;
        let shapes = ["rank 1:", "f32 [3, 3, 6]", "ranks 0, 2:", "f32 [3, 6, 3]"];
        names_rank_1(all_reduce(world, &turned, Sum), &shapes);
        names_rank_1(reduce_scatter(world, &turned, 0, Sum), &shapes);
        names_rank_1(all_to_all(world, &turned, 0, 0), &shapes);
        names_rank_1(all_gather(world, &turned, 0), &["[_, 3, 6]", "[_, 6, 3]"]);
        names_rank_1(all_to_all_uneven(world, &turned, &[1; 3]).map(|it| it.0), &["[_, 3, 6]"]);

        let bytes = tensor([1, 1, 4], [DType::F8E4M3, DType::F8E8M0][odd])?;
        names_rank_1(all_gather(world, &bytes, 0), &["f8e4m3", "f8e8m0"]);

        let cube = tensor([3, 3, 3], DType::I32)?;
        names_rank_1(all_gather(world, &cube, odd), &["[3, _, 3]", "[_, 3, 3]"]);
        names_rank_1(reduce_scatter(world, &cube, odd, Sum), &["axis 1", "axis 0"]);
        names_rank_1(all_to_all(world, &cube, odd, 2), &["axis 1 to 2", "axis 0 to 2"]);
        names_rank_1(all_to_all(world, &cube, 2, odd), &["axis 2 to 1", "axis 2 to 0"]);
        names_rank_1(all_reduce(world, &cube, [Sum, Max][odd]), &["by max", "by sum"]);
        names_rank_1(broadcast(world, Some(&cube), odd, device), &["root 1", "root 0"]);
        let another_call = match odd {
            0 => all_gather(world, &cube, 0),
            _ => all_to_all_uneven(world, &cube, &[1; 3]).map(|it| it.0),
        };
        names_rank_1(another_call, &["all_to_all_uneven of", "all_gather of"]);
        still_works(world, device)
    });
}

fn a_refusal_on_one_rank_fails_all_and_leaves_them_in_step(kind: Kind) {
    ranks(kind, 2, |world, device| {
        let me = world.rank();
        let tensor = |dtype| Tensor::zeros((2, 2), dtype, device);
        let (good, narrow) = (tensor(DType::F16)?, tensor([DType::F16, DType::I16][me])?);
        let outcomes = [
            (all_reduce(world, &narrow, Sum), Unsupported, "i16 can be moved but not reduced"),
            (all_gather(world, &good, 2 * me), InvalidArgument, "has no such axis"),
            (broadcast(world, None, 1, device), InvalidArgument, "the root must give a tensor"),
        ];
        for (outcome, kind, cause) in outcomes {
            let error = assert_fails(outcome, [Mismatch, kind][me], &["refused", cause]);
            assert_eq!(error.peer(), [Some(1), None][me]);
        }
        still_works(world, device)
    });
}

fn bad_arguments_are_refused_by_name(kind: Kind) {
    ranks(kind, 2, |world, device| {
        let other = 1 - world.rank();
        let tensor = |dims, dtype| sample::tensor(&labels(0, dims)?, dtype, device);
        for dtype in ONLY_MOVED {
            let (tensor, cause) = (tensor([2, 2, 4], dtype)?, [dtype.as_str(), "not reduced"]);
            assert_fails(all_reduce(world, &tensor, Sum), Unsupported, &cause);
            assert_fails(reduce_scatter(world, &tensor, 0, Sum), Unsupported, &cause);
        }
        let invalid = |outcome, cause| drop(assert_fails(outcome, InvalidArgument, &[cause]));
        let floats = tensor([3, 2, 2], DType::F32)?;
        invalid(all_reduce(world, &floats, Xor), "f32 cannot be reduced by xor");
        invalid(reduce_scatter(world, &floats, 0, Sum), "axis 0 of [3, 2, 2] cannot be cut into 2");
        invalid(all_to_all(world, &floats, 1, 3), "no such axis");
        invalid(all_gather(world, &Tensor::new(1_u8, device)?, 0), "no such axis");
        invalid(broadcast(world, Some(&floats), 2, device), "root 2 is not a rank");
        invalid(recv(world, 2, 0, device), "peer 2 is not a rank");
        invalid(send_recv(world, &floats, other, world.rank(), 0), "itself");
        for lens in [&[3][..], &[1, 1], &[1, 1, 1]] {
            invalid(all_to_all_uneven(world, &floats, lens).map(|it| it.0), "2 lengths that add");
        }
        assert_fails(all_to_all_uneven(world, &floats, &[usize::MAX, 4]), LimitExceeded, &[]);

        let packed = tensor([2, 2, 2], DType::F4)?;
        for view in [packed.t()?, packed.narrow(2, 1, 1)?, packed.flatten_all()?.narrow(0, 1, 2)?] {
            invalid(all_gather(world, &view, 0), "f4 is packed");
        }
        invalid(all_to_all(world, &packed, 2, 0), "f4 is packed");
        invalid(all_gather(world, &packed.reshape((2, 4, 1))?, 2), "f4 is packed");
        let short = Tensor::from_raw_buffer(&[0; 3], DType::F8E8M0, &[4], device)?;
        invalid(all_gather(world, &short, 0), "too short for shape [4]");

        let deep = Tensor::zeros(&[1; 30][..], DType::U8, device)?;
        assert_fails(send(world, &deep, other, 0), LimitExceeded, &["30 axes"]);
        let passed = send_recv(world, &deep.squeeze(0)?, other, other, 0)?;
        assert_eq!(passed.dims(), [1; 29]);
        still_works(world, device)
    });
}

#[test]
fn a_backward_pass_fails_at_a_call_unless_its_input_was_detached() {
    ranks(Kind::Cpu, 2, |world, device| {
        let (weights, other) = (Var::new(&[1_f32, 2.0], device)?, 1 - world.rank());
        let doubled = (weights.as_tensor() * 2.0)?;
        let results = [
            ("all_reduce", all_reduce(world, &doubled, Sum)?),
            ("all_gather", all_gather(world, &doubled, 0)?),
            ("reduce_scatter", reduce_scatter(world, &doubled, 0, Sum)?),
            ("all_to_all", all_to_all(world, &doubled, 0, 0)?),
            ("all_to_all_uneven", all_to_all_uneven(world, &doubled, &[1, 1])?.0),
            ("send_recv", send_recv(world, &doubled, other, other, 0)?),
        ];
        assert_eq!(results[0].1.to_vec1::<f32>()?, [4.0, 8.0]);
        for (call, result) in results {
            let error = result.sum_all()?.backward().unwrap_err().to_string();
            assert!(error.contains(&format!("through dist_candle::{call};")), "{error}");
        }
        let told = broadcast(world, Some(&doubled), 0, device)?;
        assert_eq!(told.sum_all()?.backward().is_err(), world.rank() == 0);

        let constant = all_reduce(world, &doubled.detach(), Sum)?;
        let gradients = (constant * weights.as_tensor())?.sum_all()?.backward()?;
        assert_eq!(gradients.get(&weights).unwrap().to_vec1::<f32>()?, [4.0, 8.0]);
        Ok(())
    });
}

#[test]
fn a_header_that_makes_no_sense_ends_the_group() {
    let headers = [
        ([1, 99, 1, 1], Protocol, "rank 0 sends something that is no tensor"),
        ([1, 0, 30, 1], Protocol, "rank 0 sends something that is no tensor"),
        ([0, 0, 1, 1], Mismatch, "rank 0 sends a tensor on a GPU to a receive on the CPU"),
        ([1, 0, 1, u64::MAX], LimitExceeded, "is too large"),
        ([1, 0, 1, 1 << 56], LimitExceeded, "cannot allocate"),
    ];
    for (start, kind, cause) in headers {
        ranks(Kind::Cpu, 2, |world, device| {
            if world.rank() == 0 {
                world.send(&[&start[..], &[0; 28]].concat(), 1, 0)?;
                assert_fails(recv(world, 1, 0, device), Aborted, &[cause]);
            } else {
                assert_fails(recv(world, 0, 0, device), kind, &[cause]);
            }
            Ok(())
        });
    }
}

#[test]
fn an_error_keeps_its_words_in_candles_result() {
    let call = || -> candle_core::Result<Tensor> {
        Ok(broadcast(&Group::solo().unwrap(), None, 0, &Device::Cpu)?)
    };
    assert!(call().unwrap_err().to_string().contains("broadcast refused: the root must give"));
}
