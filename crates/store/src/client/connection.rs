//! One connection's requests, in our dialect or in PyTorch's.
//!
//! An `io::Error` means that the connection is beyond use. An inner error is a refusal.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::time::Duration;

use dist_core::Result;
use dist_net::{Deadline, Keepalive, Stream, attempt};
use mio::Interest;

use crate::limits::{self, VALUE_BYTES};
use crate::protocol::wire::{self, Instance, op, put_bytes, put_count, status};
use crate::{not_a_counter, parse_counter};

/// A stream on which all reads and writes share one deadline, and fail with `WouldBlock` at it.
struct Timed {
    stream: Stream,
    keepalive: Keepalive,
    deadline: Deadline,
}

impl Timed {
    /// Tries before it waits: a process that was itself paused past its deadline still takes an
    /// answer that has come.
    fn when<T>(
        &mut self,
        ready: Interest,
        mut run: impl FnMut(&mut Stream) -> io::Result<T>,
    ) -> io::Result<T> {
        loop {
            match attempt(|| run(&mut self.stream))? {
                Some(result) => return Ok(result),
                None => self.keepalive.wait(&self.stream, ready, self.deadline)?,
            }
        }
    }
}

impl Drop for Timed {
    /// Closing is not enough while a child process that is being started shares the socket.
    fn drop(&mut self) {
        _ = self.stream.shutdown(Shutdown::Both);
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.when(Interest::READABLE, |stream| stream.read(buffer))
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.when(Interest::WRITABLE, |stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct Connection {
    reader: BufReader<Timed>,
    /// `None` for PyTorch's server.
    pub(super) instance: Option<Instance>,
    answer_within: Duration,
}

/// A request about one key, which gets the leading slash that PyTorch's client gives it.
fn request(opcode: u8, key: &str, values: &[&[u8]]) -> Vec<u8> {
    let mut bytes = vec![opcode];
    if matches!(opcode, op::CHECK | op::WAIT) {
        put_count(&mut bytes, 1);
    }
    put_bytes(&mut bytes, format!("/{key}").as_bytes());
    values.iter().for_each(|value| put_bytes(&mut bytes, value));
    bytes
}

fn nonsense() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "its answer makes no sense")
}

impl Connection {
    pub(super) fn new(
        stream: Stream,
        keepalive: Keepalive,
        answer_within: Duration,
        deadline: Deadline,
    ) -> Self {
        let reader = BufReader::new(Timed { stream, keepalive, deadline });
        Self { reader, instance: None, answer_within }
    }

    /// The local address and the server's.
    pub(super) fn ends(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        let stream = &self.reader.get_ref().stream;
        Ok((stream.local_addr()?, stream.peer_addr()?))
    }

    pub(super) fn set(&mut self, key: &str, value: &[u8]) -> io::Result<Result<()>> {
        let mut bytes = request(op::SET, key, &[value]);
        if self.is_pytorch() {
            // PyTorch acknowledges nothing, but it answers in order.
            bytes.extend_from_slice(&wire::HELLO_PING);
            self.send(&bytes)?;
            return self.expect(wire::HELLO).map(Ok);
        }
        self.send(&bytes)?;
        Ok(self.status(key)?.map(drop))
    }

    pub(super) fn try_get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        if self.is_pytorch() {
            return Ok(self.try_get_from_pytorch(&[key])?.remove(0));
        }
        self.send(&request(op::GET, key, &[]))?;
        self.optional_value(key)?.map_err(|_| nonsense())
    }

    /// In two round trips. Without libuv, PyTorch's `MULTI_GET` hangs up on an absent key.
    fn try_get_from_pytorch(
        &mut self,
        keys: &[impl AsRef<str>],
    ) -> io::Result<Vec<Option<Vec<u8>>>> {
        const NO_VALUE: &[u8] = b"\xd1dist: a value that no key has\xd1";
        let keys = || keys.iter().map(AsRef::as_ref);
        self.send(&Vec::from_iter(keys().flat_map(|key| request(op::CHECK, key, &[]))))?;
        let exist = keys().map(|_| Ok(self.array()? == [wire::ALL_EXIST]));
        let exist = exist.collect::<io::Result<Vec<_>>>()?;
        // A key may be gone by now, and GET would pass that off as an empty value. A failing
        // COMPARE_SET tells the two apart. It cannot come first, for on an absent key it wakes
        // other clients' waits.
        let present = keys().zip(&exist).filter(|(_, exists)| **exists);
        let reads =
            present.flat_map(|(key, _)| request(op::COMPARE_SET, key, &[NO_VALUE, NO_VALUE]));
        self.send(&Vec::from_iter(reads))?;
        let value = |exists: bool| {
            Ok(exists.then(|| self.value()).transpose()?.filter(|it| it != NO_VALUE))
        };
        exist.into_iter().map(value).collect()
    }

    /// Says whether the key came to exist in time.
    pub(super) fn wait(&mut self, key: &str, deadline: Deadline) -> io::Result<bool> {
        self.send(&request(op::WAIT, key, &[]))?;
        self.reader.get_mut().deadline = deadline;
        match self.reader.fill_buf() {
            Ok(_) => return self.expect([wire::WAIT_OVER]).map(|()| true),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {}
            Err(cause) => return Err(cause),
        }
        self.send(&[op::CANCEL_WAIT])?;
        match self.array()? {
            [wire::WAIT_CANCELLED] => Ok(false),
            [wire::WAIT_OVER] => self.expect([wire::WAIT_CANCELLED]).map(|()| true),
            _ => Err(nonsense()),
        }
    }

