//! Containers, and the limits that a site sets on a process.

use dist_test::skip;

use super::{port, run, works};

/// Runs three ranks, of which `who` first run `setup`.
fn job(variables: &str, who: &str, setup: &str) -> super::Ended {
    run(&format!(
        "{variables} distctl run -n 3 sh -c 'case $RANK in {who}) {setup};; esac; exec $WRAP all_reduce'"
    ))
}

#[test]
fn ranks_in_pid_namespaces_of_their_own_share_memory() {
    let unshare = "unshare -p -f --mount-proc";
    if !works(&format!("{unshare} true")) {
        skip!("pid namespaces need root");
    }
    job("DIST_TRANSPORT=shm", "*", &format!("WRAP=\"{unshare}\"")).assert_summed(&[0; 3]);
}

#[test]
fn a_rank_that_a_limit_keeps_from_shared_memory_uses_tcp_or_names_the_limit() {
    // Rank 0 makes the memory, of some 200 MiB.
    for (who, limit) in [("*", "-f"), ("0", "-f"), ("0", "-v"), ("1", "-v")] {
        let setup = format!("export MALLOC_ARENA_MAX=1; ulimit {limit} 150000");
        let named = [&format!("rank {} (", who.replace('*', "0")), &*format!("ulimit {limit}")];
        let ended = job("", who, &setup);
        ended.assert_summed(&[0; 3]);
        ended.assert_fails(0, &named);
        assert_eq!(ended.err.matches("uses TCP").count(), 1);
        job("DIST_TRANSPORT=shm", who, &setup).assert_fails(1, &named);
    }
}

#[test]
fn a_rank_that_may_write_no_file_is_not_killed_for_trying() {
    let nothing = "DIST_FLIGHT_DIR=flight DIST_FLIGHT_CALLS=100";
    let ended = job(nothing, "*", "ulimit -f 0");
    ended.assert_summed(&[0; 3]);
    ended.assert_fails(0, &["flight record", "ulimit -f"]);
    let needs_secret = "XDG_CONFIG_HOME=$PWD TMPDIR=$PWD distctl store serve --listen 0.0.0.0:0";
    run(&format!("(ulimit -f 0; {needs_secret} 2>&1) | cat >&2")).assert_fails(0, &["ulimit -f"]);
    job("DIST_INIT_METHOD=file://$PWD/meet", "1", "ulimit -f 0")
        .assert_fails(1, &["rank 1: ", "ulimit -f"]);
    run("said=$(ulimit -f 1; distctl run --log-dir logs seq 9999 2>&1 >/dev/null); echo $? $said >&2")
        .assert_fails(0, &["1 ", "stdout.log", "ulimit -f"]);
}

#[test]
fn launcher_and_ranks_raise_a_low_soft_limit_on_descriptors_and_name_a_hard_one() {
    let limits = run("ulimit -Sn 48; distctl run -n 40 sh -c 'ulimit -Sn'").lines();
    assert_eq!(limits, ["48"; 40]);
    job("DIST_TRANSPORT=tcp", "*", "ulimit -Sn 12").assert_summed(&[0; 3]);
    run("ulimit -n 48; distctl run -n 40 true").assert_fails(1, &["ulimit -n"]);
    for most in [4, 7, 10, 13, 16] {
        job("", "1", &format!("ulimit -n {most}"))
            .assert_fails(1, &["distctl: rank 1 (", "ulimit -n"]);
    }
}

#[test]
fn a_range_with_too_few_ports_says_so() {
    let port = port();
    job(&format!("DIST_PORT_RANGE={port}-{port}"), "*", ":")
        .assert_fails(1, &["port_range", "widen"]);
}
