//! Moves bytes between sockets and the [`Machine`], giving each client short turns.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::mem;
use std::net::Ipv4Addr;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use dist_net::{Acceptor, Connection, Deadline, Keepalive, Stream, attempt};
use mio::{Events, Interest, Poll, Token, Waker};

use crate::protocol::{ClientId, Machine};

const ACCEPTOR: ClientId = 0;
const WAKER: ClientId = 1;

/// How long a stopping server goes on serving.
pub(super) struct Linger {
    pub(super) for_holders: Deadline,
    pub(super) for_others: Deadline,
}

pub(super) struct EventLoop {
    poll: Poll,
    acceptor: Acceptor,
    machine: Machine,
    keepalive: Keepalive,
    next_check: Deadline,
    streams: HashMap<ClientId, Stream>,
    last_id: ClientId,
    /// Who gets a turn next. Readiness is reported once, so whoever made progress stays here.
    ready: Vec<ClientId>,
    scratch: Vec<u8>,
}

impl EventLoop {
    pub(super) fn new(
        acceptor: Acceptor,
        machine: Machine,
        keepalive: Keepalive,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        acceptor.register(poll.registry(), Token(ACCEPTOR))?;
        let waker = Waker::new(poll.registry(), Token(WAKER))?;
        let this = Self {
            poll,
            acceptor,
            machine,
            keepalive,
            next_check: Deadline::after(Duration::ZERO),
            streams: HashMap::new(),
            last_id: WAKER,
            ready: Vec::new(),
            scratch: vec![0; 64 << 10],
        };
        Ok((this, waker))
    }

    pub(super) fn run(mut self, stop: &Receiver<Linger>) -> Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut linger = None;
        loop {
            linger = linger.or_else(|| stop.try_recv().ok());
            let until_exit = linger.as_ref().map(|linger| self.time_to_linger(linger));
            if until_exit == Some(Duration::ZERO) {
                return self.verdict();
            }
            let timers = [
                until_exit,
                self.acceptor.next_timeout(),
                (!self.streams.is_empty()).then(|| self.next_check.left()),
                (!self.ready.is_empty()).then_some(Duration::ZERO),
            ];
            match self.poll.poll(&mut events, timers.into_iter().flatten().min()) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                result => result.map_err(|cause| Error::io("serve the store", cause))?,
            }
            let mut turns = mem::take(&mut self.ready);
            turns.extend(events.iter().map(|event| event.token().0));
            turns.extend(self.acceptor.is_due().then_some(ACCEPTOR));
            turns.sort_unstable();
            turns.dedup();
            turns.into_iter().for_each(|id| self.give_turn(id));
            self.close_unreachable();
            self.ready.extend(self.machine.take_ready());
        }
    }

    fn time_to_linger(&self, linger: &Linger) -> Duration {
        if self.machine.holders() > 0 {
            linger.for_holders.left()
        } else if !self.streams.is_empty() {
            linger.for_others.left()
        } else {
            Duration::ZERO
        }
    }

    fn verdict(&self) -> Result<()> {
        match self.machine.holders() {
            0 => Ok(()),
            holders => {
                let message = format!("the store stopped while {holders} client(s) still held it");
                Err(Error::new(ErrorKind::Timeout, message))
            }
        }
    }

    fn give_turn(&mut self, id: ClientId) {
        if id == ACCEPTOR {
            return self.acceptor.accept().into_iter().flatten().for_each(|it| self.open(it));
        }
        match self.exchange(id) {
            Ok(again) if !self.machine.is_finished(id) => self.ready.extend(again.then_some(id)),
            _ => self.close(id),
        }
    }

    /// One read and one write at most. Says whether either made progress.
    fn exchange(&mut self, id: ClientId) -> io::Result<bool> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(false) };
        let mut progressed = false;
        if self.machine.wants_input(id)
            && let Some(length) = attempt(|| stream.read(&mut self.scratch))?
        {
            progressed = true;
            match length {
                0 => self.machine.end_of_input(id),
                _ => self.machine.receive(id, &self.scratch[..length]),
            }
        }
        // A failed write only drops the reply: the requests of a client that has gone still count.
        if let output @ [_, ..] = self.machine.output(id)
            && let Some(length) = attempt(|| stream.write(output)).unwrap_or(Some(output.len()))
        {
            progressed = true;
            self.machine.sent(id, length);
        }
        Ok(progressed)
    }

    fn open(&mut self, connection: Connection) {
        let is_local = !connection.leaves_host();
        let Connection { mut stream, peer, foreign, .. } = connection;
        self.last_id += 1;
        let (id, interest) = (self.last_id, Interest::READABLE | Interest::WRITABLE);
        if self.poll.registry().register(&mut stream, Token(id), interest).is_ok() {
            let ip = peer.ip().to_canonical();
            // The launcher that hosts the store dials loopback, and its workers the host's name.
            let host = if is_local { Ipv4Addr::LOCALHOST.into() } else { ip };
            match foreign {
                None => self.machine.open_member(id, host),
                Some(opening) => self.machine.open_guest(id, host, ip.is_loopback(), &opening),
            }
            self.streams.insert(id, stream);
            self.ready.push(id);
        }
    }

    fn close_unreachable(&mut self) {
        if self.next_check.is_over() {
            self.next_check = Deadline::after(self.keepalive.check_interval());
            let cut = self.streams.extract_if(|_, stream| self.keepalive.check(stream).is_err());
            cut.for_each(|(id, _)| self.machine.close(id));
        }
    }

    fn close(&mut self, id: ClientId) {
        self.machine.close(id);
        self.streams.remove(&id);
    }
}
