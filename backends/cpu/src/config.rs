//! The backend's settings.

use std::ops::RangeInclusive;
use std::time::Duration;

use dist_core::{Error, ErrorKind, GroupOptions, Result};
use dist_net::Keepalive;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Auto,
    Shm,
    Tcp,
}

/// What chooses an algorithm or a layout, and so must be the same on all ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tuning {
    pub(crate) transport: Transport,
    /// The size of a shared-memory slot.
    pub(crate) chunk_bytes: usize,
    /// An all-reduce in shared memory takes one round while a rank reads at most this much.
    pub(crate) one_shot_bytes: usize,
    /// From this size on, an all-reduce reduces shared buffers where they lie.
    pub(crate) zero_copy_bytes: usize,
    /// From this size on, an output is filled from the slots with stores that go past the caches.
    pub(crate) uncached_bytes: usize,
    /// How much of a call one rank carries between hosts at a time.
    pub(crate) tcp_chunk_bytes: usize,
    /// Up to this size, calls between hosts save steps rather than bytes.
    pub(crate) tcp_one_shot_bytes: usize,
    /// The most hosts, or ranks, that all send to each other directly in a collective.
    pub(crate) tcp_peers: usize,
    /// How much of one peer's messages may be sent ahead of their receives: that peer's credit.
    pub(crate) stash_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) tuning: Tuning,
    /// How soon a cut network is noticed.
    pub(crate) keepalive: Keepalive,
    /// How long a wait spins before it yields.
    pub(crate) spin: Duration,
}

impl Config {
    pub(crate) fn from_options(options: &GroupOptions) -> Result<Self> {
        const MOST: usize = 1 << 26;
        let transport = match options.params.get("transport").map_or("auto", String::as_str) {
            "auto" => Transport::Auto,
            "shm" => Transport::Shm,
            "tcp" => Transport::Tcp,
            other => {
                let message =
                    format!("setting transport cannot be {other:?}; use auto, shm or tcp");
                return Err(Error::new(ErrorKind::Config, message));
            }
        };
        let bytes = |key, default, range| within(options, key, default, range, "bytes");
        let seconds = |key, default, range| {
            within(options, key, default, range, "seconds").map(Duration::from_secs_f64)
        };
        Ok(Self {
            tuning: Tuning {
                transport,
                chunk_bytes: bytes("cpu.chunk_bytes", 128 << 10, 64..=MOST)?,
                one_shot_bytes: bytes("cpu.one_shot_bytes", 32 << 10, 0..=MOST)?,
                zero_copy_bytes: bytes("cpu.zero_copy_bytes", 16 << 10, 0..=usize::MAX)?,
                uncached_bytes: bytes("cpu.uncached_bytes", 3 << 20, 0..=usize::MAX)?,
                tcp_chunk_bytes: bytes("cpu.tcp_chunk_bytes", 512 << 10, 64..=MOST)?,
                tcp_one_shot_bytes: bytes("cpu.tcp_one_shot_bytes", 32 << 10, 0..=MOST)?,
                tcp_peers: within(options, "cpu.tcp_peers", 128, 2..=1 << 16, "peers")?,
                stash_bytes: bytes("cpu.stash_bytes", 1 << 30, 0..=usize::MAX)?,
            },
            keepalive: Keepalive::new(seconds("keepalive", 30.0, 2.0..=86400.0)?),
            spin: seconds("cpu.spin", 30e-6, 0.0..=1.0)?,
        })
    }
}

fn within<T>(
    options: &GroupOptions,
    key: &str,
    default: T,
    range: RangeInclusive<T>,
    unit: &str,
) -> Result<T>
where
    T: std::str::FromStr<Err: std::fmt::Display> + std::fmt::Display + PartialOrd,
{
    let value = options.param(key)?.unwrap_or(default);
    if range.contains(&value) {
        return Ok(value);
    }
    let (least, most) = range.into_inner();
    let message = format!("setting {key} cannot be {value}; give {least} to {most} {unit}");
    Err(Error::new(ErrorKind::Config, message))
}
