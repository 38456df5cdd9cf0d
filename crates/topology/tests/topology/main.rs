//! What must hold for any sizes. The reference cases run through `distctl topology`.

mod mapping;
mod mesh;
mod plan;

use dist_topology::{Mapping, Sizes};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() }
}

/// Any valid mapping of up to 144 ranks.
fn any_mapping() -> impl Strategy<Value = Mapping> {
    (1..4usize, 1..5usize, 1..4usize, 1..5usize, any::<[Index; 5]>()).prop_map(
        |(pp, tp, cp, dp, picks)| {
            let divisor = |of: usize, pick: usize| {
                *picks[pick].get(&(1..=of).filter(|&n| of.is_multiple_of(n)).collect::<Vec<_>>())
            };
            let stage = tp * cp * dp;
            let moe_ep = divisor(stage, 0);
            let sizes = Sizes::default().pp(pp).attn_tp(tp).attn_cp(cp).moe_ep(moe_ep);
            let sizes = sizes.moe_tp(divisor(stage / moe_ep, 1)).dense_tp(divisor(stage, 2));
            Mapping::new(
                pp * stage,
                &sizes.vision_tp(divisor(tp, 3)).nnodes(divisor(pp * stage, 4)),
            )
            .unwrap()
        },
    )
}
