use std::process::Command;

use serde_json::{Value, json};

use crate::{PROGRAM, complaint, model_or_skip, reference, variant};

/// Checks the tokens, and that no rank read more than `most_mib` of the model's 312.
fn matches_transformers(tp: usize, pp: usize, most_mib: usize) {
    let (folder, reference) = (model_or_skip!(), reference());
    let cases = reference["cases"].as_array().unwrap();
    let output = Command::new(PROGRAM)
        .args(["generate", "--json", "--max-tokens", &reference["max_tokens"].to_string()])
        .args(["--tp", &tp.to_string(), "--pp", &pp.to_string()])
        .args(cases.iter().map(|case| case["prompt"].as_str().unwrap()))
        .arg("--model")
        .arg(folder)
        .output()
        .unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");

    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let ours = lines.map(Result::unwrap).map(
        |line| json!({"prompt": line["prompt"], "tokens": line["tokens"], "text": line["text"]}),
    );
    assert_eq!(&ours.collect::<Vec<_>>(), cases);

    let loaded = log.lines().filter_map(|line| line.strip_suffix(" MiB")?.rsplit(' ').next());
    let loaded: Vec<usize> = loaded.map(|mib| mib.parse().unwrap()).collect();
    assert_eq!(loaded.len(), tp * pp, "{log}");
    assert!(loaded.iter().all(|&mib| mib <= most_mib), "{log}");
}

#[test]
fn one_process_matches_transformers() {
    matches_transformers(1, 1, 312);
}

#[test]
fn tp_2_matches_transformers() {
    matches_transformers(2, 1, 160);
}

#[test]
fn tp_3_matches_transformers() {
    matches_transformers(3, 1, 110);
}

#[test]
fn pp_2_matches_transformers() {
    matches_transformers(1, 2, 313);
}

#[test]
fn tp_2_by_pp_2_matches_transformers() {
    matches_transformers(2, 2, 160);
}

#[test]
fn prompts_that_outnumber_the_pipeline_get_the_tokens_that_each_would_alone() {
    let (folder, reference) = (model_or_skip!(), reference());
    let cases = reference["cases"].as_array().unwrap().iter().cycle().take(11);
    let output = Command::new(PROGRAM)
        .args(["generate", "--json", "--max-tokens", "5", "--pp", "3", "--batch", "2"])
        .args(cases.clone().map(|case| case["prompt"].as_str().unwrap()))
        .arg("--model")
        .arg(folder)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let expected = cases.map(|case| json!(case["tokens"].as_array().unwrap()[..5]));
    assert_eq!(
        Vec::from_iter(lines.map(|line| line.unwrap()["tokens"].take())),
        Vec::from_iter(expected)
    );
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let folder = model_or_skip!();
    let relu = variant(&folder, "activation_function", json!("relu"));
    let wider = variant(&folder, "n_embd", json!(780));
    let refusals = [
        (&*folder, ["--tp", "13"], "--tp must be 1 to 12"),
        (&*folder, ["--pp", "0"], "--pp must be 1 to 6"),
        (&*folder, ["--max-tokens", "1024"], "pass the model's 1024 positions"),
        (relu.path(), ["--tp", "1"], "activation_function is \"relu\""),
        (wider.path(), ["--tp", "2"], "config.json implies [50257, 780]"),
    ];
    for (model, flags, cause) in refusals {
        let mut command = Command::new(PROGRAM);
        let log =
            complaint(command.args(["generate", "Hello"]).args(flags).arg("--model").arg(model));
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
#[cfg(not(feature = "cuda"))]
fn a_build_without_cuda_says_so_before_it_fetches_a_model() {
    let arguments = ["generate", "Hello", "--device", "cuda", "--model", "no/such-model"];
    let log = complaint(Command::new(PROGRAM).args(arguments));
    assert!(log.contains("build with --features cuda"), "{log}");
}
