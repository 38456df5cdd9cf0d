//! Jobs in namespaces of their own: a cut network, and what a killed job leaves behind.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use dist_runtime::ErrorKind::PeerLost;
use dist_runtime::{Init, ReduceOp, init};
use dist_test::Ranks;

use crate::process::{die, note_the_time, shared_mappings, time_since_noted};
use crate::{LONG, Layout, assert_fails, await_ranks, reach, sum};

/// The id of the process that runs the test in its namespaces.
const ISOLATED: &str = "FAULT_TEST_ISOLATED";
const OWN_HOST: &str = "FAULT_TEST_OWN_HOST";

fn succeeds(command: &str) -> bool {
    let mut words = command.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status();
    status.is_ok_and(|status| status.success())
}

#[track_caller]
fn run(command: &str) {
    assert!(succeeds(command), "{command}");
}

/// Runs the test again with a network, mounts and IPC of its own, where `set_up` has been run.
fn isolated(set_up: &[&str], test: impl FnOnce(&str)) {
    const UNSHARE: &str = "unshare --map-root-user --net --mount --ipc";
    if let Ok(owner) = env::var(ISOLATED) {
        if owner.is_empty() {
            ["ip link set lo up"].iter().chain(set_up).for_each(|command| run(command));
            return test(&std::process::id().to_string());
        }
        return test(&owner);
    }
    if !set_up.iter().all(|command| succeeds(&format!("{UNSHARE} {command}"))) {
        dist_test::skip!("needs namespaces in which to run {set_up:?}");
    }
    let mut again = Command::new("env");
    again.args(UNSHARE.split(' ')).arg(env::current_exe().unwrap()).env(ISOLATED, "");
    let output = again.args(["--exact", thread::current().name().unwrap()]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

/// Starts this rank anew in a network namespace, on the bridge in that of process `owner`.
fn become_a_host(rank: usize, owner: &str) {
    if env::var_os(OWN_HOST).is_none() {
        let mut again = Command::new("unshare");
        panic!("{}", again.arg("--net").args(env::args_os()).env(OWN_HOST, "1").exec());
    }
    run(&format!("ip link add wire type veth peer name port{rank} netns {owner}"));
    run(&format!("nsenter --target {owner} --net ip link set port{rank} master switch up"));
    run(&format!("ip address add 192.0.2.{}/24 dev wire", rank + 1));
    run("ip link set wire up");
    run("ip link set lo up");
}

#[test]
fn a_cut_network_is_found_within_keepalive_and_a_busy_rank_is_left_alone() {
    const KEEPALIVE: Duration = Duration::from_secs(4);
    isolated(&["ip link add switch up type bridge", "nft list ruleset"], |owner| {
        Ranks::new(4).env(ISOLATED, owner).run_bare(|rank| {
            become_a_host(rank, owner);
            let init = Init::new().method("tcp://192.0.2.1:29500").set("store_host", "auto");
            let world = init.set("keepalive", KEEPALIVE.as_secs()).timeout(LONG).connect()?;
            // The others fill the sockets to rank 1, and hear nothing from it.
            match rank {
                0 => world.send(&vec![1_u8; 32 << 20], 1, 0)?,
                1 => {
                    thread::sleep(KEEPALIVE + KEEPALIVE / 4);
                    world.recv(&mut vec![0_u8; 32 << 20], 0, 0)?;
                }
                _ => {}
            }
            sum(&world, 1000)?;
            reach(world.job(), "summed")?;
            if rank == 2 {
                await_ranks(world.job(), "summed", 0..4)?;
                run("nft add table inet cut");
                note_the_time(world.job())?;
                let chain = |hook| format!("add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; policy drop ; }}");
                run(&format!("nft {} ; {}", chain("input"), chain("output")));
                // What the others sent before the cut may be enough for one more sum.
                let outcome = sum(&world, 1000).and_then(|()| sum(&world, 1000));
                assert_eq!(outcome.unwrap_err().kind(), PeerLost);
                return Ok(());
            }
            assert_fails(sum(&world, 1000), PeerLost, 2, &["cannot be reached from rank"]);
            let delay = time_since_noted(world.job())?;
            assert!(delay < KEEPALIVE, "{delay:?}");
            let rest = world.shrink(LONG)?;
            assert_eq!(rest.members(), [0, 1, 3]);
            Ok(sum(&rest, 1000)?)
        });
    });
}

#[test]
fn shared_memory_needs_no_room_in_dev_shm_and_a_killed_job_leaves_none() {
    isolated(&["mount -t tmpfs -o size=4k tmpfs /dev/shm"], |owner| {
        let outcome = Layout::Shm.ranks(4).env(ISOLATED, owner).try_run_bare(|_| {
            let world = init()?;
            let mut buffer = world.alloc_shared::<f32>(1 << 20)?;
            buffer.fill(1.0);
            world.all_reduce(&mut *buffer, ReduceOp::Sum)?;
            assert!(buffer.is_shared() && *buffer == vec![4.0; 1 << 20]);
            sum(&world, 1 << 18)?;
            let mappings = shared_mappings();
            let is_nameless = |line: &String| line.ends_with("/memfd:dist (deleted)");
            assert!(mappings.len() == 2 && mappings.iter().all(is_nameless), "{mappings:?}");
            assert!(fs::read_to_string("/proc/net/unix")?.contains("@dist-"));
            reach(world.job(), "checked")?;
            await_ranks(world.job(), "checked", 0..4)?;
            die()
        });
        let report = outcome.unwrap_err().to_string();
        assert!(report.contains("SIGKILL") && !report.contains("panicked"), "{report}");
        assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 0);
        assert_eq!(fs::read_to_string("/proc/sysvipc/shm").unwrap().lines().count(), 1);
        assert!(!fs::read_to_string("/proc/net/unix").unwrap().contains("@dist-"));
    });
}
