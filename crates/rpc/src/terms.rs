//! What all members of a world must agree on, and who has a place in it.

use std::fmt;

use dist_core::Result;
use serde::{Deserialize, Serialize};

use crate::limits::MEMBERS;
use crate::{Role, Roles, invalid};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Terms {
    pub(crate) roles: Roles,
    pub(crate) dynamic: bool,
    /// A new master continues this world, and does not begin the next. Only if `dynamic`.
    pub(crate) restartable_master: bool,
    pub(crate) encrypt: bool,
}

impl Terms {
    /// Whether members of `role` can leave and come back.
    pub(crate) fn may_return(&self, role: Role) -> bool {
        self.dynamic && role != Role::Worker
    }

    /// Whether the world forms without this member. The others are its static members.
    pub(crate) fn is_transient(&self, global_rank: usize) -> bool {
        let is_client = self.roles.global_ranks(Role::Client).contains(&global_rank);
        self.dynamic && (is_client || global_rank >= self.roles.total())
    }

    pub(crate) fn static_count(&self) -> usize {
        self.roles.total() - if self.dynamic { self.roles.clients } else { 0 }
    }

    /// Added servers follow all of `roles`, so that nobody's global rank ever changes.
    pub(crate) fn global_rank(&self, role: Role, rank: usize) -> Result<usize> {
        match rank.checked_sub(self.roles.servers) {
            Some(added) if role == Role::Server && self.takes_servers() => {
                let global_rank = self.roles.total().saturating_add(added);
                (global_rank < MEMBERS).then_some(global_rank).ok_or_else(|| {
                    invalid(format!("server {rank} is over the limit of {MEMBERS} members"))
                })
            }
            _ => self.roles.global_rank(role, rank),
        }
    }

    pub(crate) fn locate(&self, global_rank: usize) -> Result<(Role, usize)> {
        match global_rank.checked_sub(self.roles.total()) {
            Some(added) if self.takes_servers() && global_rank < MEMBERS => {
                Ok((Role::Server, self.roles.servers + added))
            }
            _ => self.roles.locate(global_rank),
        }
    }

    fn takes_servers(&self) -> bool {
        self.dynamic && self.roles.servers > 0
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let membership = if self.dynamic { "dynamic" } else { "static" };
        let master = if self.restartable_master { ", with a restartable master" } else { "" };
        write!(f, "{} ({membership}{master})", self.roles)
    }
}
