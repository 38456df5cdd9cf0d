use std::process::{Command, Output};

use serde_json::Value;

fn bench(flags: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_distctl"));
    command.args(["bench", "--seconds", "0.001"]).args(flags.split(' ')).output().unwrap()
}

fn stdout(flags: &str) -> String {
    let output = bench(flags);
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn json_has_a_line_for_each_operation_and_rounded_size() {
    let text = stdout("-n 3 --sizes 8,1000 --json");
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["ranks"] == 3 && line["median_us"].as_f64() > Some(0.0)));
    let cells =
        lines.iter().map(|line| format!("{} {}", line["op"].as_str().unwrap(), line["bytes"]));
    assert_eq!(
        cells.collect::<Vec<_>>().join(", "),
        "all_reduce 8, all_reduce 1000, all_gather 12, all_gather 996, reduce_scatter 12, \
         reduce_scatter 996, broadcast 8, broadcast 1000, all_to_all 12, all_to_all 996, \
         barrier 0, ping_pong 8, ping_pong 1000"
    );
}

#[test]
fn results_check_out_for_other_types_transports_and_buffers() {
    for flags in [
        "--dtype bf16 --reduce avg --transport TCP",
        "--dtype i8 --reduce product --backend gloo",
        "--dtype u64 --reduce xor --shared-buffers",
    ] {
        let table =
            stdout(&format!("-n 3 --ops all_reduce,reduce_scatter,reduce --sizes 48K {flags}"));
        assert!(table.contains("busbw (GB/s)") && table.matches(" 49152 ").count() == 3, "{table}");
    }
}

#[test]
fn bad_usage_exits_with_two_and_says_why() {
    for (flags, cause) in [
        ("--reduce xor", "f32 cannot be reduced by xor"),
        ("--sizes 0", "at least 1 byte"),
        ("--ops allreduce", "all_reduce"),
    ] {
        let output = bench(flags);
        assert_eq!(output.status.code(), Some(2));
        assert!(String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}

#[test]
fn a_settings_file_in_the_current_directory_cannot_name_a_library_to_load() {
    let directory = tempfile::tempdir().unwrap();
    let settings = "backend = 'nccl'\n[nccl]\nlibrary = './libnccl.so.2'\n";
    std::fs::write(directory.path().join("dist.toml"), settings).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_distctl"));
    let output = command.arg("bench").current_dir(&directory).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(said.contains("sets nccl.library, but is not trusted"), "{said}");
}
