//! What a record shows of the moment when it was taken. Ranks are global here.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::FlightRecord;
use super::record::{CallRecord, GroupRecord, State};
use crate::backend::{fingerprint, name_ranks};
use crate::{ErrorKind, OpKind, Process, Stats};

/// For this long a running rank that has timed out still counts as waiting, so that those which
/// time out with it can find who is behind it.
const JUST_TIMED_OUT: Duration = Duration::from_secs(3);
/// How many calls a record of version 1 keeps.
const KEPT_BY_VERSION_1: usize = 64;
const MOST_RANKS: usize = 1 << 20;

/// A set of ranks, kept as runs of a first rank, a step and a count. A group of a mesh is few runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks(Vec<[usize; 3]>);

impl Ranks {
    /// In rising order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        let run = |&[first, step, count]: &[usize; 3]| {
            (0..count).map(move |at| first.wrapping_add(step.wrapping_mul(at)))
        };
        self.0.iter().flat_map(run).take(MOST_RANKS)
    }

    /// Whether `rank` is one of them.
    pub fn contains(&self, rank: usize) -> bool {
        self.iter().any(|it| it == rank)
    }
}

impl FromIterator<usize> for Ranks {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        let (mut ranks, mut runs) = (Vec::from_iter(ranks), Vec::<[usize; 3]>::new());
        ranks.sort_unstable();
        ranks.dedup();
        for rank in ranks {
            match runs.last_mut() {
                Some([first, step, count @ 1]) => (*step, *count) = (rank - *first, 2),
                Some([first, step, count])
                    if (rank - *first).checked_sub(*step * (*count - 1)) == Some(*step) =>
                {
                    *count += 1;
                }
                _ => runs.push([rank, 1, 1]),
            }
        }
        Self(runs)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_ranks(self.iter()))
    }
}

/// Shows a duration as people say it, such as `12 min`.
#[derive(Clone, Copy, Debug)]
pub struct Span(pub Duration);

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            0 if self.0 < Duration::from_millis(1) => write!(f, "{} us", self.0.as_micros()),
            0 => write!(f, "{} ms", self.0.as_millis()),
            1..10 => write!(f, "{:.1} s", self.0.as_secs_f64()),
            seconds @ 10..120 => write!(f, "{seconds} s"),
            seconds @ 120..7200 => write!(f, "{} min", seconds / 60),
            seconds => write!(f, "{:.1} h", seconds as f64 / 3600.0),
        }
    }
}

/// A call that a rank is in, or has made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Activity {
    /// Such as `recv`.
    pub operation: String,
    /// Such as `recv from rank 4` or `all_reduce #41`.
    pub call: String,
    /// The group's name.
    pub group: String,
    /// The source file, line and column.
    pub site: String,
    /// The time since it began or, if it has ended, since then. Version 1 has no times.
    pub age: Option<Duration>,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on group {} at {}", self.call, self.group, self.site)
    }
}

/// Whether it is a send, the other end unless that may be any, and the tag.
pub(super) type Message = (bool, Option<usize>, u32);

/// What a wait needs of the other members.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Need {
    Collective(u64),
    Message(Message),
    /// The calls that this rank has enqueued on its device. It may not be blocked on them yet.
    Device,
    Forming,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Wait {
    pub(super) activity: Activity,
    /// An index into the status's groups.
    pub(super) group: usize,
    pub(super) need: Need,
}

/// How far a rank has come in a group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) id: String,
    pub(super) members: Ranks,
    /// On the host and on the device.
    pub(super) collectives: [u64; 2],
    pub(super) posted: Vec<Message>,
    pub(super) device_messages: Vec<(usize, u64)>,
}

/// What one rank is doing.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// Who it is.
    pub process: Process,
    /// The call that it began last.
    pub last: Option<Activity>,
    /// The time since its last call ended, or since its world formed.
    pub idle: Option<Duration>,
    /// Over all its groups. A stored record has none.
    pub totals: Stats,
    pub(super) waits: Vec<Wait>,
    pub(super) groups: Vec<Position>,
}

