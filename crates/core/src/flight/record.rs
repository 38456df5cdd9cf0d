//! The stored form of a flight record. Fields that version 1 lacks are optional, and times are
//! nanoseconds since 1970 by the rank's own clock.

use std::fmt;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::ops::Not;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::auth::random_id;
use crate::{DType, Error, ErrorKind, OpKind, Process, Result};

pub(super) const VERSION: u32 = 2;

/// One rank's last calls in each of its groups, and all that are pending. `Display` shows the
/// last one of each.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlightRecord {
    pub(super) version: u32,
    pub(super) world: String,
    pub(super) rank: usize,
    pub(super) host: String,
    pub(super) pid: u32,
    /// When the world was formed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) formed: Option<u64>,
    /// When the record was taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) time: Option<u64>,
    pub(super) groups: Vec<GroupRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) forming: Vec<FormingRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct GroupRecord {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) members: Vec<usize>,
    pub(super) failure: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) failure_kind: Option<ErrorKind>,
    /// How many have begun, on the host and on the device.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) collectives: Option<[u64; 2]>,
    /// How many sends and receives have been enqueued with each rank of the group.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) device_messages: Vec<(usize, u64)>,
    pub(super) calls: Vec<CallRecord>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct CallRecord {
    pub(super) operation: OpKind,
    pub(super) sequence: Option<u64>,
    pub(super) dtype: DType,
    pub(super) count: u64,
    pub(super) on_device: bool,
    /// Everything that the ranks must agree on, as text.
    pub(super) call: String,
    pub(super) site: String,
    pub(super) state: State,
    /// The rank in the group of a message's other end, unless it may be any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) peer: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) tag: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) start: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) end: Option<u64>,
    /// Whether it was started, so that the program could go on.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) in_background: bool,
    /// Whether the program waited for such a call when it failed, or does now.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) awaited: bool,
    /// Whether it is pending, and has no deadline.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub(super) endless: bool,
}

/// A call that is making a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct FormingRecord {
    pub(super) operation: String,
    pub(super) name: String,
    pub(super) members: Vec<usize>,
    pub(super) site: String,
    pub(super) start: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Started,
    Done,
    Failed,
    Refused,
}

impl CallRecord {
    /// The `peer` and `tag` of a send or receive. Version 1 has them only in its text.
    pub(super) fn envelope(&self) -> Option<(Option<usize>, u32)> {
        let from_text = || {
            let (rest, tag) = self.call.strip_suffix(')')?.rsplit_once(", tag ")?;
            Some((Some(rest.rsplit_once("group rank ")?.1.parse().ok()?), tag.parse().ok()?))
        };
        self.tag.map(|tag| (self.peer, tag)).or_else(from_text)
    }
}

impl FlightRecord {
    pub(super) fn process(&self) -> Process {
        Process { rank: self.rank, host: self.host.clone(), pid: self.pid }
    }

    /// Writes the record as JSON to `flight-WORLD-rankN.json` in `directory`, for this user alone.
    /// A failure leaves no file, and an earlier record as it was.
    pub fn write(&self, directory: &Path) -> Result<PathBuf> {
        let path = directory.join(format!("flight-{:.12}-rank{}.json", self.world, self.rank));
        let unfinished = path.with_extension(random_id()?);
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
            let bytes = serde_json::to_vec(self)?;
            crate::limits::check_file_size(bytes.len() as u64)?;
            file.write_all(&bytes)?;
            // A network file system may say only now that it is full.
            file.sync_data()?;
            std::fs::rename(&unfinished, &path)
        };
        write().map_err(|cause| {
            let _ = std::fs::remove_file(&unfinished);
            Error::io(format_args!("write the flight record {}", path.display()), cause)
        })?;
        Ok(path)
    }

    /// Reads a file that [`write`](Self::write) made.
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let name = path.display();
        let bytes =
            std::fs::read(path).map_err(|cause| Error::io(format_args!("read {name}"), cause))?;
        let malformed =
            |cause| Error::new(ErrorKind::Protocol, format!("{name} is no flight record: {cause}"));
        let Versioned { version } = serde_json::from_slice(&bytes).map_err(malformed)?;
        if !(1..=VERSION).contains(&version) {
            let message = format!(
                "{name} has format version {version}, and this dist reads up to {VERSION}; use a \
                 newer one"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        serde_json::from_slice(&bytes).map_err(malformed)
    }
}

impl fmt::Display for FlightRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} ({}, pid {})", self.rank, self.host, self.pid)?;
        for group in &self.groups {
            match group.calls.last() {
                Some(call) => write!(f, "\n  group {}: {call}", group.name)?,
                None => write!(f, "\n  group {}: no call yet", group.name)?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state {
            State::Started => "still running",
            State::Done => "done",
            State::Failed => "failed",
            State::Refused => "refused",
        };
        write!(f, "{} at {}, {state}", self.call, self.site)
    }
}
