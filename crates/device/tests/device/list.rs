use dist_device::{DeviceId, parse_device_list};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn entry() -> impl Strategy<Value = (String, DeviceId)> {
    prop_oneof![
        (0..64usize).prop_map(|index| (format!(" {index} "), DeviceId::Index(index))),
        "(GPU|MIG)-[0-9a-f-]{1,36}".prop_map(|uuid| (uuid.clone(), DeviceId::Uuid(uuid))),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_list_ends_at_its_first_invalid_entry(
        entries in vec(entry(), 0..8),
        invalid in "|-[1-9]|GPU-|[a-zé]{1,4}|[1-9][0-9]{24}",
        rest in ".{0,20}",
    ) {
        let (mut texts, ids): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        texts.extend([invalid, rest]);
        prop_assert_eq!(parse_device_list(&texts.join(",")), ids);
    }
}
