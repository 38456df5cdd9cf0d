//! All-gather and reduce-scatter in place, for a backend that has neither.

use crate::OpKind;
use crate::backend::Op;

/// `ops`, with a broadcast or a reduce for each of `size` ranks where one is in place.
pub(super) fn rank_by_rank<'a>(ops: &[Op<'a>], size: usize) -> Vec<Op<'a>> {
    let mut all = Vec::new();
    for op in ops {
        let (kind, whole) = match op.kind {
            _ if !op.in_place => {
                all.push(*op);
                continue;
            }
            OpKind::AllGather => (OpKind::Broadcast, op.output),
            _ => (OpKind::Reduce, op.input),
        };
        all.extend((0..size).map(|peer| {
            let part = whole.part(peer * (whole.count / size), whole.count / size);
            Op { kind, input: part, output: part, peer, in_place: false, ..*op }
        }));
    }
    all
}
