//! Large buffers that are kept for the next message.
//!
//! The allocator gives such memory back to the kernel, and faulting it in again costs more than
//! reading a message into it.

use std::ops::RangeInclusive;
use std::sync::Mutex;

use crate::{Error, ErrorKind, Result};

const SIZES: RangeInclusive<usize> = 128 << 10..=32 << 20;
/// For the whole process.
const MOST_BYTES: usize = 64 << 20;

/// Never waited for: in a forked child, its holder may be a thread that is gone.
static SPARE: Mutex<Vec<Vec<u8>>> = Mutex::new(Vec::new());

/// A used buffer with room for `bytes`, and for at most twice that. It holds what it last did.
pub fn find(bytes: usize) -> Option<Vec<u8>> {
    let mut spare = SIZES.contains(&bytes).then(|| SPARE.try_lock().ok())??;
    // The newest is the likeliest to be in a cache still.
    let index = spare.iter().rposition(|it| (bytes..=2 * bytes).contains(&it.capacity()))?;
    Some(spare.remove(index))
}

/// An empty buffer with room for `bytes`.
pub fn take(bytes: usize) -> Vec<u8> {
    let mut buffer = find(bytes).unwrap_or_else(|| Vec::with_capacity(bytes));
    buffer.clear();
    buffer
}

/// `len` bytes to overwrite, or an error where `vec!` would end the process.
pub fn room(len: usize) -> Result<Vec<u8>> {
    let mut buffer = find(len).unwrap_or_default();
    buffer.try_reserve_exact(len.saturating_sub(buffer.len())).map_err(|cause| {
        Error::new(ErrorKind::LimitExceeded, format!("cannot allocate {len} bytes: {cause}"))
    })?;
    buffer.resize(len, 0);
    Ok(buffer)
}

/// Takes `buffer`'s memory if it is worth keeping, and lets the oldest go to make room.
pub(super) fn offer(buffer: &mut Vec<u8>) {
    if SIZES.contains(&buffer.capacity())
        && let Ok(mut spare) = SPARE.try_lock()
    {
        spare.push(std::mem::take(buffer));
        while spare.iter().map(Vec::capacity).sum::<usize>() > MOST_BYTES {
            spare.remove(0);
        }
    }
}
