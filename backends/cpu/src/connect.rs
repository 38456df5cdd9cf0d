//! Bringing a world together: addresses, hosts, the endpoint and its shared memory.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dist_core::auth::random_id;
use dist_core::backend::{Connect, disagreement};
use dist_core::{Error, ErrorKind, Process, Result};
use serde::{Deserialize, Serialize};

use crate::communicator::CpuCommunicator;
use crate::config::{Config, Transport};
use crate::control::Member;
use crate::endpoint::{Identity, Running};
use crate::group::Group;
use crate::members::Members;
use crate::pace::Pace;
use crate::shm::{Handoff, Layout, Segment};
use crate::sys::{self, Doorbell, FileSocket};
use crate::wait::{Poll, Stop};

/// Raised whenever ranks of two builds could not work together.
const PROTOCOL: u32 = 5;

/// What a rank tells rank 0 about itself.
#[derive(Serialize, Deserialize)]
struct Introduction {
    settings: String,
    address: SocketAddr,
    kernel: String,
    cpus: Vec<usize>,
    /// Equal for ranks that can share memory; `None` for a rank that will not.
    sharing: Option<String>,
    local_name: String,
}

/// `crowded` remembers, from world to world, that the ranks on this machine outnumber its cores.
pub(crate) fn connect(request: &Connect, crowded: &AtomicBool) -> Result<CpuCommunicator> {
    let options = &request.options;
    let config = Config::from_options(options)?;
    let listen = |cause| Error::io(format_args!("listen on {}", options.address), cause);
    let listener = dist_net::listen(&options.address.to_string(), 0).map_err(listen)?;
    let local_name = random_id()?;
    let sharing = sharing_key(&options.host).filter(|_| config.tuning.transport != Transport::Tcp);
    let open = |_| Ok((FileSocket::open(&local_name)?, Arc::new(Doorbell::open(&local_name)?)));
    let local: std::io::Result<_> = sharing.as_ref().map(open).transpose();
    let local = local.map_err(|cause| Error::io("open a local socket", cause))?;
    let encrypt = options.credentials.encrypt;
    let introduction = Introduction {
        settings: format!("protocol {PROTOCOL}, encrypt = {encrypt}, {:?}", config.tuning),
        address: listener.local_addr().map_err(listen)?,
        kernel: sys::kernel_id().unwrap_or_else(|_| options.host.clone()),
        cpus: sys::allowed_cpus(),
        sharing,
        local_name,
    };

    // The roster goes down a tree of links. Were the store to hand it to every rank, its work
    // would grow with the square of the world.
    let mut roster = None;
    let (session, is_crowded) = request.roll_call().run(introduction, |all| {
        roster = Some(draw_up_roster(&all, config.tuning.transport)?);
        Ok(find_crowded(&all))
    })?;
    let is_crowded = crowded.fetch_or(is_crowded, Ordering::Relaxed) | is_crowded;
    let pace = Pace::new(if is_crowded { Duration::ZERO } else { config.spin });
    let peers = (0..request.members.len()).collect();
    let world = Arc::new(Members::new(request.rank, peers, request.members.clone()));
    let (credentials, keepalive) = (options.credentials.clone(), config.keepalive);
    let me = Identity { world, session: session.clone(), credentials, keepalive };
    let doorbell = local.as_ref().map(|(_, doorbell)| doorbell.clone());
    let running = Running::start(request, (config, pace), me, listener, doorbell);
    let (running, group) = running.map_err(|it| Error::io("start watching the other ranks", it))?;
    let communicator = CpuCommunicator { group, running: Arc::new(running) };
    let group = &communicator.group;
    group.endpoint.act(|state| roster.map(|roster| state.protocol.learn_roster(roster)));
    let roster = await_roster(group, request).map_err(|stop| group.fail(stop, options.timeout))?;
    if let Some(local) = local {
        share_memory(group, &roster, local, &session, options.timeout)?;
    }
    group.form(request)?;
    tracing::debug!(group = request.name, is_crowded, "connected the CPU backend");
    Ok(communicator)
}

/// `None` on a system that has no shared memory for us.
fn sharing_key(host: &str) -> Option<String> {
    Some(format!("{host} {} {}", sys::kernel_id().ok()?, sys::sharing_domain().ok()?))
}

fn draw_up_roster(all: &[(Process, Introduction)], transport: Transport) -> Result<Vec<Member>> {
    let settings = all.iter().map(|(process, it)| (process.rank, &it.settings));
    if let Some(error) = disagreement("CPU backend's configuration", settings) {
        return Err(error);
    }
    let mut hosts = HashMap::new();
    let member = |(process, it): &(Process, Introduction)| {
        let next_host = hosts.len();
        let host = *hosts.entry(it.sharing.clone().ok_or(process.rank)).or_insert(next_host);
        Member {
            process: process.clone(),
            address: it.address,
            host,
            local_name: it.local_name.clone(),
        }
    };
    let roster: Vec<_> = all.iter().map(member).collect();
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

/// For each rank, whether its machine has more ranks than cores.
fn find_crowded(all: &[(Process, Introduction)]) -> Vec<bool> {
    let mut machines: HashMap<&str, (usize, BTreeSet<usize>)> = HashMap::new();
    for (_, introduction) in all {
        let (ranks, cpus) = machines.entry(&introduction.kernel).or_default();
        *ranks += 1;
        cpus.extend(&introduction.cpus);
    }
    all.iter()
        .map(|(_, it)| &machines[&*it.kernel])
        .map(|(ranks, cpus)| *ranks > cpus.len())
        .collect()
}

fn await_roster(group: &Group, request: &Connect) -> Result<Arc<[Member]>, Stop> {
    let mut roster = None;
    group.wait(request.options.timeout).until(group.endpoint.bell(), |_, is_late| {
        roster = group.endpoint.act(|state| state.protocol.roster().cloned());
        // With no roster this rank can watch nobody, but others may have told the store why not.
        // Or the store has gone, and with it the rank 0 that was to send the roster.
        let ask = || request.host_failure.get().or_else(|| request.store.try_get("roster").err());
        let told = || (is_late && roster.is_none()).then(ask)?;
        group
            .failure()
            .or_else(told)
            .map_or(Ok(Poll::of(roster.is_some(), false)), |it| Err(Stop::Failed(it)))
    })?;
    Ok(roster.unwrap_or_default())
}

fn share_memory(
    world: &Group,
    roster: &[Member],
    (file_socket, doorbell): (FileSocket, Arc<Doorbell>),
    session: &str,
    timeout: Duration,
) -> Result<()> {
    let me = world.members.rank;
    let here = roster.iter().enumerate().filter(|(_, member)| member.host == roster[me].host);
    let peers = Vec::from_iter(here.map(|(peer, member)| (peer, member.local_name.clone())));
    if peers.len() > 1 {
        let layout = Layout::new(
            peers.len(),
            world.endpoint.config.tuning.chunk_bytes,
            peers.len() < roster.len(),
        );
        let handoff =
            Handoff { group: world, file_socket, ranks: peers.clone(), password: session };
        let (map, local) =
            (handoff.map(layout.bytes(), timeout)?, peers.partition_point(|it| it.0 < me));
        world.endpoint.share(Arc::new(Segment::new(map, layout, local, peers, doorbell)));
    }
    Ok(())
}
