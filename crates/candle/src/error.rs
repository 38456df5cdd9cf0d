//! An error that `?` takes in functions with candle's `Result` and in those with ours.

use std::fmt;
use std::ops::Deref;

use dist_core::ErrorKind;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A [`dist_core::Error`] that also converts to candle's. Candle's own failures are of the kind
/// [`Backend`](ErrorKind::Backend).
#[derive(Clone, PartialEq, Eq)]
pub struct Error(dist_core::Error);

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(dist_core::Error::new(kind, message))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Says that this is why `call` was not made.
    pub(crate) fn refusing(self, call: &str, group: &dist_core::Group) -> Self {
        let message = format!("{call} refused: {}", self.message());
        Self(dist_core::Error::new(self.kind(), message).with_group(group.name()))
    }

    /// Ends `group`, whose other ranks are in the middle of a call that this one cannot finish.
    pub(crate) fn ending(self, group: &dist_core::Group) -> Self {
        group.abort(self.message());
        self
    }
}

impl Deref for Error {
    type Target = dist_core::Error;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl From<dist_core::Error> for Error {
    fn from(error: dist_core::Error) -> Self {
        Self(error)
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        Self::new(ErrorKind::Backend, format!("candle failed: {error}"))
    }
}

impl From<Error> for dist_core::Error {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::wrap(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

impl std::error::Error for Error {}
