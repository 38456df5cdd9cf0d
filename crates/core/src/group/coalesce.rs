//! Reducing many small buffers as one.
#![allow(unsafe_code)]

use super::Group;
use crate::backend::{Op, RawBuf, copy, fingerprint};
use crate::{BufMut, DType, Device, OpKind, ReduceOp, Result};

/// From this size on, copying a buffer twice costs more than a call of its own.
const SMALL_BYTES: usize = 8 << 10;
const CACHE_LINE: usize = 64;

impl Group {
    /// Reduces several buffers in place, in one call. All ranks pass the same lengths.
    #[track_caller]
    pub fn all_reduce_many<'a, T: 'a>(
        &self,
        buffers: impl IntoIterator<Item: Into<BufMut<'a, T>>>,
        op: ReduceOp,
    ) -> Result<()> {
        let reduce = |it| Op { reduce: Some(op), ..Op::new(OpKind::AllReduce, it, it) };
        // A plugin may not compare the checksum below, so it sees each buffer's length.
        let limit = if self.engine.host.progress().is_some() { SMALL_BYTES } else { 0 };
        let buffers = buffers.into_iter().map(|buffer| buffer.into().0);
        let (mut small, mut ops) = (Vec::with_capacity(buffers.size_hint().0), Vec::new());
        let (mut first, mut bytes) = (None, 0);
        let lengths = fingerprint(buffers.map(|it| {
            let dtype = *first.get_or_insert(it.dtype);
            if (it.device, it.dtype) == (Device::Host, dtype) && it.bytes() < limit {
                small.push((it.ptr, it.bytes()));
                bytes += it.bytes();
            } else {
                ops.push(reduce(it));
            }
            it.count
        }));
        let (mut room, dtype) =
            (Vec::<u8>::with_capacity(bytes + CACHE_LINE), first.unwrap_or(DType::U8));
        let mut place =
            room.as_mut_ptr().wrapping_add(room.as_ptr().addr().wrapping_neg() % CACHE_LINE);
        // Even with no buffers there is a call, or this rank would get ahead of one that has some.
        if !small.is_empty() || ops.is_empty() {
            ops.insert(0, reduce(RawBuf::host(place, bytes / dtype.size(), dtype)));
        }
        if ops[0].input.device == Device::Host {
            // Ranks whose lengths differ but begin or add up alike must not match.
            ops[0].rows = lengths as usize | 2;
        }
        // SAFETY: the buffers are borrowed exclusively until this returns, and the small ones have
        // room from `place` on.
        unsafe {
            for &(buffer, len) in &small {
                copy(buffer, place, len);
                place = place.add(len);
            }
            self.run_ops(&ops)?;
            // Backwards, since the end is what the cache still holds.
            for &(buffer, len) in small.iter().rev() {
                place = place.sub(len);
                copy(place, buffer, len);
            }
        }
        Ok(())
    }
}
