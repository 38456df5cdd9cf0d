//! Who passes a step to whom.

use std::collections::HashMap;

use dist_core::backend::Background;
use dist_core::{Bytes, Call, Group, Result};

use super::message::{Kind, Message, pieces};
use super::ring::{self, Ring};
use super::{DOWN, LEADER, misuse};

/// Where a rank gets its steps.
pub(super) enum Source {
    Rank(usize, Option<ring::Reader>),
    /// A group of the leader and this rank, which relays them. It fails when the leader leaves,
    /// while the others may still have steps to take from the queue's own group.
    Feed(Group),
}

/// Sends steps to the ranks that get them from this one.
pub(super) struct Fanout {
    group: Group,
    feeds: Vec<Group>,
    direct: Vec<usize>,
    ring: Option<(ring::Writer, Vec<usize>)>,
}

/// The queue's own group, whose ranks are numbered as the `parent`'s are, and this rank's routes.
pub(super) fn open(parent: &Group, leads: bool) -> Result<(Group, Source, Fanout)> {
    let (me, name) = (parent.rank(), parent.name());
    if leads != (me == LEADER) {
        return Err(misuse(format!(
            "rank 0 of a group opens a StepLeader and the others a StepWorker, but this is \
             rank {me} of {name}"
        )));
    }
    let group = parent.subgroup(&format!("{name}.steps"), &Vec::from_iter(0..parent.size()))?;
    let routes = route(&group).map_err(|error| group.fail(error));
    routes.map(|(source, fanout)| (group, source, fanout))
}

fn route(group: &Group) -> Result<(Source, Fanout)> {
    let (me, hosts) = (group.rank(), hosts(group)?);
    let (feeds, direct) = Default::default();
    let mut fanout = Fanout { group: group.clone(), feeds, direct, ring: None };
    let mut source = Source::Rank(LEADER, None);
    for ranks in hosts.iter().filter(|ranks| me == LEADER || ranks.contains(&me)) {
        let (first, others) = (ranks[0], &ranks[1..]);
        match (me, first != LEADER, others.is_empty()) {
            (_, false, _) => {}
            (LEADER, _, true) => fanout.direct.push(first),
            (LEADER, _, false) => fanout.feeds.push(group.subgroup(group.name(), &[me, first])?),
            (_, _, false) if me == first => {
                source = Source::Feed(group.subgroup(group.name(), &[LEADER, me])?)
            }
            _ => {}
        }
        if !ranks.contains(&me) {
            continue;
        }
        let ring = (others.len() > 1).then(|| Ring::open(group.subgroup(group.name(), ranks)?));
        match (ring.transpose()?.flatten(), me == first) {
            (ring, false) => source = Source::Rank(first, ring.map(ring::Reader)),
            (Some(ring), true) => fanout.ring = Some((ring::Writer::new(ring), others.to_vec())),
            (None, true) => fanout.direct.extend(others),
        }
    }
    Ok((source, fanout))
}

/// The ranks of each host. Where a thread could not relay, each rank counts as one.
fn hosts(group: &Group) -> Result<Vec<Vec<usize>>> {
    if group.size() <= 2 || group.background() != Background::Native {
        return Ok((0..group.size()).map(|rank| vec![rank]).collect());
    }
    let (mut hosts, mut numbers) = (Vec::<Vec<_>>::new(), HashMap::new());
    for (rank, name) in group.all_gather_value(&group.options().host)?.into_iter().enumerate() {
        let host = *numbers.entry(name).or_insert(hosts.len());
        hosts.resize(hosts.len().max(host + 1), Vec::new());
        hosts[host].push(rank);
    }
    Ok(hosts)
}

impl Fanout {
    /// An error ends the queue, since only some ranks may have the message.
    pub(super) fn send(&mut self, message: &Message) -> Result<()> {
        let mut send = || {
            self.group.failure().map_or(Ok(()), Err)?;
            let parts = message.parts();
            for piece in pieces(&parts) {
                self.feeds.iter().try_for_each(|feed| feed.send(piece, 1, DOWN))?;
                let sends = self.direct.iter().map(|&to| Call::send(piece, to, DOWN));
                self.group.batch(&mut Vec::from_iter(sends))?;
            }
            self.write_ring(&parts, message.kind == Kind::End)
        };
        send().map_err(|error| self.group.fail(error))
    }

    fn write_ring(&mut self, parts: &[Bytes], is_last: bool) -> Result<()> {
        let Self { group, ring: Some((ring, readers)), .. } = self else { return Ok(()) };
        let tell = |what: &[u8]| readers.iter().try_for_each(|&to| group.send(what, to, DOWN));
        tell(&parts[0])?;
        let mut pieces = parts[1..].iter().flat_map(|part| part.chunks(ring::PIECE));
        pieces.try_for_each(|piece| ring.write(piece).and_then(|()| tell(&[0])))?;
        if is_last { ring.flush() } else { Ok(()) }
    }
}
