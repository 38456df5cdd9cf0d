use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dist_launch::ProcessTree;

const LONG: Duration = Duration::from_secs(30);

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).stdout(Stdio::piped());
    command
}

fn lines(tree: &mut ProcessTree, count: usize) -> Vec<String> {
    BufReader::new(tree.stdout.take().unwrap()).lines().take(count).map(Result::unwrap).collect()
}

fn is_running(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
#[cfg(target_os = "linux")]
fn dropping_ends_descendants_that_left_the_group_or_their_parent() {
    let mut tree = ProcessTree::spawn(&mut shell(
        "nap='echo $$; exec sleep 60'
         sh -c \"$nap\" &
         (setsid sh -c \"$nap\" &)
         (env -i /bin/sh -c \"$nap\" &)
         setsid env -i /bin/sh -c \"$nap\" &
         wait",
    ))
    .unwrap();
    let pids = lines(&mut tree, 4);
    assert_eq!(pids.iter().filter(|pid| is_running(pid)).count(), 4);
    drop(tree);
    let start = Instant::now();
    while pids.iter().any(|pid| is_running(pid)) {
        assert!(start.elapsed() < LONG, "some of {pids:?} live on");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn trees_from_one_command_end_separately() {
    let mut command = shell("exec sleep 60");
    let first = ProcessTree::spawn(&mut command).unwrap();
    let mut second = ProcessTree::spawn(&mut command).unwrap();
    drop(first);
    assert_eq!(second.wait_for_exit(Duration::from_millis(100)), Ok(None));
}

#[test]
fn terminate_asks_first_and_then_kills() {
    let mut polite =
        ProcessTree::spawn(&mut shell("trap 'exit 7' TERM; echo; while :; do sleep 0.1; done"))
            .unwrap();
    lines(&mut polite, 1);
    assert_eq!(polite.terminate(LONG).unwrap().code(), Some(7));
    let mut deaf = ProcessTree::spawn(&mut shell("trap '' TERM; echo; sleep 60")).unwrap();
    lines(&mut deaf, 1);
    assert_eq!(deaf.terminate(Duration::from_millis(50)).unwrap().signal(), Some(9));
}

#[test]
fn a_missing_program_is_named() {
    let error = ProcessTree::spawn(&mut Command::new("/no/such/program")).unwrap_err();
    assert!(error.message().contains("/no/such/program"), "{error}");
}
