//! Roles, ranks and names.

use std::fmt;
use std::ops::Range;

use dist_core::Result;
use serde::{Deserialize, Serialize};

use crate::invalid;

/// What a process is for. Workers call workers; servers and clients call either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// Serves clients. Servers take the first global ranks, and added ones follow the workers.
    Server,
    /// Uses servers. Under dynamic membership, clients come and go.
    Client,
    /// One of a set of equals. Workers take the last global ranks.
    Worker,
}

impl Role {
    pub(crate) const ALL: [Self; 3] = [Self::Server, Self::Client, Self::Worker];

    pub(crate) fn may_call(self, other: Self) -> bool {
        (self == Self::Worker) == (other == Self::Worker)
    }
}

/// The role's name in lower case, which is also its default group name.
impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "server",
            Self::Client => "client",
            Self::Worker => "worker",
        })
    }
}

/// The size of each role. Every member must state the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Roles {
    /// How many servers there are at the start. A dynamic world takes more later.
    pub servers: usize,
    /// How many clients there are, or may be at once under dynamic membership.
    pub clients: usize,
    /// How many workers there are.
    pub workers: usize,
}

impl Roles {
    /// Workers only.
    pub const fn workers(workers: usize) -> Self {
        Self { servers: 0, clients: 0, workers }
    }

    /// Servers and their clients.
    pub const fn serving(servers: usize, clients: usize) -> Self {
        Self { servers, clients, workers: 0 }
    }

    /// The same servers and clients, beside `workers` workers.
    #[must_use]
    pub const fn with_workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// The number of members of all roles.
    pub fn total(&self) -> usize {
        self.global_ranks(Role::Worker).end
    }

    /// The global ranks of a role, in the order of its own ranks.
    pub fn global_ranks(&self, role: Role) -> Range<usize> {
        let (start, size) = match role {
            Role::Server => (0, self.servers),
            Role::Client => (self.servers, self.clients),
            Role::Worker => (self.servers.saturating_add(self.clients), self.workers),
        };
        start..start.saturating_add(size)
    }

    /// The role that a global rank has, and its rank within that role.
    pub fn locate(&self, global_rank: usize) -> Result<(Role, usize)> {
        let role = Role::ALL.into_iter().find(|&it| self.global_ranks(it).contains(&global_rank));
        let role = role.ok_or_else(|| {
            invalid(format!("there is no global rank {global_rank} among {self}"))
        })?;
        Ok((role, global_rank - self.global_ranks(role).start))
    }

    /// The ranks of the servers that a client should use, so that all servers have like loads.
    ///
    /// With more servers than clients, each client gets a run of its own. Otherwise clients take
    /// one server each, in turn. It knows nothing of [who is present](crate::Agent::servers).
    pub fn servers_for(&self, client: usize) -> Result<Range<usize>> {
        self.global_rank(Role::Client, client)?;
        self.global_rank(Role::Server, 0)?;
        let Self { servers, clients, .. } = *self;
        if clients >= servers {
            return Ok(client % servers..client % servers + 1);
        }
        let start = |client: usize| client * (servers / clients) + client.min(servers % clients);
        Ok(start(client)..start(client + 1))
    }

    pub(crate) fn global_rank(&self, role: Role, rank: usize) -> Result<usize> {
        let found = self.global_ranks(role).nth(rank);
        found.ok_or_else(|| invalid(format!("there is no {role} of rank {rank} among {self}")))
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes = Role::ALL.map(|role| (self.global_ranks(role).len(), role));
        let parts: Vec<_> = (sizes.into_iter().filter(|&(size, _)| size > 0))
            .map(|(size, role)| format!("{size} {role}{}", if size == 1 { "" } else { "s" }))
            .collect();
        f.write_str(&if parts.is_empty() { "no members".into() } else { parts.join(" and ") })
    }
}

/// One process of an RPC world. It displays as its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Member {
    /// Its role.
    pub role: Role,
    /// The name that all of its role share.
    pub group: String,
    /// Its rank within its role.
    pub rank: usize,
    /// Its rank among all roles.
    pub global_rank: usize,
}

impl Member {
    /// `<group>_<rank>`.
    pub fn name(&self) -> String {
        self.to_string()
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.group, self.rank)
    }
}

/// Whom to call. Made from a name, a `(Role, rank)` pair, a global rank or a [`Member`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target<'a> {
    /// `<group>_<rank>`.
    Name(&'a str),
    /// A rank within a role.
    Role(Role, usize),
    /// A rank among all roles.
    GlobalRank(usize),
}

impl<'a> From<&'a str> for Target<'a> {
    fn from(name: &'a str) -> Self {
        Self::Name(name)
    }
}

impl<'a> From<&'a String> for Target<'a> {
    fn from(name: &'a String) -> Self {
        Self::Name(name)
    }
}

impl From<(Role, usize)> for Target<'_> {
    fn from((role, rank): (Role, usize)) -> Self {
        Self::Role(role, rank)
    }
}

impl From<usize> for Target<'_> {
    fn from(global_rank: usize) -> Self {
        Self::GlobalRank(global_rank)
    }
}

impl From<&Member> for Target<'_> {
    fn from(member: &Member) -> Self {
        Self::GlobalRank(member.global_rank)
    }
}
