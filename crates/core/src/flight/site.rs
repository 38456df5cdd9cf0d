//! Where in a program a call was made.
#![allow(unsafe_code)]

use std::fmt;
use std::panic::Location;
use std::ptr::NonNull;

/// In the pointer's lowest bit, which both types leave free.
const IS_TEXT: usize = 1;
const _: () = assert!(align_of::<Location<'_>>() > IS_TEXT && align_of::<String>() > IS_TEXT);

/// A `&'static Location`, or the `&'static String` of another language, in one word.
#[derive(Clone, Copy)]
pub struct Site(NonNull<()>);

// SAFETY: it stands for a shared reference to a value that is `Sync`.
unsafe impl Send for Site {}
// SAFETY: as for `Send`.
unsafe impl Sync for Site {}

impl Site {
    #[inline(always)]
    #[track_caller]
    pub(crate) fn caller() -> Self {
        Self(NonNull::from(Location::caller()).cast())
    }

    /// It is never freed, so make one for each place and not for each call.
    pub fn leak(text: String) -> Self {
        Self(NonNull::from(&*Box::leak(Box::new(text))).cast().map_addr(|at| at | IS_TEXT))
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *mut () {
        self.0.as_ptr()
    }

    /// # Safety
    /// `pointer` is null, or came from [`as_ptr`](Self::as_ptr).
    #[inline]
    pub(crate) unsafe fn from_ptr(pointer: *mut ()) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = self.as_ptr().map_addr(|at| at & !IS_TEXT);
        // SAFETY: the bit says which of the two references it was made from.
        unsafe {
            match target == self.as_ptr() {
                true => (*target.cast::<Location<'static>>()).fmt(f),
                false => (*target.cast::<String>()).fmt(f),
            }
        }
    }
}

impl fmt::Debug for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}
