use std::process::{Command, Output};

use serde_json::{Value, json};

fn topology(flags: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_distctl"))
        .arg("topology")
        .args(flags.split_whitespace())
        .output()
        .unwrap()
}

fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap()
}

fn parsed(flags: &str) -> Value {
    serde_json::from_slice(&topology(flags).stdout).unwrap()
}

/// The engine cases were made by TokenSpeed's `Mapping` class, the mesh cases by reshaping 0..n.
#[test]
fn matches_every_reference_case() {
    let cases = include_str!("topology.jsonl");
    assert_eq!(cases.lines().count(), 200);
    for line in cases.lines() {
        let case: Value = serde_json::from_str(line).unwrap();
        let mut flags = "--json".to_owned();
        for (name, value) in case["args"].as_object().unwrap() {
            flags +=
                &format!(" --{} {}", name.replace('_', "-"), value.to_string().trim_matches('"'));
        }
        if case["expect"] == "error" {
            let output = topology(&flags);
            assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{flags}");
            assert!(text(output.stderr).contains("nearest that work"), "{flags}");
        } else {
            assert_eq!(parsed(&flags), case["expect"], "{flags}");
        }
    }
}

#[test]
fn draws_nodes_and_groups_and_warns_of_a_tp_group_across_nodes() {
    let output = topology("--world-size 6 --attn-tp 2 --dense-tp 3 --moe-ep 6 --nnodes 2");
    let picture = text(output.stdout);
    for row in [
        "node         [0--------] [1--------]\n",
        "rank          0   1   2   3   4   5\n",
        "attn.tp=2    [a----] [b----] [c----]\n",
        "attn.dp=3     a   b   a   b   a   b\n",
    ] {
        assert!(picture.contains(row), "{picture}");
    }
    assert!(text(output.stderr).contains("attn.tp group of ranks 2-3 crosses nodes"));
}

#[test]
fn lists_one_ranks_groups_or_all_groups() {
    assert!(text(topology("--mesh dp=3,tp=2 --rank 3").stdout).contains("1  1 3 5\n"));
    assert_eq!(parsed("--world-size 6 --pp 3 --rank 3 --json")["groups"]["pp"], json!([1, 3, 5]));
    let all = json!({"groups": {"dp": [[0, 2], [1, 3]], "tp": [[0, 1], [2, 3]]}});
    assert_eq!(parsed("--mesh dp=2,tp=2 --json"), all);
}

#[test]
fn a_large_world_is_drawn_in_part() {
    let picture = text(topology("--world-size 65536 --attn-tp 8 --nnodes 8192").stdout);
    assert!(picture.contains("first 128 ranks of 65536") && picture.len() < 20_000, "{picture}");
}

#[test]
fn a_layout_is_given_in_exactly_one_way() {
    for flags in ["", "--attn-tp 2", "--mesh tp=2 --world-size 2", "--mesh tp=2 --pp 2"] {
        assert_eq!(topology(flags).status.code(), Some(2), "{flags}");
    }
}
