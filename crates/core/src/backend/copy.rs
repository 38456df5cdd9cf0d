//! Copying a payload at a speed that does not depend on where its buffers happen to lie.
#![allow(unsafe_code)]

/// Up to this size, glibc copies with vector registers and not with `rep movsb`.
const PIECE: usize = 2048;
/// Up to this size, the registers are as fast or faster from any address.
const SHORT: usize = 4 << 10;

/// Copies `len` bytes.
///
/// On AMD's Zen 3, `rep movsb` is up to 30 times slower if the target lies a little further into
/// its page than the source does, as a block from `malloc` often does.
///
/// # Safety
/// Both ranges are valid, and they are the same or do not overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let ahead = to.addr().wrapping_sub(from.addr()) % 4096;
    let is_slow = || len <= SHORT || ahead < 64 && !ahead.is_multiple_of(32);
    // SAFETY: the caller's promise.
    unsafe {
        match cfg!(target_arch = "x86_64") && len > PIECE && is_slow() {
            true => copy_in_pieces(from, to, len),
            false => to.copy_from(from, len),
        }
    }
}

#[inline(never)]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for at in (0..len).step_by(PIECE) {
        // SAFETY: the piece lies within both ranges.
        unsafe { to.add(at).copy_from(from.add(at), PIECE.min(len - at)) };
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_distance_and_length_copies_those_bytes_alone() {
        let source: Vec<u8> = (0..20_000).map(|at| (at % 251) as u8).collect();
        for len in [0, 2048, 2049, 4096, 20_000] {
            for start in (0..4096).step_by(28) {
                let mut target = vec![255; 4096 + 20_000];
                let mut expected = target.clone();
                expected[start..][..len].copy_from_slice(&source[..len]);
                // SAFETY: both vectors are long enough.
                unsafe { super::copy(source.as_ptr(), target.as_mut_ptr().add(start), len) };
                assert!(target == expected, "{len} bytes at {start}");
            }
        }
    }
}
