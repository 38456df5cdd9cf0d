//! Copies that go past the caches, so that the destination is not first read from memory.
#![allow(unsafe_code)]

/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(len);
    let end = len - (len - start) % LINE;
    // SAFETY: the three parts make up `len`, the middle one is whole aligned lines, and the fence
    // orders its stores before any later use.
    unsafe {
        to.copy_from_nonoverlapping(from, start);
        for at in (start..end).step_by(LINE) {
            let line = from.add(at).cast::<[__m128i; 4]>().read_unaligned();
            for (index, quarter) in line.into_iter().enumerate() {
                _mm_stream_si128(to.add(at).cast::<__m128i>().add(index), quarter);
            }
        }
        _mm_sfence();
        to.add(end).copy_from_nonoverlapping(from.add(end), len - end);
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use std::ptr::copy_nonoverlapping as copy;
