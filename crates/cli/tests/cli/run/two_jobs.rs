//! The example in which a trainer updates a server's weights, each under its own launcher.

use std::time::{Duration, Instant};

use dist_runtime::{Environment, Init};
use dist_test::skip;

use super::launchers::{MPI, isolated, open_mpi, under_slurm};
use super::{Ended, port, start, works};

const PRELUDE: &str = r#"export WEIGHTS_SECRET=hush-hush
    await() {
        for _ in $(seq 1200); do [ "$(grep -c "$1" $2)" -ge ${3:-1} ] && return; sleep 0.05; done
        echo "no $1 in $2" >&2; cat answers complaints trainer >&2; exit 1
    }
    ask() { echo $1 >&3; await "^$1:" answers; }
    mkfifo requests; touch answers complaints trainer"#;

/// Asks before, during and after an update whose trainer is killed, and after the next one.
fn script(server: &str, trainer: &str) -> String {
    let at = format!("127.0.0.1:{}", port());
    format!(
        r#"{PRELUDE}
        {server} update_weights serve {at} <requests >answers 2>complaints & serving=$!
        exec 3>requests
        ask 1
        {trainer} update_weights train {at} 2 7 600 >trainer 2>&1 </dev/null 3>&- & training=$!
        await ^halfway trainer
        ask 2
        kill -9 $(sed -n 's/^halfway, pid //p' trainer)
        wait $training && exit 1
        await 'no update' complaints 2
        ask 3
        {trainer} update_weights train {at} 2 9 >&2 </dev/null 3>&- || exit
        ask 4
        exec 3>&-
        wait $serving && cat answers && cat complaints trainer >&2"#
    )
}

#[track_caller]
fn check(ended: &Ended) {
    // Each of two ranks has every other of 2^17 weights: all 1 at first, then `9 + index`.
    let half = 1_u64 << 16;
    let old = |input| format!("{input}: {:?} by version 0", [input * half; 2]);
    let new = [0, 1].map(|rank| 4 * (half * (9 + rank) + half * (half - 1)));
    assert_eq!(ended.lines(), [old(1), old(2), old(3), format!("4: {new:?} by version 9")]);
    let names_the_trainer = |line: &&str| line.contains("rank 0 (") && line.contains("group joint");
    assert_eq!(ended.err.lines().filter(names_the_trainer).count(), 2, "{}", ended.err);
    assert!(!ended.err.contains("hush-hush"));
}

#[test]
fn a_server_keeps_its_weights_whole_when_the_trainer_dies_and_takes_the_next_ones() {
    check(&isolated(&script("distctl run -n 2", "distctl run -n 3")));
}

/// Asks once, after `earlier` and an update to `version` that the server's rank 0 alone has whole.
/// Its rank 1 is stopped, and this process has that place until the trainer is killed.
fn after_an_update_of_one_rank(earlier: Option<u64>, version: u64) -> Vec<String> {
    let (at, dir) = (format!("127.0.0.1:{}", port()), tempfile::tempdir().unwrap());
    let progress = dir.path().join("progress");
    let (file, train) =
        (progress.display(), format!("distctl run -n 1 update_weights train {at} 2"));
    let earlier = earlier.map_or("true".into(), |version| format!("{train} {version}"));
    let mut jobs = start(&format!(
        r#"{PRELUDE}
        distctl run -n 2 sh -c 'echo $$ >pid$RANK; exec update_weights serve {at}' \
            <requests >answers 2>complaints & serving=$!
        exec 3>requests
        ask 0
        {earlier} >&2 </dev/null 3>&- || exit
        kill -STOP $(cat pid1); touch {file}
        {train} {version} >trainer 2>&1 </dev/null 3>&- & training=$!
        await received {file}; await ^halfway trainer
        kill -9 $(sed -n 's/^halfway, pid //p' trainer)
        wait $training
        await 'no update.*barrier' complaints
        kill -CONT $(cat pid1)
        ask 1
        exec 3>&-
        wait $serving && tail -n 1 answers"#
    ));
    let began = Instant::now();
    while !progress.exists() {
        assert!(began.elapsed() < Duration::from_secs(60), "the server never got that far");
        std::thread::sleep(Duration::from_millis(20));
    }
    let own = Init::new().environment(Environment::default()).timeout(Duration::from_secs(60));
    let joint = Init::new().rank(2).world_size(3);
    let joint = joint.connect_jobs(&own.connect().unwrap(), &at, "hush-hush").unwrap();
    joint.broadcast(&mut [0_u64; 2], 0).unwrap();
    (0..8).for_each(|_| joint.broadcast(&mut vec![0_u64; 1 << 14], 0).unwrap());
    // Lets the server's rank 0 finish the last layer.
    std::thread::sleep(Duration::from_millis(500));
    std::fs::write(&progress, "received\n").unwrap();
    jobs.wait().lines().iter().map(ToString::to_string).collect()
}

#[test]
fn an_update_that_only_some_ranks_have_does_not_undo_the_one_before() {
    let half = 1_u64 << 16;
    let outputs = [0, 1].map(|rank| half * (7 + rank) + half * (half - 1));
    assert_eq!(after_an_update_of_one_rank(Some(7), 9), [format!("1: {outputs:?} by version 7")]);
}

#[test]
fn ranks_do_not_mix_two_updates_of_one_version() {
    assert_eq!(after_an_update_of_one_rank(None, 0), ["1: [65536, 65536] by version 0"]);
}

#[test]
fn a_trainer_under_torchrun_updates_a_server_under_mpirun() {
    let Some(mpirun) = open_mpi().filter(|_| works("command -v torchrun")) else {
        skip!("Open MPI or torchrun is not on the path");
    };
    let torchrun = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python";
    let script = script(&format!("{mpirun} --oversubscribe -n 2"), torchrun);
    check(&isolated(&format!("{MPI}\n{script}")));
}

#[test]
fn one_slurm_step_updates_another() {
    let srun = "srun --overlap --kill-on-bad-exit -N 2 -n 2";
    let script = script(srun, srun);
    let step = format!("cat >two <<'END'\n{script}\nEND\nsalloc -Q -N 2 -n 2 sh two");
    let Some([ended]) = under_slurm([&step]) else {
        skip!("Slurm is not installed, or this is not root");
    };
    check(&ended);
}
