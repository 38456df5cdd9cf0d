//! Started calls on the device, which NCCL needs in the order of the program.

use dist_core::{Call, ReduceOp};
use dist_nccl::{input, output};

use crate::rig::{Bench, ranks};

#[test]
fn started_calls_of_several_groups_are_enqueued_before_the_next_begins() {
    ranks(2).run(|world| {
        let pair = world.subgroup("pair", &[0, 1])?;
        let mut benches = [Bench::new(world)?, Bench::new(world)?, Bench::new(world)?];
        let (gpu, stream) = (benches[0].gpu, benches[0].stream.clone());
        let [first, second, third] = benches.each_mut().map(|bench| &mut bench.data);
        {
            let (mut first, mut second) = (output(first, &stream)?, output(second, &stream)?);
            let (sent, mut received) = match world.rank() {
                0 => (Some(input(third, &stream)?), None),
                _ => (None, Some(output(third, &stream)?)),
            };
            let enqueued = || ["ncclAllReduce", "ncclSend", "ncclRecv"].map(|it| gpu.calls(it));
            world.scope(|outer| {
                outer.start(Call::all_reduce(&mut first, ReduceOp::Sum))?;
                assert_eq!(enqueued()[0], 1);
                pair.scope(|inner| {
                    inner.start(Call::all_reduce(&mut second, ReduceOp::Max))?;
                    assert_eq!(enqueued()[0], 2);
                    Ok(())
                })?;
                let before = enqueued();
                sent.iter().try_for_each(|it| outer.start(Call::send(it, 1, 0)).map(drop))?;
                if let Some(received) = &mut received {
                    outer.start(Call::recv(received, 0, 0))?;
                }
                assert!(enqueued()[1 + world.rank()] > before[1 + world.rank()]);
                Ok(())
            })?;
        }
        dist_nccl::wait(world, &stream)?;
        assert_eq!(benches.each_ref().map(|bench| bench.result(world)), [3.0, 2.0, 1.0].map(Ok));
        Ok(())
    });
}
