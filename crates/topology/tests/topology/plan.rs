use dist_topology::{Axis, Collective, LayerPlan, Mapping, Mlp, Place, Sizes, split_evenly};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{any_mapping, seeded};

fn place(world_size: usize, sizes: Sizes) -> Place {
    Mapping::new(world_size, &sizes).unwrap().place(0).unwrap()
}

#[test]
fn the_lowest_ranks_take_the_remainder() {
    assert_eq!(split_evenly(10, 4), [3, 3, 2, 2]);
    assert_eq!(split_evenly(1, 3), [1, 0, 0]);
    assert_eq!(split_evenly(1, 0), [0; 0]);
}

#[test]
fn a_replicas_tokens_split_over_cp_and_then_tp() {
    let place = place(8, Sizes::default().attn_tp(2).attn_cp(2));
    let counts = |tokens: &[usize]| place.token_counts(Axis::MoeTpEp, tokens);
    assert_eq!(counts(&[6, 1]).unwrap(), [2, 1, 2, 1, 1, 0, 0, 0]);
    assert_eq!(counts(&[6, 0, 0, 1]).unwrap(), [3, 3, 0, 0, 0, 0, 1, 0]);
    for wrong in [&[][..], &[1, 2, 3], &[usize::MAX, 1]] {
        assert!(counts(wrong).is_err());
    }
}

#[test]
fn equal_groups_all_reduce() {
    let place = place(8, Sizes::default().attn_tp(4).moe_tp(2).moe_ep(2));
    for (mlp, axis) in [(Mlp::Dense, Axis::DenseTp), (Mlp::Moe, Axis::MoeTpEp)] {
        let plan = place.plan(mlp, &[3, 9]).unwrap();
        assert_eq!(plan.before_mlp, [Collective::AllReduce { axis: Axis::AttnTp }]);
        assert_eq!(plan.after_mlp, [Collective::AllReduce { axis }]);
    }
}

/// A row: which token it is, and how many ranks' partial results have been summed into it.
type Rows = Vec<(usize, usize)>;

/// Runs every rank's steps in lockstep.
fn simulate(places: &[Place], steps: Vec<&Vec<Collective>>, mut held: Vec<Rows>) -> Vec<Rows> {
    for round in 0..steps[0].len() {
        let now: Vec<&Collective> = steps.iter().map(|own| &own[round]).collect();
        let outcome = |place: &Place| {
            let step = now[place.rank()];
            let (Collective::AllReduce { axis }
            | Collective::ReduceScatter { axis, .. }
            | Collective::AllGather { axis, .. }) = step
            else {
                panic!("{step:?}")
            };
            let group = place.group(*axis);
            assert!(group.len() > 1 && group.iter().all(|&member| now[member] == step));
            let sum = || -> Rows {
                assert!(group.iter().all(|&member| held[member] == held[place.rank()]));
                held[place.rank()]
                    .iter()
                    .map(|&(token, parts)| (token, parts * group.len()))
                    .collect()
            };
            match step {
                Collective::AllReduce { .. } => sum(),
                Collective::ReduceScatter { tokens, .. } => {
                    assert_eq!(tokens.iter().sum::<usize>(), sum().len());
                    let (before, after) = tokens.split_at(place.coordinate(*axis));
                    sum()[before.iter().sum()..][..after[0]].to_vec()
                }
                Collective::AllGather { tokens, .. } => {
                    assert!(
                        group.iter().map(|&member| held[member].len()).eq(tokens.iter().copied())
                    );
                    group.iter().flat_map(|&member| held[member].clone()).collect()
                }
                _ => unreachable!(),
            }
        };
        held = places.iter().map(outcome).collect();
    }
    held
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_token_comes_back_summed_once_over_both_groups(
        mapping in any_mapping(),
        tokens in vec(0..9usize, 4),
        moe in any::<bool>(),
    ) {
        let tokens = &tokens[..mapping.size(Axis::AttnDp)];
        let (mlp, axis) = if moe { (Mlp::Moe, Axis::MoeTpEp) } else { (Mlp::Dense, Axis::DenseTp) };
        let places: Vec<Place> = (0..mapping.world_size()).map(|rank| mapping.place(rank).unwrap()).collect();
        let plans: Vec<LayerPlan> = places.iter().map(|place| place.plan(mlp, tokens).unwrap()).collect();
        let tp = mapping.size(Axis::AttnTp);
        let rows = |parts| -> Vec<Rows> {
            let of = |(rank, plan): (usize, &LayerPlan)| (0..plan.attention_tokens).map(|row| (rank / tp * 100 + row, parts)).collect();
            plans.iter().enumerate().map(of).collect()
        };
        let in_flight: usize = plans.iter().map(|plan| plan.attention_tokens).sum();
        prop_assert_eq!(in_flight, tokens.iter().sum::<usize>() * tp * mapping.size(Axis::Pp));

        let inputs = simulate(&places, plans.iter().map(|plan| &plan.before_mlp).collect(), rows(1));
        prop_assert!(inputs.iter().zip(&plans).all(|(input, plan)| input.len() == plan.mlp_tokens));
        let outputs = simulate(&places, plans.iter().map(|plan| &plan.after_mlp).collect(), inputs);
        prop_assert_eq!(outputs, rows(tp * mapping.size(axis)));
    }
}
