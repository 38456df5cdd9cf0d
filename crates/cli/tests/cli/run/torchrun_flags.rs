//! torchrun's command lines, with torchrun itself as the reference where it is installed.

use dist_test::skip;
use rustix::process::Signal;

use super::launchers::isolated;
use super::{run, sorted, start, works};

const SAY: &str = r#"sh -c 'echo out $LOCAL_RANK $ROLE_NAME; echo err $LOCAL_RANK >&2'"#;

#[test]
fn the_console_shows_what_torchruns_does() {
    if !works("command -v torchrun") {
        skip!("torchrun is not on the path");
    }
    for flags in [
        // torchtitan's.
        "--nproc_per_node=3 --rdzv_backend c10d --rdzv_endpoint=localhost:0 \
         --local-ranks-filter 0,2 --role rank --tee 3",
        "--nnode 1 --nproc-per 3 --standalone --monitor-interval 0.5 --role w --max_restart 1 \
         --redirects 0:1,1:3,2:2 -t 1:1",
    ] {
        let shown = |launcher| {
            let ended = isolated(&format!(
                "TMPDIR=$PWD {launcher} {flags} --local-addr 127.0.0.1 --no-python {SAY}"
            ));
            let errors = sorted(&ended.err).into_iter().filter(|line| line.contains("err "));
            (ended.lines(), Vec::from_iter(errors))
        };
        let ours = shown("distctl run");
        assert!(ours.0.len() == 2 && ours == shown("torchrun"), "{ours:?}");
    }
}

#[test]
fn output_that_is_not_shown_is_in_a_log_and_a_failure_still_quotes_it() {
    let ended = run(&format!("TMPDIR=$PWD distctl run -n 2 -r 3 {SAY} && cat distctl-*/*/*/1/*"));
    assert_eq!(ended.lines(), ["err 1", "out 1 default"]);
    assert!(ended.err.contains("is in ") && !ended.err.contains("err 1"), "{ended:?}");
    run("distctl run -n 2 --local-ranks-filter 0 sh -c 'echo why $RANK; exit $RANK'")
        .assert_fails(1, &["| why 1"]);
    for flags in ["-r 4", "--tee 0:1,x", "--local-ranks-filter a", "-m --no-python", "--no"] {
        run(&format!("distctl run {flags} true")).assert_fails(2, &[]);
    }
}

#[test]
fn a_template_makes_the_tag_and_a_role_stays_text() {
    let flags = "--log-line-prefix-template '$5 ${role_name}/$local_rank@${hostname}|'";
    let ended = run(&format!("DIST_HOST_NAME=h distctl run -t 1 --role '$rank' {flags} echo x"));
    assert_eq!(ended.lines(), ["$5 $rank/0@h|x"]);
}

#[test]
fn python_runs_a_module_and_a_script_that_names_no_interpreter() {
    let ended =
        run(r#"mkdir dir; echo 'print()' > dir/train.py; printf '#!/bin/sh\necho own' > dir/own.py
        chmod +x dir/*; export PYTHON_EXEC=echo
        distctl run dir/train.py 1 && distctl run dir/own.py && distctl run -m a.b -m 2"#);
    assert_eq!(ended.out, "dir/train.py 1\nown\n-m a.b -m 2\n");
}

#[test]
fn a_checkpoint_gets_30_s_after_term_unless_torchruns_variable_says_otherwise() {
    let job = |variables: &str| {
        let job = start(&format!(
            "{variables} exec distctl run sh -c 'trap \"sleep 12; echo saved; exit\" TERM
             echo ready; while :; do sleep 0.1; done'"
        ));
        job.lines(1);
        job.signal(Signal::TERM);
        job
    };
    let jobs = ["", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1"].map(job);
    assert_eq!(jobs.map(|mut job| job.wait().out), ["ready\nsaved\n", "ready\n"]);
    run("TORCH_ELASTIC_SHUTDOWN_TIMEOUT=soon distctl run true")
        .assert_fails(1, &["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]);
}
