//! The example that trains on three ranks.

use std::process::Command;

#[test]
fn training_lowers_the_loss_and_ends_with_the_weights_of_one_process() {
    let output = Command::new(env!("CARGO_BIN_EXE_data_parallel")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let line = String::from_utf8(output.stdout).unwrap();
    let losses = Vec::from_iter(line.split([' ', ',']).filter_map(|it| it.parse::<f64>().ok()));
    assert!(matches!(losses[..], [first, last] if last < first / 4.0), "{line}");
}
