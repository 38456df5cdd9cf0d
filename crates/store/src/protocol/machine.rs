//! The server as a state machine: bytes in, bytes out.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use dist_core::auth::Handshake;

use super::execute::Call;
use super::space::Space;
use super::wire::{self, Decoder, Instance, Request, Stop, status};
use super::{ClientId, Refusal};
use crate::ServerOptions;
use crate::limits::{MESSAGE_BYTES, PYTORCH_CONNECTIONS};

/// A client with this much unread output has no further request run.
const BACKLOG: usize = 64 << 10;

#[derive(Debug)]
enum Stage {
    Opened,
    Validated,
    Proving(Box<Handshake>),
    Member,
    Guest,
}

#[derive(Debug)]
struct Client {
    stage: Stage,
    loopback: bool,
    decoder: Decoder,
    input: Vec<u8>,
    output: Vec<u8>,
    sent: usize,
    /// Takes no more input, and is to be closed once its output is sent.
    ending: bool,
    /// This client's part of the machine's `buffered`: whether as a guest, and how much.
    charged: (bool, usize),
}

impl Client {
    fn is_guest(&self) -> bool {
        matches!(self.stage, Stage::Guest)
    }

    fn wants_input(&self) -> bool {
        !self.ending && self.output.len() < BACKLOG
    }
}

#[derive(Debug)]
pub(crate) struct Machine {
    options: ServerOptions,
    instance: Instance,
    clients: HashMap<ClientId, Client>,
    /// The job's keys, then those of guests if a token keeps them apart.
    spaces: [Space; 2],
    /// Bytes in large unfinished requests and unread replies, of members and of guests.
    buffered: [usize; 2],
    unidentified: BTreeSet<ClientId>,
    guests: BTreeSet<ClientId>,
    holders: BTreeSet<ClientId>,
    stirred: Vec<ClientId>,
    warned_of_remote_guest: bool,
}

impl Machine {
    pub(crate) fn new(options: &ServerOptions, instance: Instance) -> Self {
        Self {
            options: options.clone(),
            instance,
            clients: HashMap::new(),
            spaces: [Space::new(options.capacity_bytes), Space::new(options.capacity_bytes)],
            buffered: [0; 2],
            unidentified: BTreeSet::new(),
            guests: BTreeSet::new(),
            holders: BTreeSet::new(),
            stirred: Vec::new(),
            warned_of_remote_guest: false,
        }
    }

    pub(crate) fn open(&mut self, id: ClientId, loopback: bool) {
        let client = Client {
            stage: Stage::Opened,
            loopback,
            decoder: Decoder::default(),
            input: Vec::new(),
            output: Vec::new(),
            sent: 0,
            ending: false,
            charged: (false, 0),
        };
        self.clients.insert(id, client);
        self.unidentified.insert(id);
    }

    pub(crate) fn close(&mut self, id: ClientId) {
        let Some(client) = self.clients.remove(&id) else { return };
        self.buffered[usize::from(client.charged.0)] -= client.charged.1;
        self.spaces.iter_mut().for_each(|space| space.forget(id));
        for set in [&mut self.unidentified, &mut self.guests, &mut self.holders] {
            set.remove(&id);
        }
    }

    /// Takes bytes from a client that [wants input](Self::wants_input), and runs its requests.
    pub(crate) fn receive(&mut self, id: ClientId, bytes: &[u8]) {
        let Some(mut client) = self.clients.remove(&id) else { return };
        let mut input = mem::take(&mut client.input);
        input.extend_from_slice(bytes);
        let mut used = 0;
        while client.wants_input() && used < input.len() {
            match self.step(id, &mut client, &input[used..]) {
                Ok(length) => used += length,
                Err(Stop::Incomplete) => break,
                Err(Stop::Refused(reason)) => {
                    self.log_refusal(&client, reason);
                    client.ending = true;
                }
            }
            self.tell_woken(id, &mut client);
        }
        if !client.ending {
            // A fresh copy of the rest, so that a large request's buffer is given back.
            client.input = if used == 0 { input } else { input[used..].to_vec() };
        }
        self.charge_buffers(&mut client);
        self.clients.insert(id, client);
    }

