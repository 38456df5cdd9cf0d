//! How long each call waited, from when the other ranks made theirs.

use std::collections::{BTreeMap, HashMap};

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
    for (index, &Slice { record, group, call, end, .. }) in slices.iter().enumerate() {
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
    for [sends, receives] in channels.values() {
        for (send, receive) in pair(slices, sends, receives) {
            waits[receive] = Some(arrival(send));
            // A small message goes before its receive is posted.
            let has_waited = slices[receive].start <= slices[send].end;
            waits[send] = Some(arrival(if has_waited { receive } else { send }));
        }
    }
    waits
}

/// Messages keep their order, but the two records may begin at different ones. A receive that has
/// waited ends when its send does, so each votes for that alignment with the time that it took.
fn pair(slices: &[Slice<'_>], sends: &[usize], receives: &[usize]) -> Vec<(usize, usize)> {
    let mut votes: BTreeMap<isize, i128> = BTreeMap::new();
    for (at, receive) in receives.iter().map(|&it| &slices[it]).enumerate() {
        let later = sends.partition_point(|&send| slices[send].end < receive.end);
        let around = later.saturating_sub(1)..sends.len().min(later + 1);
        let nearest = around.min_by_key(|&it| (slices[sends[it]].end - receive.end).abs());
        if let Some(nearest) = nearest.filter(|_| receive.call.state == State::Done) {
            *votes.entry(nearest as isize - at as isize).or_default() +=
                receive.end - receive.start;
        }
    }
    let Some((offset, _)) = votes.into_iter().max_by_key(|it| it.1) else { return Vec::new() };
    let send_of = |at: usize| sends.get(at.checked_add_signed(offset)?).copied();
    receives.iter().enumerate().filter_map(|(at, &receive)| Some((send_of(at)?, receive))).collect()
}
