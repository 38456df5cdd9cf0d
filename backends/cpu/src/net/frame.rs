//! A message is a header of four little-endian words (the call's signature, and the payload's
//! length) and then the payload.

use dist_core::backend::Signature;

use super::channel::Channel;

const HEADER: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub(super) call: Signature,
    pub(super) len: u64,
}

impl Header {
    #[inline]
    pub(super) fn to_bytes(self) -> [u8; HEADER] {
        let [a, b, c] = self.call.to_words();
        let mut bytes = [0; HEADER];
        bytes.copy_from_slice([a, b, c, self.len].map(u64::to_le_bytes).as_flattened());
        bytes
    }

    #[inline]
    fn from_bytes(bytes: &[u8; HEADER]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Self { call: Signature::from_words([word(0), word(1), word(2)]), len: word(3) }
    }
}

/// How much of a message has been written.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outgoing(usize);

impl Outgoing {
    #[inline]
    pub(super) fn is_done(self, payload_len: usize) -> bool {
        self.0 == HEADER + payload_len
    }

    /// Writes what the channel takes now, and says whether that was anything.
    #[inline]
    pub(super) fn advance(
        &mut self,
        channel: &mut Channel,
        call: Signature,
        payload: &[u8],
    ) -> bool {
        let header = Header { call, len: payload.len() as u64 }.to_bytes();
        let (head, body) =
            (&header[self.0.min(HEADER)..], &payload[self.0.saturating_sub(HEADER)..]);
        let written = channel.write(head, body);
        self.0 += written;
        written > 0
    }
}

/// As much of a header as has arrived.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Incoming {
    bytes: [u8; HEADER],
    len: usize,
}

impl Incoming {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn header(&self) -> Option<Header> {
        (self.len == HEADER).then(|| Header::from_bytes(&self.bytes))
    }

    /// Reads what the channel has of the header, and says whether that was anything.
    #[inline]
    pub(super) fn advance(&mut self, channel: &mut Channel) -> bool {
        fill(channel, &mut self.bytes, &mut self.len)
    }
}

/// Reads what the channel has for `buffer[*filled..]`, and says whether that was anything.
#[inline]
pub(super) fn fill(channel: &mut Channel, buffer: &mut [u8], filled: &mut usize) -> bool {
    let read = if *filled < buffer.len() { channel.read(&mut buffer[*filled..]) } else { 0 };
    *filled += read;
    read > 0
}
