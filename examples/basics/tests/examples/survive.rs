//! The example that loses a rank.

use std::process::{Command, Stdio};

#[test]
fn the_survivors_finish_with_the_total_of_a_run_that_lost_nobody() {
    let directory = tempfile::tempdir().unwrap();
    let start = |rank: usize| {
        Command::new(env!("CARGO_BIN_EXE_survive"))
            .envs([("RANK", &*rank.to_string()), ("WORLD_SIZE", "4"), ("DIST_TIMEOUT", "60")])
            .env("DIST_INIT_METHOD", format!("file://{}/store", directory.path().display()))
            .current_dir(&directory)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let [survivors @ .., lost] = [0, 1, 2, 3].map(start).map(|it| it.wait_with_output().unwrap());
    assert!(!lost.status.success());
    for survivor in &survivors {
        let complaint = String::from_utf8_lossy(&survivor.stderr);
        assert!(survivor.status.success(), "{complaint}");
        assert!(complaint.starts_with("rank 3 (") && complaint.contains(" died "), "{complaint}");
    }
    let summary = String::from_utf8_lossy(&survivors[0].stdout);
    assert_eq!(summary, "ranks [0, 1, 2] finished 10 steps with a total of 5005000\n");
}
