//! Reducing many small buffers as one.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::Group;
use crate::backend::{Op, RawBuf, fingerprint};
use crate::{BufMut, DType, Device, OpKind, ReduceOp, Result};

/// From this size on, copying a buffer twice costs more than a call of its own.
const SMALL_BYTES: usize = 8 << 10;

#[repr(C, align(64))]
struct CacheLine([u8; 64]);

impl Group {
    /// Reduces several buffers in place, in one call. All ranks pass the same lengths.
    #[track_caller]
    pub fn all_reduce_many<'a, T: 'a>(
        &self,
        buffers: impl IntoIterator<Item: Into<BufMut<'a, T>>>,
        op: ReduceOp,
    ) -> Result<()> {
        let buffers: Vec<_> = buffers.into_iter().map(|buffer| buffer.into().0).collect();
        // SAFETY: the buffers are borrowed exclusively until this returns.
        unsafe { self.reduce_all(&buffers, op) }
    }

    /// # Safety
    /// `buffers` are valid, and not in use elsewhere.
    #[track_caller]
    unsafe fn reduce_all(&self, buffers: &[RawBuf], reduce: ReduceOp) -> Result<()> {
        let op = |it| Op { reduce: Some(reduce), ..Op::new(OpKind::AllReduce, it, it) };
        // Even with no buffers there is a call, or this rank would get ahead of one that has some.
        let dtype = buffers.first().map_or(DType::U8, |it| it.dtype);
        // A plugin may not compare the checksum below, so it sees each buffer's length.
        let limit = if self.engine.host.progress().is_some() { SMALL_BYTES } else { 0 };
        let is_small = |it: &&RawBuf| {
            (it.device, it.dtype) == (Device::Host, dtype) && it.count * dtype.size() < limit
        };
        let small = || buffers.iter().filter(is_small).map(|it| (it.ptr, it.count * dtype.size()));
        let bytes: usize = small().map(|(_, len)| len).sum();
        let mut lines = Vec::<CacheLine>::with_capacity(bytes.div_ceil(size_of::<CacheLine>()));
        let packed = RawBuf::host(lines.as_mut_ptr().cast(), bytes / dtype.size(), dtype);
        let joined = (small().next().is_some() || buffers.is_empty()).then(|| op(packed));
        let others = buffers.iter().filter(|it| !is_small(it)).map(|&it| op(it));
        let mut ops: SmallVec<[_; 1]> = joined.into_iter().chain(others).collect();
        if ops[0].input.device == Device::Host {
            // Ranks whose lengths differ but begin or add up alike must not match.
            ops[0].rows = fingerprint(buffers.iter().map(|it| it.count)) as usize | 2;
        }
        // SAFETY: the caller vouches for the buffers, and `packed` has room for the small ones.
        unsafe {
            let mut place = packed.ptr;
            for (buffer, len) in small() {
                place.copy_from_nonoverlapping(buffer, len);
                place = place.add(len);
            }
            self.run_ops(&ops)?;
            // Backwards, since the end is what the cache still holds.
            for (buffer, len) in small().rev() {
                place = place.sub(len);
                buffer.copy_from_nonoverlapping(place, len);
            }
        }
        Ok(())
    }
}
