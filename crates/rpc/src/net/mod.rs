//! Connections, and the thread that drives them.
//!
//! Calls flow one way on a connection, from the side that dialled. Each member also keeps one
//! connection to the master, which carries its requests to the master and news of other members.

pub(crate) mod channel;
pub(crate) mod dialing;
pub(crate) mod frame;
pub(crate) mod loan;
pub(crate) mod mailbox;
mod outbox;
pub(crate) mod reactor;
mod reader;

use dist_net::{Keepalive, Options};

use crate::builder::Config;
use crate::roster::MemberInfo;

/// Names a connection within this process. Ids rise, and are never used twice.
pub(crate) type ChannelId = usize;

/// How to connect to `member`. The purpose differs for each listener, so a process that has since
/// taken the same port is not mistaken for it.
pub(crate) fn options(config: &Config, member: &MemberInfo) -> Options {
    let purpose = format!("rpc 3 {}", member.listener_id);
    Options::new(config.credentials.clone(), purpose, Keepalive::new(config.keepalive))
}
