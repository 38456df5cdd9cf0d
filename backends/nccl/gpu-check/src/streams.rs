//! The checks of calls on several streams.

use std::time::{Duration, Instant};

use dist_core::Group;
use dist_nccl::cudarc::driver::sys;

use crate::Outcome;
use crate::checks::{Sum, note, require};
use crate::scenarios::delay;

const DELAY: Duration = Duration::from_millis(300);

pub(crate) fn per_thread(group: &Group) -> Outcome {
    let (mut sum, mut late) = (Sum::warm(group)?, Sum::warm(group)?);
    sum.stream = sum.stream.context().per_thread_stream();
    late.fill(group, 2.0)?;
    // Rank 0's input is late, and so are the others' results.
    delay(&sum.stream, if group.rank() == 0 { DELAY } else { Duration::ZERO })?;
    sum.stream.memcpy_dtod(&late.data, &mut sum.data)?;
    sum.enqueue(group)?;
    sum.verify(group, 2.0)?;
    sum.replay(group)
}

/// A GPU with room for both kernels cannot be made to deadlock, so this looks at the order itself.
pub(crate) fn order(world: &Group) -> Outcome {
    if std::env::var_os("NCCL_LAUNCH_ORDER_IMPLICIT").is_some() {
        return Err("unset NCCL_LAUNCH_ORDER_IMPLICIT, which turns our own order off".into());
    }
    let other = &world.split("other", 0, 0)?;
    let (mut first, mut second) = (Sum::warm(world)?, Sum::warm(other)?);
    for captured in [false, true] {
        first.fill(world, 2.0)?;
        second.fill(other, 3.0)?;
        let mut started = Instant::now();
        if captured {
            first.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            second.stream.join(&first.stream)?;
        }
        delay(&first.stream, DELAY)?;
        first.enqueue(world)?;
        second.enqueue(other)?;
        // It can overlap the first delay only if the second call has not waited for the first.
        delay(&second.stream, DELAY)?;
        first.stream.join(&second.stream)?;
        let mut graph = None;
        if captured {
            graph = first.stream.end_capture(sys::CUgraphInstantiate_flags(0))?;
            started = Instant::now();
        }
        graph.iter().try_for_each(|graph| graph.launch())?;
        first.verify(world, 2.0)?;
        let taken = started.elapsed();
        second.verify(other, 3.0)?;
        note(world, format_args!("two delays of {DELAY:?} took {taken:.0?}"));
        require(taken >= 2 * DELAY, || "the second group's call overtook the first's".into())?;
    }
    Ok(())
}
