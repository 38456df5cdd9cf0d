use std::hint::black_box;
use std::time::{Duration, Instant};

use dist_topology::{Axis, Mapping, Sizes};
use proptest::option;
use proptest::prelude::*;
use serde_json::{from_value, json, to_value};

use crate::{any_mapping, seeded};

fn refusal(world_size: usize, sizes: Sizes) -> String {
    Mapping::new(world_size, &sizes).unwrap_err().to_string()
}

#[test]
fn refusals_show_the_arithmetic_and_the_nearest_sizes() {
    let sizes = Sizes::default();
    assert_eq!(
        refusal(16, sizes.attn_tp(7)),
        "attn.tp 7 does not divide the world of 16 ranks (16 = 2 × 7 + 2); \
         nearest that work: attn.tp 4, or attn.tp 8"
    );
    assert_eq!(
        refusal(16, sizes.pp(2).attn_tp(2).attn_dp(2)),
        "attn.tp 2 × attn.dp 2 = 4 covers only part of a stage of 8 ranks; \
         nearest that work: attn.tp 4 × attn.dp 2, or attn.tp 2 × attn.dp 4"
    );
    assert!(refusal(8, sizes.attn_tp(2).vision_tp(4)).contains("an attn.tp group of 2 ranks"));
    assert!(refusal(8, sizes.moe_ep(0)).contains("at least 1"));
    assert!(refusal(8, sizes.moe_ep(usize::MAX).moe_tp(usize::MAX)).contains("more than"));
    assert!(refusal(8, sizes.device_step(usize::MAX)).contains("overflow"));
    assert!(refusal(0, sizes).contains("world size"));
    assert!(refusal(usize::MAX, sizes).contains("16777216"));
    assert!(Mapping::new(3, &sizes).unwrap().place(3).is_err());
}

#[test]
fn stages_are_outermost_and_the_first_take_the_spare_layers() {
    let mapping = Mapping::new(12, &Sizes::default().pp(3).attn_tp(2)).unwrap();
    let [first, middle, last] = [3, 7, 11].map(|rank| mapping.place(rank).unwrap());
    assert_eq!(middle.group(Axis::Pp), [3, 7, 11]);
    assert_eq!(middle.group(Axis::AttnDp), [5, 7]);
    assert_eq!(middle.group(Axis::MoeTp), [4, 5, 6, 7]);
    let neighbours =
        [first, middle, last].map(|place| (place.previous_stage(), place.next_stage()));
    assert_eq!(neighbours, [(None, Some(1)), (Some(0), Some(2)), (Some(1), None)]);
    assert_eq!([first, middle, last].map(|place| place.layers(11).unwrap()), [0..4, 4..8, 8..11]);
    assert!(first.layers(2).is_err());
}

#[test]
fn shares_follow_the_coordinate_along_the_axis() {
    let mapping = Mapping::new(8, &Sizes::default().attn_tp(2)).unwrap();
    let shares =
        |count| [1, 3, 5, 7].map(|rank| mapping.place(rank).unwrap().share(Axis::AttnDp, count));
    assert_eq!(shares(10), [0..3, 3..6, 6..8, 8..10]);
    assert_eq!(shares(2), [0..1, 1..2, 2..2, 2..2]);
    assert_eq!(shares(usize::MAX)[3].end, usize::MAX);
}

#[test]
fn serde_checks_what_it_reads() {
    let read = |sizes| from_value::<Mapping>(json!({"world_size": 8, "sizes": sizes}));
    assert_eq!(read(json!({"attn_tp": 2})).unwrap().size(Axis::AttnDp), 4);
    assert!(read(json!({"attn_tp": 3})).unwrap_err().to_string().contains("does not divide"));
    assert!(read(json!({"atn_tp": 2})).unwrap_err().to_string().contains("atn_tp"));
    for axis in Axis::ALL {
        assert_eq!(to_value(axis).unwrap(), axis.name());
    }
}

#[test]
fn small_groups_are_cheap_in_a_world_of_a_million() {
    // Visiting the world once a lookup would take minutes.
    let deadline = Instant::now() + Duration::from_secs(20);
    let sizes = Sizes::default().pp(4).attn_tp(8);
    for rank in (0..1 << 20).step_by(50) {
        let place = Mapping::new(1 << 20, &sizes).unwrap().place(rank).unwrap();
        for axis in [Axis::Pp, Axis::AttnTp, Axis::DenseTp] {
            assert_eq!(black_box(place.group(axis))[place.coordinate(axis)], rank);
        }
        assert!(Instant::now() < deadline);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_axis_partitions_the_world(mapping in any_mapping()) {
        for &axis in Axis::ALL {
            let mut members = Vec::new();
            for group in mapping.groups(axis) {
                prop_assert_eq!(group.len(), mapping.size(axis));
                for (position, &rank) in group.iter().enumerate() {
                    let place = mapping.place(rank).unwrap();
                    prop_assert_eq!((&place.group(axis), place.coordinate(axis)), (&group, position));
                }
                members.extend(group);
            }
            members.sort_unstable();
            prop_assert!(members.into_iter().eq(0..mapping.world_size()));
        }
        prop_assert_eq!(from_value::<Mapping>(to_value(mapping).unwrap()).unwrap(), mapping);
    }

    #[test]
    fn warns_of_exactly_the_tp_axes_that_cross_nodes(mapping in any_mapping()) {
        let node = |rank: &usize| mapping.place(*rank).unwrap().node_rank();
        let crossing: Vec<_> = Axis::TENSOR_PARALLEL.iter().filter_map(|&axis| {
            let group = mapping.groups(axis).find(|group| group.first().map(node) != group.last().map(node))?;
            Some(format!("{axis} group of ranks {}-{} ", group[0], group[group.len() - 1]))
        }).collect();
        prop_assert_eq!(mapping.warnings().len(), crossing.len());
        for (warning, group) in mapping.warnings().iter().zip(crossing) {
            prop_assert!(warning.contains(&group), "{}", warning);
        }
    }

    #[test]
    fn every_suggestion_works(world in 1..100usize, given in proptest::array::uniform3(option::of(0..12usize))) {
        let sizes = Sizes::default().attn_tp(given[0]).attn_cp(given[1]).attn_dp(given[2]);
        let Err(error) = Mapping::new(world, &sizes) else { return Ok(()) };
        for suggestion in error.to_string().split_once("nearest that work: ").unwrap().1.split(", or ") {
            let mut fixed = json!({});
            for (name, size) in suggestion.split(" × ").map(|factor| factor.split_once(' ').unwrap()) {
                fixed[name.replace('.', "_")] = size.parse::<usize>().unwrap().into();
            }
            prop_assert!(Mapping::new(world, &from_value(fixed).unwrap()).is_ok(), "{}", error);
        }
    }
}
