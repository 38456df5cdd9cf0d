//! Following the ranks' waits, across groups, to where they end.
//!
//! The graph has a node for each rank, and one for each thing that several ranks may wait for, such
//! as a collective. So it grows with the ranks and not with their square. Waits end in a component
//! that no edge leaves: a rank that waits for nobody, or a cycle.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Write};
use std::time::Duration;

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::EdgeRef;
use serde::{Deserialize, Serialize};

use super::status::{Message, Need, Position, Wait};
use super::{Ranks, Span, Status};
use crate::Process;

const MOST_FINDINGS_SHOWN: usize = 3;
const MOST_CALLS_SHOWN: usize = 6;

/// A rank that gave no status.
#[derive(Clone, Debug)]
pub struct Silence {
    /// Who it is.
    pub process: Process,
    /// Whether its process is gone, or has dropped its world.
    pub has_ended: bool,
    /// Such as `does not answer`.
    pub why: String,
}

/// What all ranks were doing at about one time, by global rank.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Of those that answered.
    pub statuses: BTreeMap<usize, Status>,
    /// Of the others, as far as they are known.
    pub silences: BTreeMap<usize, Silence>,
}

/// One end of the waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// The ranks whose waits lead there.
    pub waiters: Ranks,
    /// A rank that waits for nobody, or the ranks of a cycle.
    pub culprits: Ranks,
    /// Such as `rank 4 (node7, pid 4711)`, or `ranks 0-1, which wait for each other`.
    pub cause: String,
    /// All of it, as a sentence.
    pub text: String,
}

/// Who everyone is waiting for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    /// The culprits of all ends, in rising order.
    pub waiting_for: Vec<usize>,
    /// Each waiting rank is in one, that of the worst end that it waits for. The worst come first.
    pub findings: Vec<Finding>,
}

