//! Bringing a group together: addresses, hosts, control links and shared memory.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use dist_core::auth::random_id;
use dist_core::backend::{Connect, disagreement};
use dist_core::{Error, ErrorKind, Process, Result};
use mio::net::TcpListener;
use serde::{Deserialize, Serialize};

use crate::communicator::{Collectives, CpuCommunicator};
use crate::config::{Config, Transport};
use crate::control::{Control, Entrance, Member, Membership, parent};
use crate::net::{Lane, Mailroom, Routes, Runner};
use crate::schedule::Plans;
use crate::shm::{Board, Handoff, Layout, Segment};
use crate::sys::{self, Mailbox};
use crate::wait::Pace;

/// Raised whenever ranks of two builds could not work together.
const PROTOCOL: u32 = 2;
/// How often a rank that waits for its neighbours looks for a reason not to.
const SHORTEST_SLICE: Duration = Duration::from_millis(50);
const LONGEST_SLICE: Duration = Duration::from_secs(2);

/// What a rank tells rank 0 about itself.
#[derive(Serialize, Deserialize)]
struct Card {
    settings: String,
    address: SocketAddr,
    kernel: String,
    cpus: Vec<usize>,
    /// Equal for ranks that can share memory; `None` for a rank that will not.
    sharing: Option<String>,
    mailbox: String,
}

/// `crowded` remembers, from group to group, that the ranks on this machine outnumber its cores.
pub(crate) fn connect(request: &Connect, crowded: &AtomicBool) -> Result<CpuCommunicator> {
    let options = &request.options;
    let config = Config::from_options(options)?;
    let listen = |cause| Error::io(format_args!("listen on {}", options.address), cause);
    let listener = TcpListener::bind((options.address, 0).into()).map_err(listen)?;
    let mailbox_name = random_id()?;
    let sharing = match config.tuning.transport {
        Transport::Tcp => None,
        _ => prepare_sharing(&options.host, &mailbox_name)?,
    };
    let (sharing, mailbox) = sharing.unzip();
    let card = Card {
        settings: format!("protocol {PROTOCOL}, {:?}", config.tuning),
        address: listener.local_addr().map_err(listen)?,
        kernel: sys::kernel_id().unwrap_or_else(|_| options.host.clone()),
        cpus: sys::allowed_cpus(),
        sharing,
        mailbox: mailbox_name,
    };

    // The store only tells each rank its parent's address. Were it to hand every rank the whole
    // roster, its work would grow with the square of the group.
    let mut roster = Vec::new();
    let (session, parent_address) = request.roll_call().run(card, |cards| {
        roster = draw_up_roster(cards, config.tuning.transport)?;
        Ok((0..roster.len()).map(|rank| Some(roster[parent(rank)?].address)).collect())
    })?;
    let entrance = parent_address.map_or(Entrance::Roster(roster), Entrance::Parent);
    let membership = Membership::begin(request, session, listener, config.keepalive, entrance)
        .map_err(|cause| Error::io("start watching the other ranks", cause))?;
    let control = &membership.control;
    await_neighbours(control, request).map_err(|error| give_up(control, request, error))?;
    assemble(request, config, membership, mailbox, crowded)
}

/// This rank's sharing key and mailbox, or `None` on a system that has no shared memory for us.
fn prepare_sharing(host: &str, mailbox: &str) -> Result<Option<(String, Mailbox)>> {
    let (Ok(kernel), Ok(domain)) = (sys::kernel_id(), sys::sharing_domain()) else {
        return Ok(None);
    };
    let mailbox =
        Mailbox::open(mailbox).map_err(|cause| Error::io("open a local socket", cause))?;
    Ok(Some((format!("{host} {kernel} {domain}"), mailbox)))
}

fn draw_up_roster(cards: Vec<(Process, Card)>, transport: Transport) -> Result<Vec<Member>> {
    let settings = cards.iter().map(|(process, card)| (process.rank, &card.settings));
    if let Some(error) = disagreement("CPU backend's configuration", settings) {
        return Err(error);
    }
    let mut machines: HashMap<&str, (usize, BTreeSet<usize>)> = HashMap::new();
    for (_, card) in &cards {
        let (ranks, cpus) = machines.entry(&card.kernel).or_default();
        *ranks += 1;
        cpus.extend(&card.cpus);
    }
    let mut hosts = HashMap::new();
    let member = |(process, card): &(Process, Card)| {
        let (ranks, cpus) = &machines[card.kernel.as_str()];
        let next_host = hosts.len();
        Member {
            process: process.clone(),
            address: card.address,
            host: *hosts.entry(card.sharing.clone().ok_or(process.rank)).or_insert(next_host),
            mailbox: card.mailbox.clone(),
            crowded: *ranks > cpus.len(),
        }
    };
    let roster: Vec<_> = cards.iter().map(member).collect();
    match roster.iter().find(|member| member.host != 0) {
        Some(stray) if transport == Transport::Shm => {
            let message = format!(
                "transport is shm, but {} cannot share memory with {}\n  that takes one Linux \
                 host, host name, network namespace and user; or set transport to auto",
                stray.process, roster[0].process
            );
            Err(Error::new(ErrorKind::Config, message).with_peer(stray.process.rank))
        }
        _ => Ok(roster),
    }
}

