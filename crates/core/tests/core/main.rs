//! What core does above any backend. The conformance suite covers the collectives themselves.

mod codec;
mod flight;
mod handshake;
mod refusals;
mod roll_call;
mod scale;
mod timeline;
mod waits;
