//! One request and its answer on a connection, each a line of JSON.

use std::io::{self, Read, Write};

use dist_core::flight::{Finding, FlightRecord, Status};
use dist_net::{Stream, attempt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::contact::Card;

pub(crate) const MOST_REQUEST_BYTES: usize = 64 << 20;
pub(crate) const MOST_ANSWER_BYTES: usize = 4 << 30;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Status {
        /// Whether a verdict will follow, so that the rank need not look for one itself.
        will_tell: bool,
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

    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(crate) fn queue(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.output = serde_json::to_vec(message)?;
        self.output.push(b'\n');
        Ok(())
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
        while self.input.last() != Some(&b'\n') {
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
