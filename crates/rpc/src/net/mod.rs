//! Connections, and the thread that drives them.
//!
//! Calls flow one way on a connection, from the side that dialled. Each member also keeps one
//! connection to the master, which carries its requests to the master and news of other members.

pub(crate) mod frame;
pub(crate) mod link;
pub(crate) mod mailbox;
mod outbox;
pub(crate) mod reactor;
pub(crate) mod session;

/// Names a connection within this process. Ids rise, and are never used twice.
pub(crate) type LinkId = usize;

/// What a handshake must be for. `door` differs for each listener, so a process that has since
/// taken the same port is not mistaken for it.
fn purpose(door: &str) -> String {
    format!("rpc 1 {door}")
}