impl Status {
    /// A call that has failed is a wait until the rank makes another. In a record that `is_live`,
    /// only a fresh timeout is.
    pub(super) fn of(record: &FlightRecord, is_live: bool) -> Self {
        let since =
            |time: Option<u64>| Some(Duration::from_nanos(record.time?.saturating_sub(time?)));
        let calls =
            || record.groups.iter().flat_map(|group| group.calls.iter().map(move |it| (group, it)));
        let last = calls().max_by_key(|(_, call)| call.start);
        let last_start = last.and_then(|(_, call)| call.start);
        // A thread that blocks for ever in a receive, while another makes calls, only listens.
        let programs = calls().filter(|(_, it)| !it.in_background || it.sequence.is_some());
        let carried_on = programs.filter_map(|(_, call)| call.start).max();
        let is_waited_for = |call: &&CallRecord| match call.in_background {
            true => call.awaited,
            false => !(call.endless && call.operation == OpKind::Recv && call.start < carried_on),
        };
        let (mut waits, mut groups) = (Vec::new(), Vec::new());
        for group in &record.groups {
            let is_unfinished = |call: &&CallRecord| match call.state {
                State::Failed if is_live => {
                    group.failure_kind == Some(ErrorKind::Timeout)
                        && call.end >= last_start
                        && since(call.end) < Some(JUST_TIMED_OUT)
                }
                State::Failed => call.end >= last_start,
                state => state == State::Started,
            };
            let mut wait = |call: &CallRecord, need| {
                let activity = activity(group, call, since(call.start));
                waits.push(Wait { activity, group: groups.len(), need });
            };
            let unfinished = || group.calls.iter().filter(is_unfinished);
            for call in unfinished().filter(is_waited_for) {
                match (call.on_device, call.sequence, message(group, call)) {
                    (true, ..) => wait(call, Need::Device),
                    (_, Some(sequence), _) => wait(call, Need::Collective(sequence)),
                    (_, _, message) => {
                        message.into_iter().for_each(|it| wait(call, Need::Message(it)))
                    }
                }
            }
            // A failure has ended what the group had enqueued.
            if let Some(call) =
                group.calls.iter().rfind(|it| it.on_device && it.state == State::Done)
                && !(is_live && group.failure.is_some())
            {
                wait(call, Need::Device);
            }
            let global = |&(peer, count): &(usize, u64)| Some((*group.members.get(peer)?, count));
            groups.push(Position {
                id: group.id.clone(),
                members: group.members.iter().copied().collect(),
                collectives: group.collectives.unwrap_or_else(|| collectives_of_version_1(group)),
                posted: unfinished().filter_map(|call| message(group, call)).collect(),
                device_messages: group.device_messages.iter().filter_map(global).collect(),
            });
        }
        for forming in &record.forming {
            let (operation, group) = (forming.operation.clone(), forming.name.clone());
            let members = Ranks::from_iter(forming.members.iter().copied());
            let id = format!("forming {group} {:x}", fingerprint(members.iter()));
            let (site, age) = (forming.site.clone(), since(Some(forming.start)));
            let activity = Activity { call: operation.clone(), operation, group, site, age };
            waits.push(Wait { activity, group: groups.len(), need: Need::Forming });
            groups.push(Position { id, members, ..Position::default() });
        }
        // A call in the background ends when it will, so it is its start that the program made.
        let returned = |call: &CallRecord| call.end.filter(|_| !call.in_background).or(call.start);
        let idle = since(calls().map(|(_, call)| returned(call)).max().unwrap_or(record.formed));
        let last = last.map(|(group, call)| activity(group, call, idle));
        Self { process: record.process(), last, idle, totals: Stats::default(), waits, groups }
    }

    /// The calls that the program is waiting in.
    pub fn waits(&self) -> impl Iterator<Item = &Activity> {
        self.waits.iter().filter(|wait| wait.need != Need::Device).map(|wait| &wait.activity)
    }

    /// Adds what the same rank does in a world that has come of this one.
    pub fn merge(&mut self, later: Self) {
        let moved = |wait: Wait| Wait { group: wait.group + self.groups.len(), ..wait };
        self.waits.extend(later.waits.into_iter().map(moved));
        self.groups.extend(later.groups);
        self.totals += later.totals;
        if later.idle <= self.idle {
            (self.idle, self.last) = (later.idle, later.last.or(self.last.take()));
        }
    }
}

fn message(group: &GroupRecord, call: &CallRecord) -> Option<Message> {
    let (peer, tag) = call.envelope()?;
    Some((call.operation == OpKind::Send, peer.and_then(|it| group.members.get(it).copied()), tag))
}

fn activity(group: &GroupRecord, call: &CallRecord, age: Option<Duration>) -> Activity {
    let operation = call.operation.to_string();
    let text = match (call.sequence, message(group, call)) {
        (Some(sequence), _) => format!("{operation} #{sequence}"),
        (_, Some((true, Some(peer), _))) => format!("send to rank {peer}"),
        (_, Some((false, Some(peer), _))) => format!("recv from rank {peer}"),
        _ => format!("{operation} from any rank"),
    };
    Activity { operation, call: text, group: group.name.clone(), site: call.site.clone(), age }
}

/// Where messages have pushed all collectives out of the record, the rank is not called late.
fn collectives_of_version_1(group: &GroupRecord) -> [u64; 2] {
    let unknown = if group.calls.len() < KEPT_BY_VERSION_1 { 0 } else { u64::MAX };
    [false, true].map(|on_device| {
        let made =
            group.calls.iter().filter(|it| it.on_device == on_device && it.state != State::Refused);
        made.filter_map(|call| call.sequence).max().unwrap_or(unknown)
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::flight::Survey;

    #[test]
    fn a_running_rank_does_not_wait_for_the_device_of_a_failed_group() {
        let waiting_for = |failure: Option<&str>| {
            let call = json!({
                "operation": "all_reduce", "sequence": 1, "dtype": "u8", "count": 1,
                "on_device": true, "call": "", "site": "", "state": "done",
            });
            let group = json!({"id": "g", "name": "g", "members": [0, 1], "failure": failure, "calls": [call]});
            let record = json!({"version": 2, "world": "w", "rank": 0, "host": "a", "pid": 1, "groups": [group]});
            let status = Status::of(&serde_json::from_value(record).unwrap(), true);
            let survey = Survey { statuses: [(0, status)].into(), ..Survey::default() };
            survey.verdict(Duration::ZERO).waiting_for
        };
        assert_eq!((waiting_for(None), waiting_for(Some("rank 1 is lost"))), (vec![1], vec![]));
    }
}
