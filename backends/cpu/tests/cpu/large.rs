//! Buffers past the default thresholds, and past 4 GiB.

use dist_core::{BufMut, DType, Group, ReduceOp, Result};

use crate::{Layout, ranks_with, set};

fn sum_is_right(group: &Group, values: &mut [u32]) -> Result<bool> {
    let (rank, size) = (group.rank() as u32, group.size() as u32);
    values.iter_mut().zip(0..).for_each(|(value, index)| *value = index * (rank + 1));
    group.all_reduce(&mut *values, ReduceOp::Sum)?;
    Ok(values.iter().zip(0..).all(|(&value, index)| value == index * size * (size + 1) / 2))
}

#[test]
fn several_chunks_at_the_default_settings() {
    for (size, layout) in [
        (2, Layout::Shm),
        (3, Layout::Shm),
        (2, Layout::Tcp),
        (2, Layout::Encrypted),
        (5, Layout::Blocks(2)),
    ] {
        ranks_with(size, layout, |_, _| {}).run(move |group| {
            let len = 400_001;
            assert!(sum_is_right(group, &mut vec![0; len])?);
            let mut shared = group.alloc_shared::<u32>(len + 16)?;
            assert_eq!(shared.is_shared(), layout == Layout::Shm);
            assert!(sum_is_right(group, &mut shared[16..])?);
            // Ranks that pass different ranges still get the right sum, by staging.
            assert!(sum_is_right(group, &mut shared[group.rank()..][..len])?);
            Ok(())
        });
    }
}

#[test]
fn any_range_of_a_shared_buffer_is_reduced_and_the_rest_left_alone() {
    const LEN: usize = 50_003;
    let any_size = |_, options: &mut _| set(options, "cpu.zero_copy_bytes", 0);
    for size in [2, 3, 5] {
        ranks_with(size, Layout::Shm, any_size).run(|group| {
            let mut shared = group.alloc_shared::<u32>(LEN)?;
            let ends = [0, 1, 1024, 16_383, 16_384, 32_769, LEN - 1, LEN];
            for (start, end) in ends.iter().flat_map(|&start| ends.map(|end| (start, end))) {
                let range = start.min(end)..end;
                shared.fill(7);
                assert!(sum_is_right(group, &mut shared[range.clone()])?, "{range:?}");
                let mut outside = shared[..range.start].iter().chain(&shared[end..]);
                assert!(outside.all(|&value| value == 7), "{range:?}");
            }
            Ok(())
        });
    }
}

/// Zeroed pages cost nothing until they are written, so only the receiver needs real memory.
#[test]
#[ignore = "slow; CI runs it"]
fn a_buffer_over_four_gibibytes() {
    const LEN: usize = (4 << 30) + 4104;
    const MARKS: [usize; 5] = [0, (2 << 30) + 1, (4 << 30) - 1, 4 << 30, LEN - 1];
    let memory = std::fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let available = memory.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    if available.and_then(|text| text.split_whitespace().next()?.parse().ok()) < Some(6_u64 << 20) {
        dist_test::skip!("needs 6 GiB of free memory");
    }
    // One allocation for both transports, since touching its pages takes longest.
    ranks_with(2, Layout::Shm, |_, _| {}).deadline(std::time::Duration::from_secs(900)).run({
        let store = std::sync::Arc::new(dist_core::MemoryStore::new());
        move |shm| {
            let mut options = shm.options().clone();
            Layout::Tcp.apply(shm.rank(), &mut options);
            let tcp = Group::connect(crate::cpu(), store.clone(), shm.rank(), 2, options)?;
            let mut bytes = vec![0_u8; LEN];
            for (mark, group) in [(1, shm), (2, &tcp)] {
                MARKS.iter().for_each(|&at| bytes[at] = mark * (1 + 9 * group.rank() as u8));
                // More elements than 32 bits can count, and then more bytes to reduce.
                group.broadcast(&mut bytes, 1)?;
                group.reduce(BufMut::from_bytes(&mut bytes, DType::U64)?, ReduceOp::Sum, 0)?;
                let expected = if group.rank() == 0 { 20 * mark } else { 10 * mark };
                assert_eq!(MARKS.map(|at| bytes[at]), [expected; 5]);
                assert_eq!([1, 4099, LEN - 2].map(|at| bytes[at]), [0; 3]);
            }
            Ok(())
        }
    });
}
