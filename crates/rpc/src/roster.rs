//! Who is in the world, as far as this process knows.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use dist_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::net::channel::PeerChannel;
use crate::terms::Terms;
use crate::{Member, Role, Target, invalid};

/// One process, and how to reach it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MemberInfo {
    pub(crate) member: Member,
    pub(crate) host: String,
    pub(crate) pid: u32,
    /// An unspecified IP address stands for the one by which the reader reached the store.
    pub(crate) address: SocketAddr,
    /// The random name of its listener.
    pub(crate) listener_id: String,
    /// Given by the master, from 1 and rising: a member that comes back has a higher one.
    pub(crate) serial: u64,
}

impl MemberInfo {
    /// Whether both describe one process, whatever serials it had.
    pub(crate) fn is(&self, other: &Self) -> bool {
        self.listener_id == other.listener_id
    }

    pub(crate) fn blame(&self, kind: ErrorKind, message: String) -> Error {
        Error::new(kind, message).with_peer(self.member.global_rank)
    }
}

impl fmt::Display for MemberInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}, pid {})", self.member, self.host, self.pid)
    }
}

pub(crate) struct Peer {
    pub(crate) info: Arc<MemberInfo>,
    pub(crate) present: bool,
    /// Dialled at the first call.
    pub(crate) channel: Option<Arc<PeerChannel>>,
}

#[derive(Default)]
pub(crate) struct Roster {
    /// By global rank. A dynamic client that has never joined is missing.
    pub(crate) peers: BTreeMap<usize, Peer>,
    groups: HashMap<String, Role>,
    /// Connections to processes that have left, but may still answer calls that they had.
    leaving: Vec<Arc<PeerChannel>>,
}

impl Roster {
    /// News comes from the master and from the member itself, in any order; the latest wins.
    ///
    /// Returns the connection to a process that was replaced while it counted as present.
    pub(crate) fn learn(&mut self, info: &MemberInfo, present: bool) -> Option<Arc<PeerChannel>> {
        let Member { global_rank, group, role, .. } = &info.member;
        match self.peers.get_mut(global_rank) {
            Some(known) if known.info.serial > info.serial => {}
            Some(known) if known.info.is(info) && known.info.serial == info.serial => {
                known.present &= present;
            }
            Some(known) if known.info.is(info) => {
                (known.info, known.present) = (Arc::new(info.clone()), present);
                known.channel.take_if(|channel| channel.failed_at().is_some());
            }
            // Two masters gave one serial. The living one will give its member a higher.
            Some(known) if known.info.serial == info.serial => {}
            _ => {
                self.groups.insert(group.clone(), *role);
                let peer = Peer { info: Arc::new(info.clone()), present, channel: None };
                let old = self.peers.insert(*global_rank, peer)?;
                if old.present {
                    return old.channel;
                }
                self.leaving.extend(old.channel);
                self.leaving.retain(|channel| channel.has_pending_calls());
            }
        }
        None
    }

    pub(crate) fn has_pending_calls(&self) -> bool {
        let channels = self.peers.values().filter_map(|peer| peer.channel.as_ref());
        channels.chain(&self.leaving).any(|channel| channel.has_pending_calls())
    }

    pub(crate) fn global_rank(&self, terms: &Terms, target: Target<'_>) -> Result<usize> {
        match target {
            Target::GlobalRank(global_rank) => terms.locate(global_rank).map(|_| global_rank),
            Target::Role(role, rank) => terms.global_rank(role, rank),
            Target::Name(name) => {
                let parsed = name
                    .rsplit_once('_')
                    .and_then(|(group, rank)| Some((*self.groups.get(group)?, rank.parse().ok()?)));
                let (role, rank) = parsed.ok_or_else(|| self.unknown(name))?;
                terms.global_rank(role, rank)
            }
        }
    }

    fn unknown(&self, name: &str) -> Error {
        let mut forms: Vec<_> = self.groups.keys().map(|group| format!("{group}_RANK")).collect();
        forms.sort();
        invalid(format!("no member is named {name:?}; names here are {}", forms.join(", ")))
    }
}
