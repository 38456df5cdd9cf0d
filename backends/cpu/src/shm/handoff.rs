//! How the ranks of a host come to map the same memory.
//!
//! The first of them makes a file that has no name, and passes its descriptor to each of the
//! others over a local socket. So nothing is left after a crash, the size of `/dev/shm` does not
//! matter, and only a process of the same user that was given the descriptor can open it.

use std::fs::File;
use std::io;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::Deadline;
use memmap2::{MmapOptions, MmapRaw};

use crate::group::Group;
use crate::sys::{self, FileSocket};
use crate::wait::Stop;

const SLICE: Duration = Duration::from_millis(20);

pub(crate) fn map_whole(file: &File, bytes: usize) -> io::Result<MmapRaw> {
    match file.metadata()?.len() == bytes as u64 {
        true => MmapOptions::new().len(bytes).map_raw(file),
        false => Err(io::Error::other("it has another size on the first rank")),
    }
}

/// For a group that has formed.
pub(crate) struct Handoff<'a> {
    pub(crate) group: &'a Group,
    pub(crate) file_socket: FileSocket,
    /// The ranks that share the memory, each with the name of its file socket.
    pub(crate) ranks: Vec<(usize, String)>,
    /// Only those ranks know it.
    pub(crate) password: &'a str,
}

impl Handoff<'_> {
    /// Maps `bytes` of zeroed memory. All the ranks make this call, and an error ends the group.
    pub(crate) fn map(self, bytes: usize, timeout: Duration) -> Result<MmapRaw> {
        let members = &self.group.members;
        let failed = |cause| {
            let me =
                self.group.endpoint.act(|it| it.protocol.describe(members.peers[members.rank]));
            let error = Error::io(format_args!("share {bytes} bytes of memory on {me}"), cause);
            Stop::Failed(error.with_peer(members.globals[members.rank]))
        };
        let file = match self.ranks[0].0 == members.rank {
            true => self.give(bytes).map_err(failed),
            false => self.receive(timeout, failed),
        };
        file.and_then(|file| map_whole(&file, bytes).map_err(failed))
            .map_err(|stop| self.group.fail(stop, timeout))
    }

    /// A rank that has gone is missed in the barrier that follows.
    fn give(&self, bytes: usize) -> io::Result<File> {
        let file = sys::anonymous_file(bytes)?;
        for (_, name) in &self.ranks[1..] {
            match sys::post(name, self.password, &file) {
                Err(it)
                    if dist_net::is_hangup(&it)
                        || it.kind() == io::ErrorKind::ConnectionRefused => {}
                posted => posted?,
            }
        }
        Ok(file)
    }

    fn receive(&self, timeout: Duration, failed: impl Fn(io::Error) -> Stop) -> Result<File, Stop> {
        let (group, deadline) = (self.group, Deadline::after(timeout));
        let (id, giver) = (group.id, group.members.peers[self.ranks[0].0]);
        let mut trouble = None;
        loop {
            if let Some(file) = self.file_socket.receive(self.password, SLICE).map_err(&failed)? {
                return Ok(file);
            }
            if let Some(error) = trouble {
                return Err(Stop::Failed(error));
            }
            trouble = group.failure().or_else(|| {
                group.endpoint.act(|state| {
                    state.protocol.watch(id, giver);
                    if state.protocol.has_left(id, giver) {
                        return Some(state.protocol.missed(id, giver));
                    }
                    let who = state.protocol.describe(giver);
                    let error = Error::new(
                        ErrorKind::Timeout,
                        format!("{who} did not share its memory within {timeout:?}"),
                    );
                    deadline
                        .is_over()
                        .then(|| error.with_peer(group.members.globals[self.ranks[0].0]))
                })
            });
        }
    }
}
