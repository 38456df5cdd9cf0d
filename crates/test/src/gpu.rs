//! Waiting for an earlier test's GPU memory to be released.

use std::fmt::Write;
use std::time::{Duration, Instant};

use dist_core::{Error, ErrorKind, Result};
use dist_device::Gpu;

/// Waits until each of `gpus`, NVIDIA or AMD, has fewer than `below` bytes in use.
///
/// After `deadline` it fails with `Timeout`, and lists each device's figure.
pub fn wait_for_gpu_memory(gpus: &[Gpu], below: u64, deadline: Duration) -> Result<()> {
    let started = Instant::now();
    loop {
        let used = gpus.iter().map(|gpu| match gpu.memory() {
            Ok(memory) => Ok(memory.used),
            Err(cause) => Err(Error::new(ErrorKind::Unavailable, format!("{gpu}: {cause}"))),
        });
        let used = used.collect::<Result<Vec<_>>>()?;
        if used.iter().all(|&used| used < below) {
            return Ok(());
        }
        let Some(left) = deadline.checked_sub(started.elapsed()) else {
            let mut message =
                format!("used GPU memory is not under {} after {deadline:?}", mib(below));
            for (gpu, used) in gpus.iter().zip(used) {
                let _ = write!(message, "\n  {gpu}: {}", mib(used));
            }
            return Err(Error::new(ErrorKind::Timeout, message));
        };
        std::thread::sleep(left.min(Duration::from_millis(100)));
    }
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
