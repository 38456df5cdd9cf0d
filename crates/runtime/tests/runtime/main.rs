//! The rendezvous and `spawn`, on real sockets, files and processes.

#[cfg(feature = "cpu")]
mod calls;
#[cfg(feature = "cpu")]
mod engine;
#[cfg(feature = "nccl")]
mod engine_on_gpus;
#[cfg(feature = "cpu")]
mod growing;
#[cfg(feature = "cpu")]
mod hosted_store;
#[cfg(feature = "cpu")]
mod joint;
#[cfg(feature = "cpu")]
mod lead;
mod log;
#[cfg(all(feature = "cpu", feature = "metrics"))]
mod metrics;
#[cfg(all(feature = "nccl", target_os = "linux"))]
mod nccl;
mod process;
mod rendezvous;
#[cfg(feature = "cpu")]
mod spawn;
mod step;
#[cfg(feature = "cpu")]
mod steps_in_flight;
#[cfg(feature = "cpu")]
mod values;

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

/// A port below the kernel's own range, so that nothing takes it before rank 0 does.
fn port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 150) as u16 * 40;
    let mut ports = std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

#[track_caller]
fn assert_says(error: &dist_runtime::Error, words: &[&str]) {
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} not all in: {message}");
}
