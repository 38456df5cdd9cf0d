//! The rendezvous and `spawn`, on real sockets, files and processes.

#[cfg(feature = "cpu")]
mod engine;
#[cfg(feature = "nccl")]
mod engine_on_gpus;
#[cfg(all(feature = "nccl", target_os = "linux"))]
mod nccl;
mod rendezvous;
#[cfg(feature = "cpu")]
mod spawn;
mod step;

#[track_caller]
fn assert_says(error: &dist_runtime::Error, words: &[&str]) {
    let message = error.to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} not all in: {message}");
}
