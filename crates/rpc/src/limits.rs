//! What RPC refuses, and where it makes a caller wait. Every limit is inclusive.

/// Bytes in one call's arguments, in one result, and in all values of one round together.
pub const MESSAGE_BYTES: usize = dist_core::codec::MOST_BYTES;
/// Bytes in the name of a method or a group.
pub const NAME_BYTES: usize = 255;
/// Members of all roles together.
pub const MEMBERS: usize = 65_536;
/// How deep calls may nest: a handler's call is one deeper than the call that it serves.
pub const DEPTH: usize = 100;
/// Unanswered calls to one peer, at each depth. The caller of one more waits.
pub const CALLS_IN_FLIGHT: usize = 1024;
/// Bytes in unanswered calls to one peer, at each depth. A larger call travels alone.
///
/// Also, no more of a caller's calls are started while it has this many bytes of results unread.
pub const BYTES_IN_FLIGHT: usize = 64 << 20;

/// [`DEPTH`] as a frame carries it.
pub(crate) const DEEPEST: u8 = DEPTH as u8;
