//! Giving a group buffers that all its ranks can reach.
#![allow(unsafe_code)]

use dist_core::auth::random_id;
use dist_core::backend::{Context, Op, RawBuf, SharedMemory};
use dist_core::{DType, Error, OpKind, Result};

use crate::collectives::Algorithm;
use crate::group::Group;
use crate::shm::Handoff;
use crate::sys::FileSocket;
use crate::wait::Stop;

impl Group {
    /// # Safety
    /// As for [`Communicator::alloc_shared`](dist_core::Communicator::alloc_shared).
    pub(crate) unsafe fn alloc_shared(
        &self,
        bytes: usize,
        Context { sequence, timeout, .. }: Context,
    ) -> Result<Option<Box<dyn SharedMemory>>> {
        let all_gather = |mut mine: Vec<u8>| {
            let mut all = vec![0; mine.len() * self.members.size()];
            let [input, output] = [&mut mine, &mut all]
                .map(|it| RawBuf::host(it.as_mut_ptr(), it.len(), DType::Bytes));
            // SAFETY: the buffers fit the call, and the caller keeps other collectives out.
            unsafe {
                self.run_collectives(
                    &[Op::new(OpKind::AllGather, input, output)],
                    sequence,
                    timeout,
                )
            }?;
            Ok::<_, Error>(all)
        };
        if self.board.get().is_none_or(|board| board.ranks.len() < self.members.size()) {
            return all_gather(Vec::new()).map(|_| None);
        }
        let open = || {
            // The first rank's second half is the password.
            let name = random_id()? + &random_id()?;
            let file_socket = FileSocket::open(&name[..name.len() / 2]);
            Ok((file_socket.map_err(|cause| Error::io("open a local socket", cause))?, name))
        };
        let (file_socket, name) =
            open().map_err(|error| self.fail(Stop::Failed(error), timeout))?;
        let (len, all) = (name.len(), all_gather(name.into())?);
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let ranks = all.chunks(len).map(|name| text(&name[..len / 2])).enumerate().collect();
        let handoff =
            Handoff { group: self, file_socket, ranks, password: &text(&all[len / 2..len]) };
        // SAFETY: the collective above has emptied the queue, and the caller keeps others out.
        let memory = match unsafe { self.algorithm() } {
            Some(Algorithm::Board(board)) => {
                Some(board.adopt_region(handoff.map(board.region_bytes(bytes), timeout)?, bytes))
            }
            _ => None,
        };
        // All ranks get their buffer or none does.
        all_gather(Vec::new()).map(|_| memory)
    }
}
