//! The one error type of every `dist` crate that communicates.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call was refused. The group stays usable, unless other ranks did make that collective.
    InvalidArgument,
    /// The environment or the settings are wrong or incomplete.
    Config,
    /// The backend cannot do this. The call was refused, as for `InvalidArgument`.
    Unsupported,
    /// A backend, library, device or server cannot be used here.
    Unavailable,
    /// A deadline passed.
    Timeout,
    /// A peer died, left or cannot be reached.
    PeerLost,
    /// Ranks disagree: on a call, on a setting, or on who they are.
    Mismatch,
    /// Someone called `abort`.
    Aborted,
    /// The other side belongs to another job, or a token was not proved.
    Unauthorized,
    /// A stated limit was passed.
    LimitExceeded,
    /// The other side sent bytes that make no sense.
    Protocol,
    /// The operating system refused something.
    Io,
    /// A vendor library or plugin failed; see [`Error::vendor_code`].
    Backend,
    /// The user's code failed or panicked in another process or thread.
    Remote,
}

/// A failure, with as much as is known of where it happened and whose fault it is.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    group: Option<String>,
    operation: Option<String>,
    sequence: Option<u64>,
    peer: Option<usize>,
    reporter: Option<usize>,
    vendor_code: Option<i64>,
}

impl Error {
    /// An error whose message names the cause and, where there is one, the fix.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            group: None,
            operation: None,
            sequence: None,
            peer: None,
            reporter: None,
            vendor_code: None,
        }))
    }

    /// An [`ErrorKind::Io`] error that reads "cannot `action`: `cause`".
    pub fn io(action: impl fmt::Display, cause: impl Into<std::io::Error>) -> Self {
        Self::new(
            ErrorKind::Io,
            format!("cannot {action}: {}", crate::limits::describe(&cause.into())),
        )
    }

    /// Records the global rank at fault. The message should name it too.
    #[must_use]
    pub fn with_peer(mut self, global_rank: usize) -> Self {
        self.0.peer = Some(global_rank);
        self
    }

    pub(crate) fn with_message(mut self, message: String) -> Self {
        self.0.message = message;
        self
    }

    /// Records a vendor library's own result code.
    #[must_use]
    pub fn with_vendor_code(mut self, code: i64) -> Self {
        self.0.vendor_code = Some(code);
        self
    }

    /// Records the group in which the failure was seen.
    #[must_use]
    pub fn with_group(mut self, name: impl Into<String>) -> Self {
        self.0.group = Some(name.into());
        self
    }

    /// Records the call during which the failure was seen.
    #[must_use]
    pub fn with_call(mut self, operation: impl Into<String>, sequence: Option<u64>) -> Self {
        self.0.operation = Some(operation.into());
        self.0.sequence = sequence;
        self
    }

    /// Records that this is another rank's error, passed on. The first such rank stands, and an
    /// abort says by itself whose it is.
    #[must_use]
    pub fn reported_by(mut self, global_rank: usize) -> Self {
        if self.kind() != ErrorKind::Aborted || self.peer().is_none() {
            self.0.reporter.get_or_insert(global_rank);
        }
        self
    }

    /// Whether a backend that returns this from a call has sent nothing.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.kind(), ErrorKind::Unsupported | ErrorKind::InvalidArgument)
            && self.reporter().is_none()
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause, without the call and the group that `Display` adds.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The group in which the failure was seen.
    pub fn group(&self) -> Option<&str> {
        self.0.group.as_deref()
    }

    /// The operation that failed, such as `all_reduce`.
    pub fn operation(&self) -> Option<&str> {
        self.0.operation.as_deref()
    }

    /// The number of the collective that failed, counted from 1 in each group.
    pub fn sequence(&self) -> Option<u64> {
        self.0.sequence
    }

    /// The global rank at fault, if one can be named.
    pub fn peer(&self) -> Option<usize> {
        self.0.peer
    }

    /// The global rank whose error this was, if it was passed on. The call is then that rank's too.
    pub fn reporter(&self) -> Option<usize> {
        self.0.reporter
    }

    /// NCCL's, MPI's or a plugin's own result code.
    pub fn vendor_code(&self) -> Option<i64> {
        self.0.vendor_code
    }
}

impl fmt::Display for Error {
    /// The call and the group end the message's first line; further lines hold details.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = self.message();
        let (headline, details) = message.split_at(message.find('\n').unwrap_or(message.len()));
        let parts = [
            self.reporter().map(|reporter| format!("rank {reporter} reports: ")),
            Some(headline.to_owned()),
            self.operation().map(|operation| format!(" during {operation}")),
            self.sequence().map(|sequence| format!(" #{sequence}")),
            self.group().map(|group| format!(" on group {group}")),
            Some(details.to_owned()),
        ];
        // One write: ranks fail together and share standard error, which has no buffer.
        f.write_str(&String::from_iter(parts.into_iter().flatten()))
    }
}

/// Readable, because this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}: {self}", self.kind()))
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::{Error, ErrorKind};

    struct Writes(Vec<String>);

    impl Write for Writes {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.push(text.into());
            Ok(())
        }
    }

    #[test]
    fn an_error_is_printed_in_one_write() {
        let error = Error::new(ErrorKind::PeerLost, "rank 2 died\nmore");
        let error = error.reported_by(1).with_call("barrier", Some(7)).with_group("tp");
        let mut writes = Writes(Vec::new());
        write!(writes, "{error}{error:?}").unwrap();
        let text = "rank 1 reports: rank 2 died during barrier #7 on group tp\nmore";
        assert_eq!(writes.0, [text.to_owned(), format!("PeerLost: {text}")]);
    }
}
