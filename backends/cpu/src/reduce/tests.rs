//! Every kernel that this processor runs gives the baseline's bits, and halves are converted as the
//! `half` crate does. The conformance suite holds the best kernels to a reference.

use super::*;

const STAGES: [Stage; 4] = [
    Stage::ONLY,
    Stage { first: true, last: false },
    Stage { first: false, last: true },
    Stage { first: false, last: false },
];

fn width(reducer: Reducer, is_partial: bool) -> usize {
    if is_partial { partial_size(reducer.dtype, Some(reducer.op)) } else { reducer.dtype.size() }
}

/// Runs it twice, the second time with a copy and, where the sizes allow, in place.
fn reduce(reducer: Reducer, sources: &[Vec<u8>], count: usize, stage: Stage) -> Vec<u8> {
    const MARGIN: u8 = 0x5a;
    let len = count * width(reducer, !stage.last);
    // The margin in front also misaligns them.
    let mut outputs = [(); 3].map(|()| vec![MARGIN; 1 + len + 256]);
    let [alone, result, copy] = outputs.each_mut().map(|output| output[1..].as_mut_ptr());
    let mut pointers = Vec::from_iter(sources.iter().map(|source| source.as_ptr()));
    // SAFETY: the callers' sources have `count` elements, and the outputs have room for as many.
    unsafe {
        reducer.run(Job { sources: &pointers, result: alone, copy: None, count }, stage);
        if width(reducer, !stage.first) == width(reducer, !stage.last) {
            let replaced = &mut pointers[count % sources.len()];
            result.copy_from(*replaced, len);
            *replaced = result;
        }
        reducer.run(Job { sources: &pointers, result, copy: Some(copy), count }, stage);
    }
    assert!(outputs.iter().all(|output| *output == outputs[0]), "{reducer:?} {stage:?} {count}");
    let (front, back) = (outputs[0][0], &outputs[0][1 + len..]);
    assert!(front == MARGIN && back.iter().all(|&byte| byte == MARGIN), "{reducer:?} {stage:?}");
    outputs[0][1..=len].to_vec()
}

/// Elements of `width` bytes. Most are near 1 as floats of any size, and short enough that sums
/// are often ties. One in `rarity` is from an alphabet that makes NaNs, infinities, zeros of both
/// signs, denormals and the largest integers.
fn elements(seed: &mut u64, width: usize, count: usize, rarity: u64) -> Vec<u8> {
    let mut next = || {
        *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        *seed >> 33
    };
    let mut bytes = vec![0; width * count];
    for element in bytes.chunks_mut(width) {
        if next() % rarity == 0 {
            let alphabet = [0, 0, 0, 1, 0x7c, 0x7f, 0x80, 0xf0, 0xff];
            element.fill_with(|| alphabet[next() as usize % alphabet.len()]);
        } else {
            let mask = [0xff, 0x80, 0x90][next() as usize % 3];
            element.fill_with(|| next() as u8 & mask);
            element[width - 1] = [0x3e, 0x3f, 0x40, 0xbf][next() as usize % 4];
        }
    }
    bytes
}

#[test]
fn every_kernel_gives_the_baselines_bits() {
    eprintln!("instruction sets: {:?}", Vectors::available());
    // A rare NaN leaves most blocks to the fast loops; a common one tests the way round them.
    let shapes = [(0, 1), (1, 1), (31, 1), (32, 99), (33, 9), (127, 1), (1101, 9), (1101, 999)];
    let mut seed = 1;
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|&&op| dtype.supports(op)) {
            for (stage, ranks) in STAGES.into_iter().flat_map(|it| [1, 2, 3, 5].map(|n| (it, n))) {
                let baseline = Reducer { vectors: Vectors::Baseline, dtype, op, ranks };
                for (count, rarity) in shapes {
                    let source =
                        |_| elements(&mut seed, width(baseline, !stage.first), count, rarity);
                    let sources = Vec::from_iter((0..ranks).map(source));
                    let expected = reduce(baseline, &sources, count, stage);
                    for &vectors in &Vectors::available()[1..] {
                        let reducer = Reducer { vectors, ..baseline };
                        let result = reduce(reducer, &sources, count, stage);
                        assert!(result == expected, "{reducer:?} {stage:?}, {count} elements");
                    }
                }
            }
        }
    }
}

/// With no other instruction set, as on AArch64, this is what checks the vector code.
#[test]
fn blocks_give_the_bits_of_single_elements() {
    const COUNT: usize = 8 * kernel::BLOCK;
    let mut seed = 2;
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|&&op| dtype.supports(op)) {
            for (stage, vectors) in
                Vectors::available().into_iter().flat_map(|set| STAGES.map(|it| (it, set)))
            {
                let reducer = Reducer { vectors, dtype, op, ranks: 3 };
                let size = width(reducer, !stage.first);
                let sources = [(); 3].map(|()| elements(&mut seed, size, COUNT, 3));
                let single = |at: usize| {
                    let sources = sources.each_ref().map(|it| it[at * size..][..size].to_vec());
                    reduce(reducer, &sources, 1, stage)
                };
                let expected = Vec::from_iter((0..COUNT).flat_map(single));
                assert!(
                    reduce(reducer, &sources, COUNT, stage) == expected,
                    "{reducer:?} {stage:?}"
                );
            }
        }
    }
}

#[test]
fn every_half_is_widened_and_rounded_as_the_half_crate_does() {
    type Codec = (DType, fn(u16) -> f32, fn(f32) -> u16);
    let codecs: [Codec; 2] = [
        (DType::F16, |bits| f16::from_bits(bits).to_f32(), |x| f16::from_f32(x).to_bits()),
        (DType::BF16, |bits| bf16::from_bits(bits).to_f32(), |x| bf16::from_f32(x).to_bits()),
    ];
    // A near neighbour makes ties and carries common.
    let partner = |bits: u16| bits ^ (bits >> 3 & 0x1ff);
    let sources = [|bits| bits, partner]
        .map(|of| (0..=u16::MAX).map(of).flat_map(u16::to_ne_bytes).collect());
    for (dtype, widen, narrow) in codecs {
        let sums = (0..=u16::MAX).map(|bits| widen(bits) + widen(partner(bits)));
        let rounded = sums.map(|sum| narrow(if sum.is_nan() { f32::NAN } else { sum }));
        let expected: Vec<_> = rounded.flat_map(u16::to_ne_bytes).collect();
        for vectors in Vectors::available() {
            let reducer = Reducer { vectors, dtype, op: ReduceOp::Sum, ranks: 2 };
            assert!(
                reduce(reducer, &sources, 1 << 16, Stage::ONLY) == expected,
                "{dtype} {vectors:?}"
            );
            let partial = reduce(reducer, &sources, 1 << 16, STAGES[1]);
            assert!(
                reduce(reducer, &[partial], 1 << 16, STAGES[2]) == expected,
                "{dtype} {vectors:?}"
            );
        }
    }
}
