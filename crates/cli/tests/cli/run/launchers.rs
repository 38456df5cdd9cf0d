//! The same example under real Slurm, MPI launchers and torchrun, and PyTorch under ours.

use dist_test::skip;

use super::{Ended, run, works};

pub(super) const MPI: &str = "export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1";

/// The first of `names` that is on the path and whose version says `says`.
fn launcher(names: &[&'static str], says: &str) -> Option<&'static str> {
    names.iter().copied().find(|name| run(&format!("{name} --version")).out.contains(says))
}

pub(super) fn open_mpi() -> Option<&'static str> {
    launcher(&["mpirun.openmpi", "mpirun"], "Open MPI")
}

fn here_document(script: &str) -> String {
    format!("cat > script <<'END_OF_SCRIPT'\n{script}\nEND_OF_SCRIPT\n")
}

/// Runs a script with no network but loopback, where that is permitted: peers listen widely.
pub(super) fn isolated(script: &str) -> Ended {
    let inside = match works("unshare --net ip link set lo up") {
        true => "unshare --net sh -c 'ip link set lo up && exec sh script'",
        false => "sh script",
    };
    run(&format!("export GLOO_SOCKET_IFNAME=lo; {}{inside}", here_document(script)))
}

/// Runs each step on one cluster of two nodes. `None` means that this host cannot run Slurm.
pub(super) fn under_slurm<const N: usize>(steps: [&str; N]) -> Option<[Ended; N]> {
    let lines = steps
        .iter()
        .enumerate()
        .map(|(n, step)| format!("({step}) >{n}.out 2>{n}.err; echo $? >{n}.code"));
    let script = here_document(&lines.collect::<Vec<_>>().join("\n"));
    let mut cluster =
        super::start(&format!("{script}bash \"$PROJECT/xtask/tools/with-slurm\" sh script"));
    let ended = cluster.wait();
    (ended.code != Some(77)).then(|| {
        ended.lines();
        std::array::from_fn(|n| {
            let [code, out, err] =
                ["code", "out", "err"].map(|it| cluster.read(&format!("{n}.{it}")));
            Ended { code: code.trim().parse().ok(), out, err }
        })
    })
}

#[test]
fn slurm_starts_the_ranks_itself_or_one_launcher_on_each_node() {
    let Some([block, cyclic, uneven, one_node, launchers, crowded, batch, named]) = under_slurm([
        "srun -N 2 --ntasks-per-node 2 -m block all_reduce",
        "srun -N 2 --ntasks-per-node 2 -m cyclic all_reduce",
        "srun -N 2 -n 3 -m block all_reduce",
        "srun -N 1 -n 2 all_reduce",
        "srun -N 2 --ntasks-per-node 1 distctl run -n 2 all_reduce",
        "srun -N 1 -n 2 distctl run -n 2 all_reduce",
        "sbatch --quiet --wait -N 2 -n 4 -o batch --wrap all_reduce >&2 && cat batch",
        "DIST_LAUNCHER=slurm salloc -N 2 all_reduce",
    ]) else {
        skip!("Slurm is not installed, or this is not root");
    };
    block.assert_summed(&[0, 0, 1, 1]);
    cyclic.assert_summed(&[0, 1, 0, 1]);
    uneven.assert_summed(&[0, 0, 1]);
    one_node.assert_summed(&[0, 0]);
    launchers.assert_summed(&[0, 0, 1, 1]);
    crowded.assert_fails(1, &["--ntasks-per-node=1"]);
    batch.assert_summed(&[0]);
    named.assert_fails(1, &["srun"]);
}

#[test]
fn open_mpi_across_nodes_needs_an_address_and_then_works_out_the_nodes() {
    let Some(mpirun) = open_mpi() else { skip!("Open MPI is not installed") };
    let on_two_nodes =
        |rest| format!("{MPI}; salloc -Q -N 2 --ntasks-per-node 2 {mpirun} --bind-to none {rest}");
    let Some([ranks, launchers, lost]) = under_slurm([
        &on_two_nodes("--map-by node -n 4 -x MASTER_ADDR=gpu-a100-01 all_reduce"),
        &on_two_nodes("--map-by node -n 2 distctl run -n 2 --master-addr gpu-a100-01 all_reduce"),
        &on_two_nodes("--map-by node -n 2 all_reduce"),
    ]) else {
        skip!("Slurm is not installed, or this is not root");
    };
    ranks.assert_summed(&[0, 1, 0, 1]);
    launchers.assert_summed(&[0, 0, 1, 1]);
    if lost.code == Some(0) {
        // Built with the mpi feature.
        return lost.assert_summed(&[0, 1]);
    }
    lost.assert_fails(1, &["MASTER_ADDR", "mpi"]);
}

#[test]
fn open_mpi_on_one_node_needs_no_address() {
    let Some(mpirun) = open_mpi() else { skip!("Open MPI is not installed") };
    let mpirun = format!("{MPI}; {mpirun} --oversubscribe");
    isolated(&format!("{mpirun} -n 3 all_reduce")).assert_summed(&[0; 3]);
    isolated(&format!("{mpirun} -n 2 distctl run -n 2 all_reduce")).assert_summed(&[0, 0, 1, 1]);
}

#[test]
fn mpich_jobs_on_one_node_stay_apart_with_no_job_id() {
    let Some(mpiexec) = launcher(&["mpiexec.mpich", "mpiexec"], "HYDRA") else {
        skip!("MPICH is not installed");
    };
    // The wrapper gives each rank another parent.
    let both = format!(
        "{mpiexec} -n 2 all_reduce >/dev/null & {mpiexec} -n 3 sh -c 'all_reduce; exit $?' && wait $!"
    );
    isolated(&both).assert_summed(&[0; 3]);
}

#[test]
fn under_torchrun_ranks_use_its_store_also_after_a_restart() {
    if !works("command -v torchrun") {
        skip!("torchrun is not on the path");
    }
    let ended = isolated(
        r#"torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 --max-restarts 1 --no-python sh -c '
           [ $TORCHELASTIC_USE_AGENT_STORE = True ] || exit
           [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec all_reduce
           [ $RANK != 2 ] || { sleep 1; exit 1; }
           exec all_reduce'"#,
    );
    ended.assert_summed(&[0; 3]);
}

#[test]
fn a_pytorch_script_runs_under_our_launcher_on_two_nodes_and_after_a_restart() {
    if !works("python3 -c 'import importlib.util as u; assert u.find_spec(\"torch\")'") {
        skip!("python3 has no PyTorch");
    }
    let script = "\"$PROJECT/crates/cli/tests/cli/run/gloo_script.py\"";
    let restarted = isolated(&format!("distctl run -n 2 --max-restarts 1 {script} die"));
    assert_eq!(restarted.lines(), ["attempt 1, rank 0: sum 3", "attempt 1, rank 1: sum 3"]);
    let node = format!(
        "distctl run --nnodes 2 --rdzv-endpoint 127.0.0.1:{} python3 {script}",
        super::port()
    );
    let two_nodes = isolated(&format!("{node} & {node} && wait $!"));
    assert_eq!(two_nodes.lines(), ["attempt 0, rank 0: sum 3", "attempt 0, rank 1: sum 3"]);
}
