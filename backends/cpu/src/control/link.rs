//! One TCP connection, from its handshake on. Nothing here blocks.
//!
//! The dialer opens with its rank (`u32`) and a lane (`u8`). Both go into the purpose of the token
//! handshake, with the group's id and the acceptor's rank, so neither can be forged.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use dist_core::auth::{Credentials, Handshake};
use mio::net::TcpStream;
use socket2::{SockRef, TcpKeepalive};

use super::message::Message;
use crate::net::Lane;
use crate::sys;

const PREAMBLE: usize = 5;
const LANES: [Lane; 3] = [Lane::Control, Lane::Collectives, Lane::Messages];

/// What all links of one rank in one group have in common.
#[derive(Debug)]
pub(super) struct Identity {
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) session: String,
    pub(super) credentials: Credentials,
    pub(super) keepalive: Duration,
}

impl Identity {
    fn purpose(&self, dialer: usize, acceptor: usize, lane: Lane) -> String {
        format!("cpu {} {dialer} {acceptor} {lane:?}", self.session)
    }
}

#[derive(Debug)]
enum Phase {
    Preamble,
    Handshake(Box<Handshake>),
    Open,
}

/// What a link has to report.
#[derive(Debug)]
pub(super) enum Event {
    Opened,
    Message(Message),
    Closed(io::Error),
}

#[derive(Debug)]
pub(super) struct Link {
    pub(super) stream: TcpStream,
    /// Not to be believed of an accepted link until it is open.
    pub(super) peer: usize,
    pub(super) lane: Lane,
    /// For a link that this rank dialled, how many tries came before it.
    pub(super) tries: Option<u32>,
    pub(super) born: Instant,
    phase: Phase,
    /// Whether the other end may already take the link to be open.
    pub(super) has_proved: bool,
    inbound: Vec<u8>,
    outbound: Vec<u8>,
    write_error: Option<io::Error>,
}

impl Link {
    fn new(stream: TcpStream, phase: Phase) -> Self {
        Self {
            stream,
            peer: 0,
            lane: Lane::Control,
            tries: None,
            born: Instant::now(),
            phase,
            has_proved: false,
            inbound: Vec::new(),
            outbound: Vec::new(),
            write_error: None,
        }
    }

    pub(super) fn accepted(stream: TcpStream) -> Self {
        Self::new(stream, Phase::Preamble)
    }

    pub(super) fn dial(
        me: &Identity,
        address: SocketAddr,
        (peer, lane): (usize, Lane),
        tries: u32,
    ) -> io::Result<Self> {
        let purpose = me.purpose(me.rank, peer, lane);
        let (handshake, hello) =
            Handshake::dial(&me.credentials, &purpose).map_err(io::Error::other)?;
        let outbound = [&(me.rank as u32).to_le_bytes()[..], &[lane as u8], &hello].concat();
        let link = Self::new(TcpStream::connect(address)?, Phase::Handshake(Box::new(handshake)));
        let link = Self { peer, lane, tries: Some(tries), outbound, ..link };
        link.configure(me.keepalive)?;
        Ok(link)
    }

    /// The kernel answers keepalive probes, so a rank that is busy or paused is left alone. Data
    /// sockets get none: a receiver may rightly leave one full for hours.
    fn configure(&self, within: Duration) -> io::Result<()> {
        let socket = SockRef::from(&self.stream);
        socket.set_tcp_nodelay(true)?;
        if self.lane == Lane::Control {
            let share = |parts: u32| (within / parts).max(Duration::from_secs(1));
            let probes = TcpKeepalive::new().with_time(share(3)).with_interval(share(10));
            socket.set_tcp_keepalive(&probes)?;
            sys::give_up_after(&socket, within - share(5))?;
        }
        Ok(())
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether whoever connected has yet to prove that it belongs to the group.
    pub(super) fn is_stranger(&self) -> bool {
        self.tries.is_none() && !self.is_open()
    }

    pub(super) fn send(&mut self, bytes: &[u8]) {
        self.outbound.extend_from_slice(bytes);
        self.flush();
    }

    /// A failed write ends nothing: what the peer said before it closed must be read first.
    fn flush(&mut self) {
        while !self.outbound.is_empty() {
            match self.stream.write(&self.outbound) {
                Ok(written) => drop(self.outbound.drain(..written)),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if is_not_ready(&cause) => return,
                Err(cause) => {
                    self.write_error.get_or_insert(cause);
                    self.outbound.clear();
                }
            }
        }
    }

    /// The next thing that has happened. Call it until there is none.
    pub(super) fn next_event(&mut self, me: &Identity) -> Option<Event> {
        self.flush();
        loop {
            match self.step(me) {
                Ok(None) => {}
                Ok(event) => return event,
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if is_not_ready(&cause) && self.write_error.is_none() => return None,
                Err(cause) => return Some(Event::Closed(self.write_error.take().unwrap_or(cause))),
            }
        }
    }

    fn step(&mut self, me: &Identity) -> io::Result<Option<Event>> {
        // Until the link is open, reads are exact: what follows may belong to a data channel.
        let wanted = match &self.phase {
            Phase::Preamble => PREAMBLE,
            Phase::Handshake(handshake) => handshake.wanted(),
            Phase::Open => {
                if let Some((message, len)) = Message::from_frame(&self.inbound).map_err(invalid)? {
                    self.inbound.drain(..len);
                    return Ok(Some(Event::Message(message)));
                }
                usize::MAX
            }
        };
        let mut bytes = [0; 4096];
        let room = (wanted - self.inbound.len()).min(bytes.len());
        match self.stream.read(&mut bytes[..room])? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            read => self.inbound.extend_from_slice(&bytes[..read]),
        }
        if self.inbound.len() < wanted {
            return Ok(None);
        }
        let bytes = std::mem::take(&mut self.inbound);
        let Phase::Handshake(handshake) = &mut self.phase else {
            return self.greet(me, &bytes).map(|()| None);
        };
        let step = handshake.feed(&bytes);
        self.send(&step.send);
        self.has_proved = self.tries.is_some();
        let Some(outcome) = step.outcome else { return Ok(None) };
        outcome.map_err(|refusal| io::Error::new(io::ErrorKind::PermissionDenied, refusal))?;
        self.phase = Phase::Open;
        Ok(Some(Event::Opened))
    }

    fn greet(&mut self, me: &Identity, preamble: &[u8]) -> io::Result<()> {
        let &[a, b, c, d, lane] = preamble else { return Err(invalid("a short preamble")) };
        self.peer = u32::from_le_bytes([a, b, c, d]) as usize;
        self.lane = *LANES.get(usize::from(lane)).ok_or_else(|| invalid("no such lane"))?;
        if self.peer >= me.size || self.peer == me.rank {
            return Err(invalid("no such peer"));
        }
        self.configure(me.keepalive)?;
        let purpose = me.purpose(self.peer, me.rank, self.lane);
        let handshake = Handshake::accept(&me.credentials, &purpose).map_err(io::Error::other)?;
        self.phase = Phase::Handshake(Box::new(handshake));
        Ok(())
    }
}

fn is_not_ready(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::NotConnected)
}

pub(super) fn invalid(problem: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}
