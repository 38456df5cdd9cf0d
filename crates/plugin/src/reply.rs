//! How a result crosses the boundary, in either direction. A panic never does.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

use dist_core::{Error, ErrorKind, Result};

use crate::abi::{self, Bytes, Handle, Reply, Status};
use crate::convert::no_reason;

#[derive(Default)]
struct Inbox {
    value: Vec<u8>,
    error: Option<Error>,
}

unsafe extern "C" fn take_value(this: Handle, value: Bytes) {
    // SAFETY: `this` is the inbox of the `ask` that is waiting, and the bytes are lent to us.
    unsafe { (*this.cast::<Inbox>()).value = value.get().to_vec() };
}

unsafe extern "C" fn take_error(this: Handle, error: *const abi::Error) {
    if !error.is_null() {
        // SAFETY: as in `take_value`.
        unsafe { (*this.cast::<Inbox>()).error = Some(abi::Error::read(error)) };
    }
}

/// Calls the other side. Gives `None` for `DIST_NONE`, and otherwise the value, if only empty.
#[inline]
pub(crate) fn ask(call: impl FnOnce(*const Reply) -> Status) -> Result<Option<Vec<u8>>> {
    let mut inbox = Inbox::default();
    let this = (&raw mut inbox).cast();
    match call(&Reply { size: size_of::<Reply>(), this, value: take_value, error: take_error }) {
        abi::OK => Ok(Some(inbox.value)),
        abi::NONE => Ok(None),
        status => Err(inbox.error.unwrap_or_else(|| {
            Error::new(ErrorKind::Backend, no_reason()).with_vendor_code(status.into())
        })),
    }
}

/// Like [`ask`], for a call to which `DIST_NONE` is no answer.
#[inline]
pub(crate) fn demand(call: impl FnOnce(*const Reply) -> Status) -> Result<Vec<u8>> {
    ask(call)?.ok_or_else(|| {
        Error::new(ErrorKind::Backend, "the plugin returned DIST_NONE where a result is needed")
    })
}

/// What a function gives back when it has no value to send.
pub(crate) const DONE: Option<Vec<u8>> = Some(Vec::new());

/// Serves a call from the other side: the inverse of [`ask`]. `who` is blamed for a panic.
///
/// # Safety
/// `reply` is a valid `dist_reply`.
#[inline]
pub(crate) unsafe fn answer(
    who: &str,
    reply: *const Reply,
    work: impl FnOnce() -> Result<Option<Vec<u8>>>,
) -> Status {
    // SAFETY: the caller's promise; what is lent outlives each callback.
    unsafe {
        match guard(who, work).flatten() {
            Ok(None) => abi::NONE,
            Ok(Some(value)) => {
                if !value.is_empty() {
                    ((*reply).value)((*reply).this, Bytes::lend(&value));
                }
                abi::OK
            }
            Err(error) => {
                ((*reply).error)((*reply).this, &abi::Error::lend(&error));
                abi::FAILED
            }
        }
    }
}

/// Turns a panic into an error, since one that reached the other side would abort the process.
#[inline]
pub(crate) fn guard<T>(who: &str, work: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| panicked(who, payload))
}

#[cold]
fn panicked(who: &str, payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<&str>().copied();
    let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let message = format!("{who} panicked: {}", text.unwrap_or("no message"));
    // Dropping a payload of unknown type could panic again.
    std::mem::forget(payload);
    Error::new(ErrorKind::Backend, message)
}