/// Once this returns, the group would notice this rank's death, and this rank any other's.
fn await_neighbours(control: &Control, request: &Connect) -> Result<()> {
    let (started, timeout) = (Instant::now(), request.options.timeout);
    let look = || {
        let unready = control.unready_neighbours();
        let gone = unready.iter().find_map(|&peer| control.departure_of(peer));
        // A neighbour says that it is ready before it leaves, so look again.
        let gone = gone.filter(|_| control.unready_neighbours() == unready);
        match control.failure().or(gone) {
            _ if unready.is_empty() && !control.roster().is_empty() => Some(Ok(())),
            trouble => trouble.map(Err),
        }
    };
    loop {
        let slice = (started.elapsed() / 4).clamp(SHORTEST_SLICE, LONGEST_SLICE);
        if let Some(outcome) = control.watch_for(slice, look) {
            return outcome;
        }
        request.setback().map_or(Ok(()), Err)?;
        let unready = control.unready_neighbours();
        // Higher ranks dial lower ones, so nobody else would find out that the highest has died.
        unready.iter().for_each(|&peer| control.reach(peer, Lane::Control));
        let awaited = parent(control.rank).filter(|_| control.roster().is_empty());
        let Some(peer) = awaited.or(unready.first().copied()) else { continue };
        if started.elapsed() >= timeout {
            let message = format!(
                "no connection with {} within {timeout:?}\n  \
                 it is suspended, or the ranks cannot reach each other's addresses",
                control.describe(peer)
            );
            return Err(Error::new(ErrorKind::Timeout, message).with_peer(control.global(peer)));
        }
    }
}

/// Ends the set-up on all ranks. A rank that seems gone or slow may not be the cause.
fn give_up(control: &Control, request: &Connect, error: Error) -> Error {
    let cause = request.setback().or_else(|| {
        let can_ask = error.kind() == ErrorKind::Timeout && !control.roster().is_empty();
        can_ask.then(|| control.explain_stall(request.options.timeout))?
    });
    control.fail(cause.unwrap_or(error))
}

fn assemble(
    request: &Connect,
    config: Config,
    membership: Membership,
    mailbox: Option<Mailbox>,
    crowded: &AtomicBool,
) -> Result<CpuCommunicator> {
    let (control, rank) = (membership.control.clone(), request.rank);
    let mut hosts: Vec<Vec<usize>> = Vec::new();
    let mut numbers = HashMap::new();
    for (rank, member) in control.roster().iter().enumerate() {
        let host = *numbers.entry(member.host).or_insert(hosts.len());
        hosts.resize(hosts.len().max(host + 1), Vec::new());
        hosts[host].push(rank);
    }
    let me = &control.roster()[rank];
    let neighbours = hosts[numbers[&me.host]].clone();
    let handoff =
        mailbox.filter(|_| neighbours.len() > 1).map(|mailbox| Handoff { mailbox, neighbours });
    let mut routes = Routes { control: control.clone(), local: None };
    if let Some(handoff @ Handoff { neighbours, .. }) = &handoff {
        let layout = Layout::new(neighbours.len(), config.tuning.chunk_bytes, hosts.len() == 1);
        let map = handoff.map(layout.bytes(), &control, request.options.timeout);
        let local = neighbours.partition_point(|&other| other < rank);
        let map = map.map_err(|error| give_up(&control, request, error))?;
        let segment = Arc::new(Segment::new(map, layout, local));
        control.sleep_in(segment.clone());
        routes.local = Some((segment, neighbours.as_slice().into()));
    }
    let collectives = match (handoff, &routes.local) {
        (Some(handoff), Some((segment, _))) if hosts.len() == 1 => {
            Collectives::Board(Board::new(segment.clone(), config.tuning), handoff)
        }
        _ => {
            let plans = Plans::new(rank, &hosts, &config.tuning, request.options.deterministic);
            Collectives::Scheduled(Runner::new(routes.clone(), plans))
        }
    };
    let crowded = crowded.fetch_or(me.crowded, Ordering::Relaxed) | me.crowded;
    tracing::debug!(
        group = request.name,
        hosts = hosts.len(),
        crowded,
        "connected the CPU backend"
    );
    let pace = Pace::new(if crowded { Duration::ZERO } else { config.spin });
    Ok(CpuCommunicator::new(
        membership,
        pace,
        collectives,
        Mailroom::new(routes, config.stash_bytes),
    ))
}
