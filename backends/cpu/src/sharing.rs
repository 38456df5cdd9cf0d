//! Finding out, by trying, which ranks of a world can share memory.
//!
//! Of those that should be able to, the first makes the memory and posts it to the others. A
//! container's policy or a limit may still keep any of them from mapping it, and that one uses TCP.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use dist_core::backend::{Connect, disagreement};
use dist_core::limits::describe;
use dist_core::{Error, ErrorKind, Process, Result};
use dist_net::Deadline;
use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Transport};
use crate::shm::{Layout, map_whole};
use crate::sys::{self, Doorbell, FileSocket};

/// Raised whenever ranks of two builds could not work together.
const PROTOCOL: u32 = 6;

#[derive(Serialize, Deserialize)]
struct Candidate {
    settings: String,
    /// Equal for ranks that should be able to share memory; `None` for one that will not.
    domain: Option<String>,
    name: String,
}

/// The candidates of one domain.
#[derive(Serialize, Deserialize)]
struct Host {
    first: usize,
    ranks: usize,
    /// The others' names, for the first alone.
    names: Vec<String>,
}

/// What came of a rank's try.
#[derive(Serialize, Deserialize)]
pub(crate) enum Sharing {
    /// It has mapped the memory that this rank made.
    With(usize),
    Alone,
    Failed(String),
}

pub(crate) struct Mapped {
    pub(crate) map: MmapRaw,
    pub(crate) layout: Layout,
    pub(crate) doorbell: Arc<Doorbell>,
}

/// Under this key the first rank of a host says that it has posted all it will, and what failed.
pub(crate) fn posted_key(first: usize) -> String {
    format!("posted/{first}")
}

/// All ranks make this call. `name` is that of this rank's local sockets.
pub(crate) fn try_to_share(
    request: &Connect,
    config: &Config,
    name: &str,
) -> Result<(Sharing, Option<Mapped>)> {
    let (options, tuning) = (&request.options, config.tuning);
    let open = || {
        let domain = format!("{} {} {}", options.host, sys::kernel_id()?, sys::sharing_domain()?);
        io::Result::Ok((domain, FileSocket::open(name)?, Arc::new(Doorbell::open(name)?)))
    };
    let local = (tuning.transport != Transport::Tcp).then(open).transpose();
    let candidate = Candidate {
        settings: format!(
            "protocol {PROTOCOL}, encrypt = {}, {tuning:?}",
            options.credentials.encrypt
        ),
        domain: local.as_ref().ok().and_then(|local| Some(local.as_ref()?.0.clone())),
        name: name.into(),
    };
    let (password, host) = request.roll_call().run(candidate, |all| find_hosts(&all))?;
    let (socket, doorbell) = match local {
        Ok(Some((_, socket, doorbell))) if host.ranks > 1 => (socket, doorbell),
        Err(cause) if cause.kind() != io::ErrorKind::Unsupported => {
            return Ok((Sharing::Failed(describe(&cause)), None));
        }
        _ => return Ok((Sharing::Alone, None)),
    };
    let layout = Layout::new(host.ranks, tuning.chunk_bytes, host.ranks < request.members.len());
    let file = match host.first == request.rank {
        true => give(request, &host.names, &password, layout.bytes())?,
        false => receive(request, &socket, &password, host.first)?,
    };
    Ok(match file.and_then(|file| map_whole(&file, layout.bytes())) {
        Ok(map) => (Sharing::With(host.first), Some(Mapped { map, layout, doorbell })),
        Err(cause) => {
            let why = format!("{} MiB of it: {}", layout.bytes() >> 20, describe(&cause));
            (Sharing::Failed(why), None)
        }
    })
}

fn find_hosts(all: &[(Process, Candidate)]) -> Result<Vec<Host>> {
    let settings = all.iter().map(|(process, it)| (process.rank, &it.settings));
    if let Some(error) = disagreement("CPU backend's configuration", settings) {
        return Err(error);
    }
    let mut domains: HashMap<_, Vec<usize>> = HashMap::new();
    let domain = |rank: usize| all[rank].1.domain.as_deref().ok_or(rank);
    (0..all.len()).for_each(|rank| domains.entry(domain(rank)).or_default().push(rank));
    let host = |rank| {
        let ranks = &domains[&domain(rank)];
        let others = if ranks[0] == rank { &ranks[1..] } else { &[] };
        let names = others.iter().map(|&other| all[other].1.name.clone()).collect();
        Host { first: ranks[0], ranks: ranks.len(), names }
    };
    Ok((0..all.len()).map(host).collect())
}

fn give(
    request: &Connect,
    names: &[String],
    password: &str,
    bytes: usize,
) -> Result<io::Result<File>> {
    let file = sys::anonymous_file(bytes);
    let failure = match &file {
        Ok(file) => names
            .iter()
            .filter_map(|it| sys::post(it, password, file).err())
            .map(|it| describe(&it))
            .min(),
        Err(cause) => Some(describe(cause)),
    };
    request.store.set(&posted_key(request.rank), failure.unwrap_or_default().as_bytes())?;
    Ok(file)
}

fn receive(
    request: &Connect,
    socket: &FileSocket,
    password: &str,
    first: usize,
) -> Result<io::Result<File>> {
    let (timeout, giver) = (request.options.timeout, request.members[first]);
    let (deadline, mut posted) = (Deadline::after(timeout), None::<Vec<u8>>);
    loop {
        let slice = deadline.spent().clamp(Duration::from_millis(20), Duration::from_millis(250));
        if let Some(received) = socket.receive(password, slice).transpose() {
            return Ok(received);
        }
        if let Some(why) = posted {
            let why = String::from_utf8_lossy(&why);
            let why = if why.is_empty() { "it is another user's" } else { &why };
            return Ok(Err(io::Error::other(format!("rank {giver} could not pass it on: {why}"))));
        }
        request.host_failure.get().map_or(Ok(()), Err)?;
        posted = request.store.try_get(&posted_key(first))?;
        if posted.is_none() && deadline.is_over() {
            let message = format!("rank {giver} did not share its memory within {timeout:?}");
            return Err(Error::new(ErrorKind::Timeout, message).with_peer(giver));
        }
    }
}
