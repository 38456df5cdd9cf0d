//! Tests on real weights, which are downloaded once.

mod generate;
mod http;
mod hub;
mod serve;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpt2");
const MODEL: &str = "distilbert/distilgpt2";

/// What `record_reference.py` printed.
fn reference() -> Value {
    serde_json::from_str(include_str!("reference.json")).unwrap()
}

/// The model's folder. Without it, the test skips.
macro_rules! model_or_skip {
    () => {
        match dist_gpt2::hub::fetch(crate::MODEL) {
            Ok(folder) => folder,
            Err(cause) => dist_test::skip!("{cause:#}"),
        }
    };
}
pub(crate) use model_or_skip;

/// A folder like `original`, but for a `config.json` with `key` set to `value`.
fn variant(original: &Path, key: &str, value: Value) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["tokenizer.json", "model.safetensors"] {
        std::os::unix::fs::symlink(original.join(file), folder.path().join(file)).unwrap();
    }
    let config = std::fs::read(original.join("config.json")).unwrap();
    let mut config: Value = serde_json::from_slice(&config).unwrap();
    config[key] = value;
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// The standard error of a command that must fail.
#[track_caller]
fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}