    /// The client will send no more, but may still read.
    pub(crate) fn end_of_input(&mut self, id: ClientId) {
        if let Some(client) = self.clients.get_mut(&id) {
            client.ending = true;
        }
    }

    pub(crate) fn wants_input(&self, id: ClientId) -> bool {
        self.clients.get(&id).is_some_and(Client::wants_input)
    }

    pub(crate) fn output(&self, id: ClientId) -> &[u8] {
        self.clients.get(&id).map_or(&[], |client| &client.output[client.sent..])
    }

    /// Notes that output was sent, and runs the requests that were held back for it.
    pub(crate) fn sent(&mut self, id: ClientId, bytes: usize) {
        let Some(client) = self.clients.get_mut(&id) else { return };
        client.sent += bytes;
        if client.sent == client.output.len() {
            (client.output, client.sent) = (Vec::new(), 0);
            self.receive(id, &[]);
        }
    }

    /// Whether all that is left to do for this client is to close it.
    pub(crate) fn is_finished(&self, id: ClientId) -> bool {
        self.clients.get(&id).is_none_or(|client| client.ending && client.output.is_empty())
    }

    /// Clients that another's request gave output or finished.
    pub(crate) fn take_stirred(&mut self) -> Vec<ClientId> {
        mem::take(&mut self.stirred)
    }

    /// Clients that are neither members nor guests yet, oldest first.
    pub(crate) fn unidentified(&self) -> &BTreeSet<ClientId> {
        &self.unidentified
    }

    pub(crate) fn holders(&self) -> usize {
        self.holders.len()
    }

    /// Members and guests.
    pub(crate) fn users(&self) -> usize {
        self.clients.len() - self.unidentified.len()
    }

    fn is_protected(&self) -> bool {
        self.options.credentials.token.is_some()
    }

    /// Handles the start of `input`, and says how many bytes that took.
    fn step(&mut self, id: ClientId, client: &mut Client, input: &[u8]) -> Result<usize, Stop> {
        match &mut client.stage {
            Stage::Opened if starts_with(input, &wire::VALIDATE)? => {
                client.stage = Stage::Validated;
                Ok(wire::VALIDATE.len())
            }
            Stage::Opened => Err(Stop::Refused("not a store client")),
            Stage::Validated if starts_with(input, &wire::HELLO_PING)? => {
                let handshake = Handshake::accept(&self.options.credentials, wire::PURPOSE)
                    .map_err(|_| Stop::Refused("no random bytes for a challenge"))?;
                client.stage = Stage::Proving(Box::new(handshake));
                client.output.extend_from_slice(&wire::WELCOME);
                Ok(wire::HELLO_PING.len())
            }
            Stage::Validated => {
                self.admit_guest(id, client.loopback).map_err(Stop::Refused)?;
                client.stage = Stage::Guest;
                Ok(0)
            }
            Stage::Proving(handshake) => {
                let bytes = input.get(..handshake.wanted()).ok_or(Stop::Incomplete)?;
                let step = handshake.feed(bytes);
                client.output.extend_from_slice(&step.send);
                if let Some(outcome) = step.outcome {
                    outcome.map_err(|_| Stop::Refused("not of this job"))?;
                    client.output.extend_from_slice(&self.instance);
                    client.stage = Stage::Member;
                    self.unidentified.remove(&id);
                }
                Ok(bytes.len())
            }
            Stage::Member | Stage::Guest => {
                let (request, length) = client.decoder.decode(input)?;
                self.serve(id, client, request).map_err(Stop::Refused)?;
                Ok(length)
            }
        }
    }

