//! Every schedule, for many ranks and layouts: what it gives, and in `costs` what that takes.

mod case;
mod costs;
mod machine;

use case::{COLLECTIVES, Case, Counts, blocks, cyclic};
use dist_core::{DType, OpKind};

/// So that a few elements reach every way, and take several chunks and lanes.
fn in_miniature(mut case: Case<'_>, chunk_bytes: usize, peers: usize) -> Case<'_> {
    let tuning = &mut case.tuning;
    (tuning.tcp_chunk_bytes, tuning.tcp_one_shot_bytes, tuning.tcp_peers) =
        (chunk_bytes, 16, peers);
    case
}

fn check_every_call(hosts: &[Vec<usize>]) {
    use Counts::*;
    for (kind, count) in COLLECTIVES.into_iter().flat_map(|it| [0, 1, 7, 150].map(|n| (it, n))) {
        for (deterministic, counts, dtype, chunk_bytes, peers) in [
            (false, Even, DType::BF16, 256, 128),
            (false, Even, DType::U8, 64, 3),
            (false, Uneven, DType::U8, 256, 128),
            (false, Uneven, DType::BF16, 256, 2),
            (false, Skewed, DType::U8, 64, 5),
            (true, Uneven, DType::BF16, 256, 128),
            (true, Even, DType::BF16, 64, 3),
        ] {
            let case = Case { deterministic, counts, dtype, ..Case::new(kind, hosts, count) };
            in_miniature(case, chunk_bytes, peers).check();
        }
    }
}

#[test]
fn every_call_on_hosts_of_one_rank() {
    [2, 3, 4, 5, 7, 8, 11, 18].into_iter().for_each(|size| check_every_call(&cyclic(size, size)));
}

#[test]
fn every_call_on_hosts_of_consecutive_ranks() {
    let layouts: [&[usize]; 8] =
        [&[2, 2], &[1, 2], &[4, 4], &[2, 2, 2], &[9, 1], &[3, 1, 4, 2], &[2; 5], &[7, 8]];
    layouts.into_iter().for_each(|sizes| check_every_call(&blocks(sizes)));
}

#[test]
fn every_call_on_ranks_that_are_dealt_out() {
    for (size, hosts) in [(3, 2), (4, 2), (8, 3), (7, 5), (13, 2), (17, 7)] {
        check_every_call(&cyclic(size, hosts));
    }
}

#[test]
#[ignore = "slow; CI runs it"]
fn every_call_on_1024_ranks() {
    for hosts in [blocks(&[64; 16]), cyclic(1024, 128)] {
        for kind in COLLECTIVES {
            let is_whole = matches!(kind, OpKind::AllReduce | OpKind::Broadcast | OpKind::Reduce);
            let case = Case::new(kind, &hosts, if is_whole { 700 } else { 1 });
            in_miniature(Case { dtype: DType::U8, ..case }, 64, 128).check();
        }
    }
}

#[test]
#[ignore = "slow; CI runs it"]
fn reductions_and_broadcast_on_4096_ranks() {
    for hosts in [blocks(&[8; 512]), cyclic(1021, 1021)] {
        for kind in [OpKind::AllReduce, OpKind::Reduce, OpKind::Broadcast] {
            in_miniature(Case::new(kind, &hosts, 40), 256, 128).check();
        }
    }
}
