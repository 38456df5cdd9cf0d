//! Bringing a world together: addresses, hosts, the endpoint and its shared memory.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dist_core::auth::random_id;
use dist_core::backend::Connect;
use dist_core::{Error, ErrorKind, Process, Result, log};
use serde::{Deserialize, Serialize};

use crate::communicator::CpuCommunicator;
use crate::config::{Config, Transport};
use crate::control::Member;
use crate::endpoint::{Identity, Running};
use crate::group::Group;
use crate::members::Members;
use crate::pace::Pace;
use crate::sharing::{self, Mapped, Sharing};
use crate::shm::Segment;
use crate::sys;
use crate::wait::{Poll, Stop};

/// What a rank tells rank 0 about itself.
#[derive(Serialize, Deserialize)]
struct Introduction {
    address: SocketAddr,
    kernel: String,
    cpus: Vec<usize>,
    sharing: Sharing,
    local_name: String,
}

/// `crowded` remembers, from world to world, that the ranks on this machine outnumber its cores.
pub(crate) fn connect(request: &Connect, crowded: &AtomicBool) -> Result<CpuCommunicator> {
    let options = &request.options;
    let config = Config::from_options(options)?;
    let listen = |cause| Error::io(format_args!("listen on {}", options.address), cause);
    let ports = options.param("port_range")?;
    let listener = dist_net::listen_in(&options.address.to_string(), ports).map_err(listen)?;
    let local_name = random_id()?;
    let (sharing, mapped) = sharing::try_to_share(request, &config, &local_name)?;
    let introduction = Introduction {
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
        let is_first =
            |rank: &usize| !matches!(all[*rank].1.sharing, Sharing::With(it) if it != *rank);
        let posted = (0..all.len()).filter(is_first).map(|rank| (sharing::posted_key(rank), None));
        request.store.multi_write(&Vec::from_iter(posted))?;
        roster = Some(draw_up_roster(&all, config.tuning.transport)?);
        Ok(find_crowded(&all))
    })?;
    let is_crowded = crowded.fetch_or(is_crowded, Ordering::Relaxed) | is_crowded;
    let pace = Pace::new(if is_crowded { Duration::ZERO } else { config.spin });
    let peers = (0..request.members.len()).collect();
    let world = Arc::new(Members::new(request.rank, peers, request.members.clone()));
    let (credentials, keepalive) = (options.credentials.clone(), config.keepalive);
    // So that the error is the dial's, which names the address, and not a call's timeout.
    let connect_within = (options.timeout / 4 * 3).max(Duration::from_secs(2));
    let me = Identity { world, session, credentials, keepalive, connect_within };
    let doorbell = mapped.as_ref().map(|mapped| mapped.doorbell.clone());
    let running = Running::start(request, (config, pace), me, listener, doorbell);
    let (running, group) = running.map_err(|it| Error::io("start watching the other ranks", it))?;
    let communicator = CpuCommunicator { group, running: Arc::new(running) };
    let group = &communicator.group;
    group.endpoint.act(|state| roster.map(|roster| state.protocol.learn_roster(roster)));
    let roster = await_roster(group, request).map_err(|stop| group.fail(stop, options.timeout))?;
    let here = roster.iter().enumerate().filter(|(_, it)| it.host == roster[request.rank].host);
    let peers = Vec::from_iter(here.map(|(peer, member)| (peer, member.local_name.clone())));
    if let Some(Mapped { map, layout, doorbell }) = mapped.filter(|_| peers.len() > 1) {
        let local = peers.partition_point(|it| it.0 < request.rank);
        group.endpoint.share(Arc::new(Segment::new(map, layout, local, peers, doorbell)));
    }
    group.form(request)?;
    tracing::debug!(group = request.name, is_crowded, "connected the CPU backend");
    Ok(communicator)
}

fn draw_up_roster(all: &[(Process, Introduction)], transport: Transport) -> Result<Vec<Member>> {
    let mut hosts = HashMap::new();
    let member = |(process, it): &(Process, Introduction)| {
        let memory =
            if let Sharing::With(first) = it.sharing { Ok(first) } else { Err(process.rank) };
        let next_host = hosts.len();
        let host = *hosts.entry(memory).or_insert(next_host);
        Member {
            process: process.clone(),
            address: it.address,
            host,
            local_name: it.local_name.clone(),
        }
    };
    let roster: Vec<_> = all.iter().map(member).collect();
    let failure = all.iter().find_map(|(process, it)| match &it.sharing {
        Sharing::Failed(why) => {
            Some((process.rank, format!("{process} cannot share memory ({why})")))
        }
        _ => None,
    });
    let Some(stray) = roster.iter().find(|it| it.host != 0 && transport == Transport::Shm) else {
        failure.inspect(|(_, what)| log::warn!("{what}, so it uses TCP, which is slower"));
        return Ok(roster);
    };
    let (rank, what) = failure.unwrap_or_else(|| {
        let what = format!(
            "{} cannot share memory with {}\n  that takes one Linux host, host name, network \
             namespace and user",
            stray.process, roster[0].process
        );
        (stray.process.rank, what)
    });
    let message = format!("transport is shm, but {what}; or set transport to auto");
    Err(Error::new(ErrorKind::Config, message).with_peer(rank))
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
