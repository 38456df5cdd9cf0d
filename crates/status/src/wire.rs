//! One request and its answer on a connection, each a line of JSON.

use std::io::{self, Read, Write};

use dist_core::flight::{Finding, FlightRecord, Status};
use dist_net::{Stream, attempt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::contact::Card;

pub(crate) const MOST_REQUEST_BYTES: usize = 64 << 20;
pub(crate) const MOST_ANSWER_BYTES: usize = 4 << 30;

/// A rank that has promised a verdict. Of several, all but the least give way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Teller {
    /// Whether it only logs a long wait, which will not do for a rank that has timed out.
    pub(crate) only_warns: bool,
    pub(crate) rank: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Status {
        /// Set if a verdict will follow, so that the rank need not look for one itself.
        teller: Option<Teller>,
    },
    Tell {
        finding: Option<Finding>,
        /// Whether a call has timed out, so that the flight record is wanted.
        has_failed: bool,
    },
    /// Write the flight record to the rank's `flight_dir`, since the job is about to be ended.
    Save,
    Records,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub(crate) neighbours: Vec<Card>,
    /// `None` if it was not asked for, or no world has formed yet.
    pub(crate) status: Option<Status>,
    pub(crate) records: Vec<FlightRecord>,
    /// From whom this rank expects a verdict.
    pub(crate) teller: Option<Teller>,
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

#[derive(Debug)]
pub(crate) struct Line {
    stream: Stream,
    output: Vec<u8>,
    sent: usize,
    input: Vec<u8>,
}

impl Line {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, output: Vec::new(), sent: 0, input: Vec::new() }
    }

    /// How many bytes have moved.
    pub(crate) fn progress(&self) -> usize {
        self.sent + self.input.len()
    }

    pub(crate) fn has_input(&self) -> bool {
        self.input.last() == Some(&b'\n')
    }

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn queue(&mut self, message: Vec<u8>) {
        self.output = message;
        self.output.push(b'\n');
    }

    /// Says whether all is written.
    pub(crate) fn flush(&mut self) -> io::Result<bool> {
        while self.sent < self.output.len() {
            let Some(sent) = attempt(|| self.stream.write(&self.output[self.sent..]))? else {
                return Ok(false);
            };
            self.sent += sent;
        }
        Ok(true)
    }

    /// The other end's message, once it is whole.
    pub(crate) fn read<T: DeserializeOwned>(&mut self, most: usize) -> io::Result<Option<T>> {
        let mut buffer = [0; 16 << 10];
        while !self.has_input() {
            match attempt(|| self.stream.read(&mut buffer))? {
                None => return Ok(None),
                Some(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Some(length) if self.input.len() + length > most => {
                    return Err(io::Error::other(format!(
                        "a message is past the limit of {most} bytes"
                    )));
                }
                Some(length) => self.input.extend_from_slice(&buffer[..length]),
            }
        }
        Ok(Some(serde_json::from_slice(&self.input)?))
    }
}
