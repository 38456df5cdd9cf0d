use std::process::Command;

#[test]
fn hello_started_alone_sums_on_four_ranks() {
    let output = Command::new(env!("CARGO_BIN_EXE_hello")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(
        String::from_utf8_lossy(&output.stdout),
        "rank 0 of 4: pair [0, 1] sums to 3, the world to 10 (checked)\n\
         rank 1 of 4: pair [0, 1] sums to 3, the world to 10 (checked)\n\
         rank 2 of 4: pair [2, 3] sums to 7, the world to 10 (checked)\n\
         rank 3 of 4: pair [2, 3] sums to 7, the world to 10 (checked)\n"
    );
}

#[test]
#[cfg(target_os = "linux")]
fn spawn_needs_no_directory_and_names_a_limit_on_file_size() {
    let hello = |before: &str| {
        let script = format!("{before} exec \"$0\"");
        Command::new("sh").args(["-c", &script, env!("CARGO_BIN_EXE_hello")]).output().unwrap()
    };
    let homeless = hello("TMPDIR=/absent XDG_CONFIG_HOME=/dev/null");
    assert!(homeless.status.success() && homeless.stderr.is_empty(), "{homeless:?}");
    let limited = hello("ulimit -f 0;");
    assert!(String::from_utf8_lossy(&limited.stderr).contains("ulimit -f"), "{limited:?}");
}
