//! The buffers that MPI's collectives work on, and the calls that start them.

use std::ffi::{c_int, c_void};

use dist_core::Result;
use mpi::ffi;

use crate::calls::{Comm, checked};
use crate::pending::Pending;

/// Parts that lie end to end, described in bytes.
#[derive(Debug, Default)]
pub(super) struct Side {
    words: Vec<u64>,
    counts: Vec<c_int>,
    offsets: Vec<c_int>,
}

impl Side {
    /// Makes room for parts of these lengths. The chunk size keeps their sum within an `int`.
    pub(super) fn lay_out(&mut self, lengths: impl Iterator<Item = usize>) {
        self.counts.clear();
        self.offsets.clear();
        let mut end = 0;
        for length in lengths {
            self.counts.push(length as c_int);
            self.offsets.push(end as c_int);
            end += length;
        }
        assert!(c_int::try_from(end).is_ok(), "{end} bytes are more than a chunk");
        // Never empty: MPICH refuses two buffers at one address, even a dangling one.
        if self.words.len() <= end / 8 {
            self.words = vec![0; end / 8 + 1];
        }
    }

    pub(super) fn part(&mut self, index: usize) -> &mut [u8] {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.words);
        &mut bytes[self.offsets[index] as usize..][..self.counts[index] as usize]
    }

    fn ptr(&mut self) -> *mut c_void {
        self.words.as_mut_ptr().cast()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Staging {
    pub(super) send: Side,
    pub(super) receive: Side,
}

/// Numbers of `width` bytes, and how MPI is to combine them.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub(super) datatype: ffi::MPI_Datatype,
    pub(super) op: ffi::MPI_Op,
    pub(super) width: usize,
}

/// One MPI collective on the staged parts.
#[derive(Clone, Copy)]
pub(super) enum Step {
    AllReduce(Reduction),
    Reduce(Reduction, usize),
    /// In place, on the receiving side.
    Broadcast(usize),
    Gather(usize),
    Scatter(usize),
    AllGather {
        even: bool,
    },
    AllToAll {
        even: bool,
    },
}

impl Step {
    /// # Safety
    /// Each side has one part, or one for each rank, as the collective needs on this rank.
    pub(super) unsafe fn start(self, pending: &mut Pending<Staging>, comm: Comm) -> Result<()> {
        let Staging { send, receive } = pending.memory();
        let (from, to, comm) = (send.ptr(), receive.ptr(), comm.0);
        let (sent, sent_at) = (send.counts.as_ptr(), send.offsets.as_ptr());
        let (coming, coming_at) = (receive.counts.as_ptr(), receive.offsets.as_ptr());
        let first = |side: &Side| side.counts.first().copied().unwrap_or(0);
        let (one_sent, one_coming) = (first(send), first(receive));
        macro_rules! start {
            ($function:ident($($argument:expr),*)) => {
                pending.start(stringify!($function), |_, request| {
                    ffi::$function($($argument,)* comm, request)
                })
            };
        }
        // SAFETY: all memory is the request's own, and as long as its counts say.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            match self {
                Self::AllReduce(Reduction { datatype, op, width }) => {
                    start!(MPI_Iallreduce(from, to, one_sent / width as c_int, datatype, op))
                }
                Self::Reduce(Reduction { datatype, op, width }, root) => {
                    let count = one_sent / width as c_int;
                    start!(MPI_Ireduce(from, to, count, datatype, op, root as c_int))
                }
                Self::Broadcast(root) => start!(MPI_Ibcast(to, one_coming, byte, root as c_int)),
                Self::Gather(root) => {
                    start!(MPI_Igather(from, one_sent, byte, to, one_sent, byte, root as c_int))
                }
                Self::Scatter(root) => {
                    start!(MPI_Iscatter(
                        from,
                        one_coming,
                        byte,
                        to,
                        one_coming,
                        byte,
                        root as c_int
                    ))
                }
                Self::AllGather { even: true } => {
                    start!(MPI_Iallgather(from, one_sent, byte, to, one_sent, byte))
                }
                Self::AllGather { even: false } => {
                    start!(MPI_Iallgatherv(from, one_sent, byte, to, coming, coming_at, byte))
                }
                Self::AllToAll { even: true } => {
                    start!(MPI_Ialltoall(from, one_sent, byte, to, one_sent, byte))
                }
                Self::AllToAll { even: false } => {
                    start!(MPI_Ialltoallv(from, sent, sent_at, byte, to, coming, coming_at, byte))
                }
            }
        }
    }
}

impl Reduction {
    /// Combines all parts of `side`, which are of one length, into its first, in order.
    pub(super) fn fold(self, side: &mut Side) -> Result<()> {
        let (first, length) = (side.ptr(), side.counts[0]);
        assert!(side.counts.iter().all(|&count| count == length));
        for &offset in side.offsets[1..].iter().filter(|_| length > 0) {
            // SAFETY: both parts lie within the side, and do not overlap.
            unsafe {
                let (next, count) = (first.byte_add(offset as usize), length / self.width as c_int);
                checked!(MPI_Reduce_local(next, first, count, self.datatype, self.op))?;
            }
        }
        Ok(())
    }
}