    fn admit_guest(&mut self, id: ClientId, loopback: bool) -> Result<(), Refusal> {
        if self.is_protected() && !loopback && !self.options.admit_remote_pytorch {
            if !mem::replace(&mut self.warned_of_remote_guest, true) {
                tracing::warn!(
                    "the store refused a PyTorch client from beyond loopback: it cannot prove the \
                     job's token, and such clients are admitted only on request"
                );
            }
            return Err("a PyTorch client from beyond loopback");
        }
        if self.is_protected() && self.guests.len() >= PYTORCH_CONNECTIONS {
            return Err("too many PyTorch clients");
        }
        self.unidentified.remove(&id);
        self.guests.insert(id);
        Ok(())
    }

    fn serve(
        &mut self,
        id: ClientId,
        client: &mut Client,
        request: Request<'_>,
    ) -> Result<(), Refusal> {
        let guest = client.is_guest();
        match request {
            Request::Hold if !guest => {
                self.holders.insert(id);
            }
            Request::ClearGuests if !guest => self.clear_guests(),
            request => {
                let space = &mut self.spaces[usize::from(guest && self.is_protected())];
                return Call { client: id, guest, space, out: &mut client.output }.execute(request);
            }
        }
        client.output.push(status::OK);
        Ok(())
    }

    /// Guests are closed too, or a dead worker's last writes could land after the clearing.
    fn clear_guests(&mut self) {
        for guest in mem::take(&mut self.guests) {
            self.close(guest);
            self.stirred.push(guest);
        }
        self.spaces.iter_mut().for_each(Space::clear_guest_keys);
    }

    fn tell_woken(&mut self, current_id: ClientId, current: &mut Client) {
        for id in self.spaces.iter_mut().flat_map(|space| space.woken.drain(..)) {
            if id == current_id {
                current.output.push(wire::WAIT_OVER);
            } else if let Some(client) = self.clients.get_mut(&id) {
                client.output.push(wire::WAIT_OVER);
                self.stirred.push(id);
            }
        }
    }

    /// Drops a client whose large buffers would take its side over the limit. The sides are
    /// counted apart so that guests cannot crowd out members.
    fn charge_buffers(&mut self, client: &mut Client) {
        self.buffered[usize::from(client.charged.0)] -= client.charged.1;
        let side = &mut self.buffered[usize::from(client.is_guest())];
        let bytes = (client.input.len() + client.output.len()).saturating_sub(BACKLOG);
        if *side + bytes <= self.options.capacity_bytes.max(2 * MESSAGE_BYTES) {
            *side += bytes;
            client.charged = (client.is_guest(), bytes);
            return;
        }
        self.log_refusal(client, "too much data in transit");
        (client.input, client.output, client.sent) = (Vec::new(), Vec::new(), 0);
        (client.ending, client.charged) = (true, (false, 0));
    }

    /// Only those who were let in can cause a warning, so strangers cannot flood the log.
    fn log_refusal(&self, client: &Client, reason: Refusal) {
        if matches!(client.stage, Stage::Member | Stage::Guest) {
            tracing::warn!("the store closed a client's connection: {reason}");
        } else {
            tracing::debug!("the store refused a connection: {reason}");
        }
    }

    /// With every client closed, nothing but keys may be left.
    #[cfg(any(test, fuzzing))]
    pub(super) fn assert_settled(&self) {
        assert!(self.clients.is_empty() && self.unidentified.is_empty());
        assert!(self.guests.is_empty() && self.holders.is_empty());
        assert_eq!(self.buffered, [0, 0]);
        self.spaces.iter().for_each(Space::assert_settled);
    }
}

/// Answers no as soon as one byte differs.
fn starts_with(input: &[u8], opening: &[u8]) -> Result<bool, Stop> {
    if input.len() < opening.len() && opening.starts_with(input) {
        return Err(Stop::Incomplete);
    }
    Ok(input.starts_with(opening))
}
