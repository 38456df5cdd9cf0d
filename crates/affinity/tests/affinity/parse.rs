use dist_affinity::{CpuSet, PciId};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::{cpus, seeded};

#[test]
fn cpu_lists_are_read_as_people_type_them() {
    assert_eq!(cpus(" 8, 0 - 3,2,\r\n").to_string(), "0-3,8");
    assert!(cpus("\n").is_empty());
    for (list, cause) in [
        ("3-1", "backwards"),
        ("0-99999999999", "16383"),
        ("0x3", "like 0-3,8"),
        ("-1", "like 0-3,8"),
    ] {
        let error = list.parse::<CpuSet>().unwrap_err().to_string();
        assert!(error.contains(list) && error.contains(cause), "{error}");
    }
}

#[test]
fn pci_ids_are_read_in_each_tools_spelling() {
    for spelling in ["0000:3b:00.0", "00000000:3B:00.0", " 3b:00.0 "] {
        assert_eq!(spelling.parse::<PciId>().unwrap().to_string(), "0000:3b:00.0");
    }
    for wrong in ["", "0", "3b:00", "100:00.0", "3b:20.0", "3b:00.8", "0:0:3b:00.0"] {
        assert!(wrong.parse::<PciId>().is_err(), "{wrong}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_cpu_list_is_the_union_of_its_ranges(ranges in vec((0..200usize, 0..20usize), 0..12)) {
        let texts: Vec<_> = ranges.iter().map(|(first, more)| format!("{first}-{}", first + more)).collect();
        let union: CpuSet = ranges.iter().flat_map(|&(first, more)| first..=first + more).collect();
        prop_assert_eq!(&cpus(&texts.join(",")), &union);
        prop_assert_eq!(cpus(&union.to_string()), union);
    }

    #[test]
    fn whatever_parses_prints_as_the_same_value(text in "[0-9, é-]{0,8}|[0-9a-g:]{0,8}:[0-2]{0,2}\\.[0-9]") {
        if let Ok(set) = text.parse::<CpuSet>() {
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
        if let Ok(id) = text.parse::<PciId>() {
            prop_assert_eq!(id.to_string().parse(), Ok(id));
        }
    }
}
