//! Opening a connection to another member.

use std::net::SocketAddr;
use std::sync::Arc;

use dist_core::{Error, Result};
use dist_net::{Dialer, Options, is_hangup};
use mio::{Registry, Token};

use super::channel::PeerChannel;
use super::reader::Reader;
use crate::node::Node;
use crate::roster::MemberInfo;

/// A listener drops a dialer that pauses or is crowded out. A dead one refuses the next try.
const REDIALS: u8 = 3;

/// A connection whose handshake is under way. Frames sent meanwhile wait in the channel.
pub(crate) struct Dialing {
    pub(super) channel: Arc<PeerChannel>,
    dialer: Dialer,
    address: SocketAddr,
    options: Options,
    redials: u8,
}

impl Dialing {
    /// Starts connecting to `peer`, and leaves the rest to the I/O thread.
    pub(crate) fn start(node: &Node, peer: Arc<MemberInfo>) -> Result<Arc<PeerChannel>> {
        let mut address = peer.address;
        if address.ip().is_unspecified() {
            address.set_ip(*crate::lock(&node.master_ip));
        }
        let (options, channel) =
            (super::options(&node.config, &peer), PeerChannel::new(&node.mailbox));
        channel.peer.get_or_init(|| peer);
        let dialer = Dialer::connect(address, &options)
            .map_err(|cause| channel.lost_at(Some(address), cause))?;
        node.mailbox.adopt(Self {
            channel: Arc::clone(&channel),
            dialer,
            address,
            options,
            redials: 0,
        })?;
        Ok(channel)
    }

    pub(super) fn register(&mut self, registry: &Registry) -> Result<()> {
        let registered = self.dialer.register(registry, Token(self.channel.id));
        registered.map_err(|cause| Error::io("watch a connection", cause))
    }

    /// Says whether it is time to [`finish`](Self::finish).
    pub(super) fn advance(&mut self, registry: &Registry) -> Result<bool> {
        self.channel.check()?;
        match self.dialer.advance() {
            Err(cause) if is_hangup(&cause) && self.redials < REDIALS => {
                self.redials += 1;
                let dialer = Dialer::connect(self.address, &self.options);
                self.dialer =
                    dialer.map_err(|cause| self.channel.lost_at(Some(self.address), cause))?;
                self.register(registry).map(|()| false)
            }
            result => result.map_err(|cause| self.channel.lost_at(Some(self.address), cause)),
        }
    }

    pub(super) fn finish(self) -> Reader {
        Reader::new(self.channel, self.dialer.finish().stream, false)
    }
}
