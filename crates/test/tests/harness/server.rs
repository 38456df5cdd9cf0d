use std::time::{Duration, Instant};

use dist_core::ErrorKind;
use dist_test::ServerCommand;

use crate::fake_server::command;
use crate::{assert_eventually, assert_mentions, has_ended};

#[test]
fn servers_start_side_by_side_once_they_are_healthy() {
    let servers = ["slow", "plain"].map(|behaviour| command(behaviour, "").start().unwrap());
    assert_ne!(servers[0].port(), servers[1].port());
    assert_mentions(&servers[0].output(), &["listening as slow"]);
    for server in &servers {
        let client = ureq::Agent::from(ureq::Agent::config_builder().proxy(None).build());
        assert_eq!(client.get(server.url("/health")).call().unwrap().status(), 200);
    }
}

#[test]
fn a_port_in_the_arguments_is_refused() {
    let refusal = |command: ServerCommand| command.start().unwrap_err().kind();
    let command = ServerCommand::new("true");
    assert_eq!(refusal(command.clone().args(["--port", "80"])), ErrorKind::InvalidArgument);
    assert_eq!(refusal(command.clone().args(["--port=80"])), ErrorKind::InvalidArgument);
    assert_eq!(
        refusal(command.clone().port_flag("-p").args(["-p", "1"])),
        ErrorKind::InvalidArgument
    );
    assert_eq!(refusal(command.args(["--port-file"])), ErrorKind::Unavailable);
}

#[test]
fn an_exit_fails_early_with_the_output_even_with_status_0() {
    let started = Instant::now();
    let error = command("plain", "echo to out; echo to err >&2; exit 0").start().unwrap_err();
    assert_mentions(error.message(), &["exit status: 0", "----\nto out\nto err\n"]);
    assert!(started.elapsed() < Duration::from_secs(60));
}

#[test]
fn a_missing_program_is_named() {
    let error = ServerCommand::new("no-such-server").start().unwrap_err();
    assert_mentions(error.message(), &["no-such-server"]);
}

#[test]
fn a_steady_503_ends_at_the_deadline() {
    let error = command("unready", "").deadline(Duration::from_secs(3)).start().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_mentions(error.message(), &["within 3s", "503", "listening as unready"]);
}

#[test]
fn dropping_sends_term_and_then_kills_the_whole_tree() {
    let directory = tempfile::tempdir().unwrap();
    let prelude = r#"
        (trap 'echo > "$DIR/term"; exit' TERM; echo > "$DIR/ready"; sleep 600 & wait) &
        trap '' TERM
        setsid sleep 600 &
        echo $! > "$DIR/escaped""#;
    let command = command("plain", prelude).env("DIR", directory.path());
    let server = command.grace(Duration::from_secs(2)).start().unwrap();
    assert_eventually("the trap is set", || directory.path().join("ready").exists());
    let escaped = std::fs::read_to_string(directory.path().join("escaped")).unwrap();
    let pids = [server.id().to_string(), escaped];
    assert!(!pids.iter().any(|pid| has_ended(pid)));
    drop(server);
    assert!(directory.path().join("term").exists());
    assert_eventually("the tree is gone", || pids.iter().all(|pid| has_ended(pid)));
}
