use std::process::{Command, Output};

use crate::assert_mentions;

/// Runs one of the ignored tests below, with its output captured as `cargo test` does.
fn run(test: &str, ci: &str) -> (bool, String) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([&format!("skips::{test}"), "--exact", "--ignored"]).env("CI", ci);
    let Output { status, stdout, stderr } = command.output().unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

#[test]
#[ignore = "run by another test"]
fn lacks_a_tool() {
    dist_test::isolated(|| dist_test::skip!("needs {}", "a loom"));
}

#[test]
#[ignore = "run by another test"]
fn lacks_gpus() {
    dist_test::skip_without_gpu!(1000);
    panic!("the test went on");
}

#[test]
fn a_skip_is_visible_even_from_a_body_and_fails_in_ci() {
    let (passed, output) = run("lacks_a_tool", "");
    assert!(passed, "{output}");
    assert_mentions(&output, &["SKIPPED skips::lacks_a_tool: needs a loom"]);
    let (passed, output) = run("lacks_a_tool", "true");
    assert!(!passed, "{output}");
    assert_mentions(&output, &["may not skip when CI=true", "needs a loom"]);
}

#[test]
fn missing_gpus_skip_in_ci_too() {
    let (passed, output) = run("lacks_gpus", "true");
    assert!(passed, "{output}");
    assert_mentions(&output, &["SKIPPED skips::lacks_gpus: needs 1000 GPUs, found"]);
}