    pub(super) fn add(&mut self, key: &str, delta: i64) -> io::Result<Result<i64>> {
        // PyTorch would close the connection, which looks like a lost server.
        if self.is_pytorch() && self.try_get(key)?.is_some_and(|v| parse_counter(&v).is_none()) {
            return Ok(Err(not_a_counter(key)));
        }
        self.send(&[&request(op::ADD, key, &[])[..], &delta.to_le_bytes()].concat())?;
        if !self.is_pytorch()
            && let Err(refusal) = self.status(key)?
        {
            return Ok(Err(refusal));
        }
        self.integer().map(Ok)
    }

    pub(super) fn compare_set(
        &mut self,
        key: &str,
        expected: &[u8],
        desired: &[u8],
    ) -> io::Result<Result<Option<Vec<u8>>>> {
        // PyTorch echoes `expected` for an absent key, which here could not be told from success.
        if expected == desired && !expected.is_empty() {
            return self.try_get(key).map(Ok);
        }
        self.send(&request(op::COMPARE_SET, key, &[expected, desired]))?;
        if self.is_pytorch() {
            return Ok(Ok(Some(self.value()?).filter(|now| now != expected || now.is_empty())));
        }
        self.optional_value(key)
    }

    pub(super) fn delete(&mut self, key: &str) -> io::Result<bool> {
        self.send(&request(op::DELETE, key, &[]))?;
        Ok(self.integer()? == 1)
    }

    /// The values of the first of `keys`: at least one, and all that fit in a reply.
    pub(super) fn multi_get(&mut self, keys: &[String]) -> io::Result<Vec<Vec<u8>>> {
        if self.is_pytorch() {
            let values = self.try_get_from_pytorch(keys)?;
            return Ok(values.into_iter().map(Option::unwrap_or_default).collect());
        }
        let mut bytes = vec![op::MULTI_GET];
        put_count(&mut bytes, keys.len());
        keys.iter().for_each(|key| put_bytes(&mut bytes, format!("/{key}").as_bytes()));
        self.send(&bytes)?;
        let count = self.integer()? as usize;
        if !(1..=keys.len()).contains(&count) {
            return Err(nonsense());
        }
        (0..count).map(|_| self.value()).collect()
    }

    /// Sends all requests before it reads a reply. `MULTI_SET` could not delete.
    pub(super) fn multi_write(
        &mut self,
        changes: &[(String, Option<Vec<u8>>)],
    ) -> io::Result<Result<()>> {
        let requests = changes.iter().map(|(key, value)| match value {
            Some(value) => request(op::SET, key, &[value]),
            None => request(op::DELETE, key, &[]),
        });
        self.send(&Vec::from_iter(requests.chain([wire::HELLO_PING.to_vec()])).concat())?;
        let mut outcome = Ok(());
        for (key, value) in changes {
            match value {
                Some(_) if self.is_pytorch() => {}
                Some(_) => outcome = outcome.and(self.status(key)?.map(drop)),
                None => _ = self.integer()?,
            }
        }
        self.expect(wire::HELLO).map(|()| outcome)
    }

    pub(super) fn lease(&mut self, key: &str, value: &[u8]) -> io::Result<Result<Option<Vec<u8>>>> {
        self.send(&request(op::LEASE, key, &[value]))?;
        self.optional_value(key)
    }

    pub(super) fn announce(&mut self) -> io::Result<()> {
        let mut bytes = vec![op::ADD];
        put_bytes(&mut bytes, b"init/");
        bytes.extend_from_slice(&1_i64.to_le_bytes());
        self.send(&bytes)?;
        self.integer().map(drop)
    }

    /// One of our own requests that has no fields.
    pub(super) fn command(&mut self, opcode: u8) -> io::Result<()> {
        self.send(&[opcode])?;
        self.expect([status::OK])
    }

    fn is_pytorch(&self) -> bool {
        self.instance.is_none()
    }

    fn send(&mut self, request: &[u8]) -> io::Result<()> {
        self.reader.get_mut().deadline = Deadline::after(self.answer_within);
        self.reader.get_mut().write_all(request)
    }

    /// Whether the key exists, or why the request was refused.
    fn status(&mut self, key: &str) -> io::Result<Result<bool>> {
        match self.array()? {
            [status::OK] => Ok(Ok(true)),
            [status::ABSENT] => Ok(Ok(false)),
            [status::FULL] => Ok(Err(limits::full(key))),
            [status::NOT_A_NUMBER] => Ok(Err(not_a_counter(key))),
            _ => Err(nonsense()),
        }
    }

    fn optional_value(&mut self, key: &str) -> io::Result<Result<Option<Vec<u8>>>> {
        match self.status(key)? {
            Ok(true) => Ok(Ok(Some(self.value()?))),
            other => Ok(other.map(|_| None)),
        }
    }

    fn value(&mut self) -> io::Result<Vec<u8>> {
        let length = u64::from_le_bytes(self.array()?);
        if length > VALUE_BYTES as u64 {
            return Err(nonsense());
        }
        let mut value = Vec::new();
        if self.reader.by_ref().take(length).read_to_end(&mut value)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(value)
    }

    fn integer(&mut self) -> io::Result<i64> {
        self.array().map(i64::from_le_bytes)
    }

    fn expect<const N: usize>(&mut self, reply: [u8; N]) -> io::Result<()> {
        if self.array()? == reply { Ok(()) } else { Err(nonsense()) }
    }

    pub(super) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
