//! How long each call waited, from when the other ranks made theirs.

use std::collections::HashMap;

use super::Slice;
use crate::OpKind;
use crate::flight::record::State;

#[derive(Clone, Copy)]
pub(super) struct Wait {
    pub(super) until: i128,
    /// The global rank that came last, if it is known.
    pub(super) rank: Option<usize>,
}

/// For each of `slices`, which are in the order of their starts. `None` if the records do not tell.
pub(super) fn find(slices: &[Slice<'_>]) -> Vec<Option<Wait>> {
    let mut waits = vec![None; slices.len()];
    let mut collectives: HashMap<_, Vec<usize>> = HashMap::new();
    // The sends and the receives from one rank to another with one tag.
    let mut channels: HashMap<_, [Vec<usize>; 2]> = HashMap::new();
    let mut recorded_since = HashMap::new();
    for (index, &Slice { record, group, call, start, end }) in slices.iter().enumerate() {
        recorded_since.entry((&group.id, record.rank)).or_insert(start);
        if call.on_device || call.state == State::Refused {
            continue;
        }
        let peer = call.peer.and_then(|peer| group.members.get(peer).copied());
        waits[index] = (call.state != State::Done).then_some(Wait { until: end, rank: peer });
        match (call.sequence, peer) {
            (Some(sequence), _) => {
                collectives.entry((&group.id, sequence)).or_default().push(index)
            }
            (_, Some(peer)) if call.operation == OpKind::Send => {
                channels.entry((&group.id, record.rank, peer, call.tag)).or_default()[0]
                    .push(index);
            }
            (_, Some(peer)) => {
                channels.entry((&group.id, peer, record.rank, call.tag)).or_default()[1].push(index)
            }
            _ => {}
        }
    }
    let arrival =
        |index: usize| Wait { until: slices[index].start, rank: Some(slices[index].record.rank) };
    for calls in
        collectives.values().filter(|calls| calls.len() >= slices[calls[0]].group.members.len())
    {
        calls.iter().for_each(|&index| waits[index] = calls.last().copied().map(arrival));
    }
    for ((id, _, receiver, _), [sends, receives]) in channels {
        // The receives of earlier sends have left the record.
        let since = recorded_since.get(&(id, receiver)).copied().unwrap_or(i128::MAX);
        let mut sends = sends.into_iter().skip_while(|&send| slices[send].end < since).peekable();
        for receive in receives {
            let Some(send) = sends.next_if(|&send| slices[send].start <= slices[receive].end)
            else {
                continue;
            };
            waits[receive] = Some(arrival(send));
            // A small message goes before its receive is posted.
            let has_waited = slices[receive].start <= slices[send].end;
            waits[send] = Some(arrival(if has_waited { receive } else { send }));
        }
    }
    waits
}
