use dist_core::GroupOptions;
use dist_test::conformance::Suite;

use crate::{Layout, ranks_with, set};

/// Small enough for the suite's buffers to reach every chunked path.
fn shrink_thresholds(options: &mut GroupOptions) {
    set(options, "cpu.chunk_bytes", 1024);
    set(options, "cpu.one_shot_bytes", 256);
    set(options, "cpu.zero_copy_bytes", 64);
    set(options, "cpu.uncached_bytes", 4096);
    set(options, "cpu.tcp_chunk_bytes", 4096);
    set(options, "cpu.tcp_one_shot_bytes", 128);
}

/// Runs the suite, and returns a digest of all results.
fn conform(size: usize, layout: Layout, deterministic: bool) -> u64 {
    conform_with(size, layout, deterministic, 128)
}

fn conform_with(size: usize, layout: Layout, deterministic: bool, peers: usize) -> u64 {
    let ranks = ranks_with(size, layout, move |_, options| {
        set(options, "cpu.tcp_peers", peers);
        options.deterministic = deterministic;
        shrink_thresholds(options);
    });
    let summaries = ranks.run(move |group| Suite::new().seed(size as u64).run(group));
    summaries.iter().fold(0, |all, summary| all.rotate_left(7) ^ summary.digest)
}

macro_rules! at_sizes {
    ($($name:ident: $size:literal),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn shared_memory() {
                conform($size, Layout::Shm, false);
            }

            #[test]
            fn tcp() {
                conform($size, Layout::Tcp, false);
            }

            #[test]
            fn mixed() {
                conform($size, Layout::Blocks(2), false);
            }

            #[test]
            fn deterministic_bits_do_not_depend_on_the_layout() {
                let layouts = [Layout::Shm, Layout::Tcp, Layout::Cyclic(2)];
                let digests = layouts.map(|layout| conform($size, layout, true));
                assert_eq!(digests, [digests[0]; 3]);
            }
        }
    )*};
}

at_sizes!(one_rank: 1, two_ranks: 2, three_ranks: 3, five_ranks: 5, eight_ranks: 8);

#[test]
fn hosts_of_unequal_size_with_scattered_ranks() {
    conform(8, Layout::Cyclic(3), false);
}

#[test]
fn encryption_changes_no_result() {
    assert_eq!(conform(3, Layout::Encrypted, false), conform(3, Layout::Tcp, false));
}

/// Reductions then take several rounds, or a chain, and all-to-alls go by host.
#[test]
#[ignore = "slow; CI runs it"]
fn more_ranks_than_may_all_send_to_each_other() {
    conform_with(7, Layout::Tcp, false, 3);
    conform_with(7, Layout::Blocks(3), false, 2);
    let chained = conform_with(7, Layout::Cyclic(3), true, 3);
    assert_eq!(chained, conform(7, Layout::Shm, true));
}

/// The ranks of the large host share the work on it.
#[test]
fn a_large_host_and_a_small_one() {
    conform(7, Layout::Blocks(6), false);
}

#[test]
#[ignore = "slow; CI runs it"]
fn bits_are_the_same_from_run_to_run() {
    assert_eq!(conform(5, Layout::Blocks(2), false), conform(5, Layout::Blocks(2), false));
}
