//! Moves bytes between sockets and the [`Machine`], giving each client short turns.

use std::collections::HashMap;
use std::io::{self, ErrorKind::*, Read, Write};
use std::mem;
use std::net::Shutdown;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token, Waker};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;

use crate::net::{self, IDENTIFY_WITHIN, UNIDENTIFIED_CONNECTIONS, attempt};
use crate::patience::Patience;
use crate::protocol::{ClientId, Machine};

const LISTENER: ClientId = 0;
const WAKER: ClientId = 1;
/// How long a stopping server waits for clients that are no holders.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// How long a connection is safe from being displaced, so that a crowd of ranks is not.
const DISPLACE_AFTER: Duration = Duration::from_secs(1);
const ACCEPTS_PER_TURN: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

struct Connection {
    stream: TcpStream,
    to_identify: Patience,
}

struct Linger {
    for_holders: Patience,
    for_others: Patience,
}

pub(super) struct EventLoop {
    poll: Poll,
    listener: TcpListener,
    machine: Machine,
    keepalive: Duration,
    connections: HashMap<ClientId, Connection>,
    last_id: ClientId,
    /// Who gets a turn next. Readiness is reported once, so whoever made progress stays here.
    ready: Vec<ClientId>,
    /// Connections may be waiting that cannot be accepted yet.
    accept_later: bool,
    accept_failing: bool,
    scratch: Vec<u8>,
}

impl EventLoop {
    pub(super) fn new(
        mut listener: TcpListener,
        machine: Machine,
        keepalive: Duration,
    ) -> io::Result<(Self, Waker)> {
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, Token(LISTENER), Interest::READABLE)?;
        let waker = Waker::new(poll.registry(), Token(WAKER))?;
        let this = Self {
            poll,
            listener,
            machine,
            keepalive,
            connections: HashMap::new(),
            last_id: WAKER,
            ready: Vec::new(),
            accept_later: false,
            accept_failing: false,
            scratch: vec![0; 64 << 10],
        };
        Ok((this, waker))
    }

    pub(super) fn run(mut self, stop: &Receiver<(Duration, Duration)>) -> Result<()> {
        let mut events = Events::with_capacity(1024);
        let mut linger = None;
        loop {
            if let Ok((timeout, grace)) = stop.try_recv() {
                let for_others = Patience::new(timeout.min(grace));
                linger = Some(Linger { for_holders: Patience::new(timeout), for_others });
            }
            let until_exit = linger.as_ref().map(|linger| self.time_to_linger(linger));
            if until_exit == Some(Duration::ZERO) {
                return self.verdict();
            }
            let timers = [
                until_exit,
                self.expel_unidentified(),
                self.accept_later.then_some(ACCEPT_RETRY),
                (!self.ready.is_empty()).then_some(Duration::ZERO),
            ];
            match self.poll.poll(&mut events, timers.into_iter().flatten().min()) {
                Err(cause) if cause.kind() == Interrupted => continue,
                result => result.map_err(|cause| Error::io("serve the store", cause))?,
            }
            let mut turns = mem::take(&mut self.ready);
            turns.extend(events.iter().map(|event| event.token().0));
            turns.extend(mem::take(&mut self.accept_later).then_some(LISTENER));
            turns.sort_unstable();
            turns.dedup();
            for id in turns {
                self.give_turn(id);
            }
            self.ready.extend(self.machine.take_stirred());
        }
    }

    fn time_to_linger(&self, linger: &Linger) -> Duration {
        if self.machine.holders() > 0 {
            linger.for_holders.left()
        } else if self.machine.users() > 0 {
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
        let again = match id {
            WAKER => false,
            LISTENER => (0..ACCEPTS_PER_TURN).all(|_| self.accept()),
            _ => match self.exchange(id) {
                Ok(progressed) if !self.machine.is_finished(id) => progressed,
                _ => return self.close(id),
            },
        };
        self.ready.extend(again.then_some(id));
    }

    /// One read and one write at most. Says whether either made progress.
    fn exchange(&mut self, id: ClientId) -> io::Result<bool> {
        let Some(Connection { stream, .. }) = self.connections.get_mut(&id) else {
            return Ok(false);
        };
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
        if let output @ [_, ..] = self.machine.output(id)
            && let Some(length) = attempt(|| stream.write(output))?
        {
            progressed = true;
            self.machine.sent(id, length);
        }
        Ok(progressed)
    }

    /// Says whether more connections may be waiting.
    fn accept(&mut self) -> bool {
        let crowded = self.machine.unidentified().len() >= UNIDENTIFIED_CONNECTIONS;
        let oldest = self.oldest_unidentified().filter(|_| crowded);
        if oldest.is_some_and(|(_, to_identify)| to_identify.spent() < DISPLACE_AFTER) {
            self.accept_later = true;
            return false;
        }
        let (mut stream, peer) = match attempt(|| self.listener.accept()) {
            Ok(accepted) => {
                self.accept_failing = false;
                let Some(accepted) = accepted else { return false };
                accepted
            }
            Err(cause) if cause.kind() == ConnectionAborted => return true,
            Err(cause) => return self.recover_from(&cause),
        };
        if let Some((oldest, _)) = oldest {
            self.close(oldest);
        }
        self.last_id += 1;
        let id = self.last_id;
        let interest = Interest::READABLE | Interest::WRITABLE;
        let prepared = net::tune(SockRef::from(&stream), self.keepalive)
            .and_then(|()| self.poll.registry().register(&mut stream, Token(id), interest));
        if prepared.is_ok() {
            let to_identify = Patience::new(IDENTIFY_WITHIN);
            self.connections.insert(id, Connection { stream, to_identify });
            self.machine.open(id, net::is_loopback(peer.ip()));
        }
        true
    }

    /// Says whether to try accepting again at once.
    fn recover_from(&mut self, cause: &io::Error) -> bool {
        if Errno::from_io_error(cause) == Some(Errno::MFILE) {
            // The usual soft limit of 1,024 files would cap the size of a job.
            let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
            let raised = Rlimit { current: maximum, maximum };
            if current != maximum && setrlimit(Resource::Nofile, raised).is_ok() {
                return true;
            }
        }
        if !mem::replace(&mut self.accept_failing, true) {
            tracing::warn!("the store cannot accept connections: {cause}; see `ulimit -n`");
        }
        self.accept_later = true;
        false
    }

    /// Closes connections that are too slow, and says when the next one is due.
    fn expel_unidentified(&mut self) -> Option<Duration> {
        loop {
            let (oldest, to_identify) = self.oldest_unidentified()?;
            if !to_identify.is_over() {
                return Some(to_identify.left());
            }
            self.close(oldest);
        }
    }

    fn oldest_unidentified(&self) -> Option<(ClientId, Patience)> {
        let oldest = *self.machine.unidentified().first()?;
        Some((oldest, self.connections.get(&oldest)?.to_identify))
    }

    fn close(&mut self, id: ClientId) {
        self.machine.close(id);
        self.connections.remove(&id);
    }
}

impl Drop for EventLoop {
    /// A child process that is being started holds a copy of the listener until it calls exec.
    /// Shutting the socket down frees the port regardless.
    fn drop(&mut self) {
        _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}
