//! The memory that calls run on.

use std::ops::{DerefMut, Range};

use dist_core::{Buf, BufMut, DType, Result};

/// An allocation, aligned to 8 bytes or more, for [`Suite::run_on`](super::Suite::run_on).
///
/// The suite passes only ranges that are in bounds and aligned for `dtype`.
pub trait Buffer: Send + 'static {
    /// These `bytes` of the allocation, as elements that a call reads.
    fn view(&self, bytes: Range<usize>, dtype: DType) -> Buf<'_>;

    /// These `bytes` of the allocation, as elements that a call writes.
    fn view_mut(&mut self, bytes: Range<usize>, dtype: DType) -> BufMut<'_>;

    /// A copy of the allocation, once all calls on it have taken effect.
    fn download(&self) -> Result<Vec<u8>>;
}

pub(super) type Upload<'a> = dyn Fn(&[u8]) -> Result<Box<dyn Buffer>> + 'a;

/// Host memory, private or shared.
pub(super) struct Host<W> {
    words: W,
    len: usize,
}

impl Host<Vec<u64>> {
    pub(super) fn with(bytes: &[u8]) -> Self {
        Self::within(vec![0; bytes.len().div_ceil(8)], bytes)
    }
}

impl<W: DerefMut<Target = [u64]>> Host<W> {
    pub(super) fn within(mut words: W, bytes: &[u8]) -> Self {
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self { words, len: bytes.len() }
    }
}

impl<W: DerefMut<Target = [u64]> + Send + 'static> Buffer for Host<W> {
    fn view(&self, bytes: Range<usize>, dtype: DType) -> Buf<'_> {
        Buf::from_bytes(&bytemuck::cast_slice(&self.words)[bytes], dtype).expect("aligned")
    }

    fn view_mut(&mut self, bytes: Range<usize>, dtype: DType) -> BufMut<'_> {
        let bytes = &mut bytemuck::cast_slice_mut(&mut self.words)[bytes];
        BufMut::from_bytes(bytes, dtype).expect("aligned")
    }

    fn download(&self) -> Result<Vec<u8>> {
        Ok(bytemuck::cast_slice(&self.words)[..self.len].to_vec())
    }
}
