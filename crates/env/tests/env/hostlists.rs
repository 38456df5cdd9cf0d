use dist_core::ErrorKind;
use dist_env::{MAX_HOSTS, expand_hostlist};
use proptest::prelude::*;

use crate::{assert_refused, cases, seeded};

#[test]
fn lists_expand_as_scontrol_expands_them() {
    let cases = cases(include_str!("data/hostlists.jsonl"));
    assert_eq!(cases.len(), 18);
    for case in cases {
        let expanded = expand_hostlist(case["hostlist"].as_str().unwrap());
        assert_eq!(expanded.map_or("error".into(), serde_json::Value::from), case["expect"]);
    }
}

#[test]
fn text_may_follow_the_last_bracket() {
    assert_eq!(expand_hostlist("node[1-2].example").unwrap(), ["node1.example", "node2.example"]);
}

#[test]
fn broken_lists_say_what_is_wrong() {
    assert_refused(expand_hostlist("n[1-2"), &["never closed"]);
    assert_refused(expand_hostlist("n1-2]"), &["closes nothing"]);
    assert_refused(expand_hostlist("n[[1-2]]"), &["not a number"]);
    assert_refused(expand_hostlist(" , "), &["no host"]);
}

#[test]
fn huge_lists_are_refused_unexpanded() {
    assert_eq!(expand_hostlist(&format!("n[1-{MAX_HOSTS}]")).unwrap().len(), MAX_HOSTS);
    let long_names = format!("{}[1-100000]", "n".repeat(100_000));
    let one_more = format!("n[0-{MAX_HOSTS}]");
    for list in [&one_more, "n[0-18446744073709551615]", "a[1-999]b[1-999]c[1-999]", &long_names] {
        assert_eq!(expand_hostlist(list).unwrap_err().kind(), ErrorKind::LimitExceeded);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn compressed_names_expand_to_themselves(
        runs in prop::collection::vec(("[a-z][a-z0-9-]{0,5}", 0..200u32, 0..12u32, 0..5usize), 1..5),
    ) {
        let (mut patterns, mut names) = (Vec::new(), Vec::new());
        for (stem, first, more, width) in runs {
            patterns.push(format!("{stem}[{first:0width$}-{:0width$}]", first + more));
            names.extend((first..=first + more).map(|n| format!("{stem}{n:0width$}")));
        }
        prop_assert_eq!(expand_hostlist(&patterns.join(",")).unwrap(), names);
    }

    #[test]
    fn any_text_gives_plain_names_or_an_error(text in r"[né0-9,\[\] -]{0,14}") {
        for name in expand_hostlist(&text).unwrap_or_default() {
            prop_assert!(!name.is_empty() && !name.contains(['[', ']', ',', ' ']));
        }
    }
}
