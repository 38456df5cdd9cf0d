//! The order of a group's collectives: their numbers, and the two ways that a rank can lose it.
//!
//! Two threads that are in collectives at once have no order. And a collective that is refused on
//! one rank alone would pair its later calls with the others' earlier ones, so before its next
//! collective a rank runs a [marker](Op::refusal), which matches only if all ranks were refused.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use crate::OpKind;
use crate::backend::Op;
use crate::flight::Site;

/// The collectives on one kind of memory.
#[derive(Default)]
pub(super) struct Sequence {
    /// The call site of the thread that is making one.
    inside: AtomicPtr<()>,
    begun: AtomicU64,
}

pub(super) struct Inside<'a>(&'a Sequence);

impl Sequence {
    /// Keeps other threads out, or returns the call site of the one that is in.
    #[inline]
    pub(super) fn enter(&self, site: Site) -> Result<Inside<'_>, Site> {
        match self.inside.compare_exchange(std::ptr::null_mut(), site.as_ptr(), AcqRel, Acquire) {
            Ok(_) => Ok(Inside(self)),
            // SAFETY: it is not null, so it was made from a `Site` above.
            Err(other) => Err(unsafe { Site::from_ptr(other) }.unwrap_or(site)),
        }
    }

    /// The number of the next collective. Only the thread whose turn it is may use the numbers.
    #[inline]
    pub(super) fn next(&self) -> u64 {
        self.begun.load(Relaxed) + 1
    }

    #[inline]
    pub(super) fn advance(&self, collectives: usize) {
        self.begun.store(self.begun.load(Relaxed) + collectives as u64, Relaxed);
    }
}

impl Drop for Inside<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.inside.store(std::ptr::null_mut(), Release);
    }
}

/// A run of refused collectives: from bit 8 their count, and the kind of the first.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Refused(u64);

impl Refused {
    pub(super) fn of(ops: &[Op<'_>]) -> Self {
        let collectives = ops.iter().filter(|op| op.kind.is_collective());
        collectives.map(|op| Self(1 << 8 | op.kind as u64)).fold(Self(0), Self::then)
    }

    #[inline]
    pub(super) fn then(self, later: Self) -> Self {
        if self.is_empty() { later } else { Self(self.0.wrapping_add(later.0 & !0xff)) }
    }

    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    fn kind(self) -> OpKind {
        OpKind::from_code(self.0 as u8).unwrap_or(OpKind::Barrier)
    }

    pub(super) fn marker(self) -> Op<'static> {
        Op::refusal(self.kind(), (self.0 >> 8) as u32)
    }

    /// The marker that tells the others at once, where that takes no waiting.
    pub(super) fn notice(self) -> Op<'static> {
        Op::refusal(self.kind(), 0)
    }
}

/// The refusals for which no marker has been run yet.
#[derive(Default)]
pub(super) struct Refusals(AtomicU64);

impl Refusals {
    /// Says whether these are the first.
    pub(super) fn add(&self, refused: Refused) -> bool {
        self.0.fetch_update(Relaxed, Relaxed, |it| Some(Refused(it).then(refused).0)) == Ok(0)
    }

    #[inline]
    pub(super) fn take(&self) -> Refused {
        Refused(if self.0.load(Relaxed) == 0 { 0 } else { self.0.swap(0, Relaxed) })
    }
}
