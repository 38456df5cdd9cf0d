//! What the processes of an MPI job can learn before they have a store.

use std::ffi::c_int;
use std::sync::atomic::Ordering;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use mpi::ffi;

use crate::calls::A_GROUP_FAILED;
use crate::pending::{Pending, poll_for};
use crate::{library, world};

/// Every message has this length on the wire, so that one collective is enough.
const FRAME: usize = 4096;
const MOST_BYTES: usize = FRAME - 2;

/// This process's rank in `MPI_COMM_WORLD`, and that communicator's size.
///
/// Initialises MPI, unless the program has, and makes the duplicate of `MPI_COMM_WORLD` on which
/// groups form. So the first call is a collective on that: all processes make it at the same point
/// among the program's own.
pub fn identify(timeout: Duration) -> Result<(usize, usize)> {
    let library = library::start(timeout)?;
    world::duplicate(timeout)?;
    Ok((library.rank as usize, library.size as usize))
}

/// Returns rank 0's `message`, of at most 4094 bytes, on every rank.
///
/// Every process of the job makes this call. It does what [`identify`] does first.
pub fn broadcast(message: &[u8], timeout: Duration) -> Result<Vec<u8>> {
    library::start(timeout)?;
    let world = world::duplicate(timeout)?;
    // A length past the limit is sent too, so that every rank learns of it.
    let mut frame = (message.len().min(FRAME) as u16).to_le_bytes().to_vec();
    frame.extend(message.iter().take(MOST_BYTES));
    frame.resize(FRAME, 0);
    let mut pending = Pending::new(frame);
    // SAFETY: the frame is the request's own.
    pending.start("MPI_Ibcast", |frame, request| unsafe {
        let ptr = frame.as_mut_ptr().cast();
        ffi::MPI_Ibcast(ptr, FRAME as c_int, ffi::RSMPI_UINT8_T, 0, world.0, request)
    })?;
    if !poll_for(timeout, || pending.is_done())? {
        A_GROUP_FAILED.store(true, Ordering::Relaxed);
        let message = format!("the ranks did not all meet over MPI within {timeout:?}");
        return Err(Error::new(ErrorKind::Timeout, message));
    }
    let (len, rest) = pending.memory().split_at(2);
    rest.get(..u16::from_le_bytes([len[0], len[1]]).into()).map(<[u8]>::to_vec).ok_or_else(|| {
        let message = format!("rank 0's message is longer than the limit of {MOST_BYTES} bytes");
        Error::new(ErrorKind::LimitExceeded, message)
    })
}