impl Verdict {
    /// Where the waits of `rank` end.
    pub fn finding_for(&self, rank: usize) -> Option<&Finding> {
        self.findings.iter().find(|finding| finding.waiters.contains(rank))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = &self.findings[..self.findings.len().min(MOST_FINDINGS_SHOWN)];
        let mut lines = Vec::from_iter(shown.iter().map(|finding| finding.text.clone()));
        let named: HashSet<_> = shown.iter().flat_map(|finding| finding.culprits.iter()).collect();
        let others =
            Vec::from_iter(self.waiting_for.iter().copied().filter(|it| !named.contains(it)));
        if !others.is_empty() {
            lines.push(format!("also waited for: {}", Ranks::from_iter(others)));
        }
        f.write_str(
            if lines.is_empty() { "nobody waits".into() } else { lines.join("\n") }.as_str(),
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Node<'a> {
    Rank(usize),
    /// The members of a group that have not done what is needed. For the device, the slowest.
    Laggards(&'a str, Need),
    /// Any member of a group.
    Anyone(&'a str),
}

struct Graph<'a> {
    survey: &'a Survey,
    positions: HashMap<(usize, &'a str), &'a Position>,
    posted: HashSet<(usize, &'a str, Message)>,
    /// The fewest collectives that a member of each group has enqueued, if all have answered.
    slowest_device: HashMap<&'a str, Option<u64>>,
    nodes: HashMap<Node<'a>, NodeIndex>,
    /// An edge from a rank has the wait behind it.
    edges: DiGraph<Node<'a>, Option<&'a Wait>>,
}

impl<'a> Graph<'a> {
    fn new(survey: &'a Survey, least: Duration) -> Self {
        let all = || {
            survey
                .statuses
                .iter()
                .flat_map(|(&rank, it)| it.groups.iter().map(move |group| (rank, group)))
        };
        let posted = all()
            .flat_map(|(rank, it)| it.posted.iter().map(move |&message| (rank, &*it.id, message)));
        let mut graph = Self {
            survey,
            positions: all().map(|(rank, group)| ((rank, &*group.id), group)).collect(),
            posted: posted.collect(),
            slowest_device: HashMap::new(),
            nodes: HashMap::new(),
            edges: DiGraph::new(),
        };
        for (&rank, status) in &survey.statuses {
            for wait in
                status.waits.iter().filter(|it| it.activity.age.is_none_or(|age| age >= least))
            {
                let Some(group) = status.groups.get(wait.group) else { continue };
                for to in graph.awaited(rank, group, wait.need) {
                    let from = graph.node(Node::Rank(rank));
                    graph.edges.add_edge(from, to, Some(wait));
                }
            }
        }
        graph
    }

    fn node(&mut self, node: Node<'a>) -> NodeIndex {
        *self.nodes.entry(node).or_insert_with(|| self.edges.add_node(node))
    }

    /// What `rank` waits for, if it has this `need` in `group`.
    fn awaited(&mut self, rank: usize, group: &'a Position, need: Need) -> Vec<NodeIndex> {
        let id = &*group.id;
        Vec::from_iter(match need {
            Need::Collective(sequence) => {
                self.members(Node::Laggards(id, need), group, |graph, member| {
                    graph.positions.get(&(member, id)).is_none_or(|it| it.collectives[0] < sequence)
                })
            }
            // A group that shrinks does not wait for the dead.
            Need::Forming => self.members(Node::Laggards(id, need), group, |graph, member| {
                !graph.positions.contains_key(&(member, id)) && !graph.survey.has_ended(member)
            }),
            Need::Message((_, None, _)) => self.members(Node::Anyone(id), group, |_, _| true),
            Need::Message((is_send, Some(peer), tag)) => {
                let has_posted = |from| self.posted.contains(&(peer, id, (!is_send, from, tag)));
                let is_matched = peer == rank || has_posted(Some(rank)) || has_posted(None);
                (!is_matched).then(|| self.node(Node::Rank(peer)))
            }
            Need::Device => return self.awaited_on_device(rank, group),
        })
    }

    /// Whether it has dropped the group, which would have failed if that had been too soon.
    fn has_left(&self, member: usize, id: &str) -> bool {
        let has_answered = self.survey.statuses.contains_key(&member);
        has_answered && !self.positions.contains_key(&(member, id)) || self.survey.has_ended(member)
    }

    fn awaited_on_device(&mut self, rank: usize, group: &'a Position) -> Vec<NodeIndex> {
        let (id, positions) = (&*group.id, &self.positions);
        let collectives = |member| positions.get(&(member, id)).map(|it| it.collectives[1]);
        let slowest = self.slowest_device.get(id).copied().unwrap_or_else(|| {
            group.members.iter().filter(|&it| !self.has_left(it, id)).map(collectives).min()?
        });
        self.slowest_device.insert(id, slowest);
        let is_behind = |&&(peer, count): &&(usize, u64)| {
            let theirs = positions
                .get(&(peer, id))
                .map(|it| it.device_messages.iter().find(|it| it.0 == rank));
            !self.has_left(peer, id) && theirs.flatten().is_none_or(|theirs| theirs.1 < count)
        };
        let peers = Vec::from_iter(group.device_messages.iter().filter(is_behind).map(|it| it.0));
        let mut awaited = Vec::from_iter(peers.into_iter().map(|peer| self.node(Node::Rank(peer))));
        if group.collectives[1] > slowest.unwrap_or(0) {
            awaited.extend(self.members(
                Node::Laggards(id, Need::Device),
                group,
                |graph, member| {
                    graph.positions.get(&(member, id)).map(|it| it.collectives[1]) == slowest
                        && !graph.has_left(member, id)
                },
            ));
        }
        awaited
    }

    /// The `node` for the members of `group` that are `awaited`, if there are any.
    fn members(
        &mut self,
        node: Node<'a>,
        group: &Position,
        awaited: impl Fn(&Self, usize) -> bool,
    ) -> Option<NodeIndex> {
        if !self.nodes.contains_key(&node) {
            let from = self.node(node);
            for member in Vec::from_iter(group.members.iter().filter(|&it| awaited(self, it))) {
                let to = self.node(Node::Rank(member));
                self.edges.add_edge(from, to, None);
            }
        }
        Some(self.nodes[&node]).filter(|&it| self.edges.neighbors(it).next().is_some())
    }

    fn ranks<'b>(&'b self, nodes: &'b [NodeIndex]) -> impl Iterator<Item = usize> + 'b {
        nodes.iter().filter_map(|&node| match self.edges[node] {
            Node::Rank(rank) => Some(rank),
            _ => None,
        })
    }

    /// The ranks of a cycle, merged where they are in one call.
    fn describe_cycle(&self, nodes: &[NodeIndex]) -> String {
        let (within, mut calls) = (HashSet::<_>::from_iter(nodes), BTreeMap::<_, Vec<_>>::new());
        for &node in nodes {
            let mut onward = self.edges.edges(node).filter(|it| within.contains(&it.target()));
            let wait = onward.find_map(|edge| *edge.weight());
            if let (Node::Rank(rank), Some(wait)) = (self.edges[node], wait) {
                calls.entry(wait.activity.to_string()).or_default().push(rank);
            }
        }
        let mut calls = Vec::from_iter(calls);
        calls.sort_by_key(|(_, ranks)| ranks.iter().min().copied());
        let more = calls.len().saturating_sub(MOST_CALLS_SHOWN);
        let lines = calls.into_iter().take(MOST_CALLS_SHOWN);
        let lines = lines.map(|(call, ranks)| format!("\n  {}: {call}", Ranks::from_iter(ranks)));
        lines.chain((more > 0).then(|| format!("\n  and {more} more calls"))).collect()
    }
}

impl Survey {
    /// Follows the waits that have lasted at `least` so long. Ranks answer one after another, so a
    /// wait that began meanwhile may have ended too.
    pub fn verdict(&self, least: Duration) -> Verdict {
        let graph = Graph::new(self, least);
        // Each comes after those that it has edges to.
        let components = kosaraju_scc(&graph.edges);
        let mut worst_end = vec![None; graph.edges.node_count()];
        let (mut waiting_for, mut waiters) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (index, nodes) in components.iter().enumerate() {
            let onward = nodes.iter().flat_map(|&node| graph.edges.neighbors(node));
            let beyond = onward.filter_map(|to| worst_end[to.index()]).min();
            let ranks = Vec::from_iter(graph.ranks(nodes));
            let Some(end) = beyond.or_else(|| Some((self.gravity(&ranks)?, index))) else {
                continue;
            };
            nodes.iter().for_each(|node| worst_end[node.index()] = Some(end));
            if beyond.is_none() {
                waiting_for.extend(&ranks);
            }
            if beyond.is_some() || ranks.len() > 1 {
                waiters.entry(end).or_default().extend(ranks);
            }
        }
        waiting_for.sort_unstable();
        let finding = |((_, end), waiters): ((_, usize), Vec<usize>)| {
            self.finding(&graph, &components[end], waiters)
        };
        Verdict { waiting_for, findings: waiters.into_iter().map(finding).collect() }
    }

    fn has_ended(&self, rank: usize) -> bool {
        self.silences.get(&rank).is_some_and(|it| it.has_ended)
    }

    /// Sorts ends, the worst first: silent ranks, cycles, and then those longest in their own code.
    fn gravity(&self, ranks: &[usize]) -> Option<(u8, Reverse<Option<Duration>>, usize)> {
        let first = *ranks.iter().min()?;
        Some(match self.statuses.get(&first) {
            None => (0, Reverse(None), first),
            Some(_) if ranks.len() > 1 => (1, Reverse(None), first),
            Some(status) => {
                (2 + u8::from(status.waits().next().is_some()), Reverse(status.idle), first)
            }
        })
    }

    fn finding(&self, graph: &Graph<'_>, end: &[NodeIndex], waiters: Vec<usize>) -> Finding {
        let culprits = Vec::from_iter(graph.ranks(end));
        let within = HashSet::<_>::from_iter(&culprits);
        let outside = Vec::from_iter(waiters.iter().copied().filter(|it| !within.contains(it)));
        let verb = if outside.len() == 1 { "waits" } else { "wait" };
        let (is_closed, outside) = (outside.is_empty(), Ranks::from_iter(outside));
        let (cause, text) = if let [culprit] = culprits[..] {
            let (who, what) = self.describe(culprit);
            (who.clone(), format!("{outside} {verb} for {who}, which {what}"))
        } else {
            let cycle = Ranks::from_iter(culprits.iter().copied());
            let mut text = format!("{cycle} wait for each other");
            if !is_closed {
                let _ = write!(text, ", and {outside} {verb} for them");
            }
            (format!("{cycle}, which wait for each other"), text + ":" + &graph.describe_cycle(end))
        };
        Finding {
            waiters: Ranks::from_iter(waiters),
            culprits: Ranks::from_iter(culprits),
            cause,
            text,
        }
    }

    /// Who a rank is, and what it does.
    fn describe(&self, rank: usize) -> (String, String) {
        let lasting = |age: Option<Duration>, place: &str| match age {
            Some(age) => format!("has been in {place} for {}", Span(age)),
            None => format!("is in {place}"),
        };
        let Some(status) = self.statuses.get(&rank) else {
            let silence =
                self.silences.get(&rank).map(|it| (it.process.to_string(), it.why.clone()));
            return silence
                .unwrap_or_else(|| (format!("rank {rank}"), "has left no record".into()));
        };
        let what = match (status.waits().next(), &status.last) {
            (Some(wait), _) => lasting(wait.age, &wait.to_string()),
            (_, Some(last)) => format!("{}, since {last}", lasting(status.idle, "its own code")),
            _ => format!("{}, and has made no call", lasting(status.idle, "its own code")),
        };
        (status.process.to_string(), what)
    }
}
