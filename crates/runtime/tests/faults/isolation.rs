//! Jobs in namespaces of their own: a cut network, and what a killed job leaves behind.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use dist_runtime::ErrorKind::PeerLost;
use dist_runtime::{Init, ReduceOp, Result, init};
use dist_test::Ranks;

use crate::process::{die, introduce, note_the_time, shared_mappings, time_since_noted};
use crate::{LONG, Layout, assert_fails, await_ranks, reach, sum};

/// Puts a rank in a network namespace of its own, on the bridge in its parent's.
pub(crate) const BECOME_A_HOST: &str = "\
    ip link add wire type veth peer name port$RANK netns $PPID
    nsenter --target $PPID --net ip link set port$RANK master switch up
    ip address add 192.0.2.$((RANK + 1))/24 dev wire
    ip link set wire up";

/// A wrapper that makes these `namespaces`, with a network among them, and runs `set_up` there.
pub(crate) fn unshare(namespaces: &str, set_up: &str) -> Vec<String> {
    let script = format!("ip link set lo up\n{set_up}\nexec \"$@\"");
    let words = ["unshare"].into_iter().chain(namespaces.split(' '));
    words.chain(["sh", "-ec", &script, "sh"]).map(str::to_owned).collect()
}

/// Runs `test` with a network, mounts and IPC of its own, where `set_up` has been run.
pub(crate) fn in_namespaces(set_up: &str, test: impl FnOnce()) {
    let wrapper = unshare("--map-root-user --net --mount --ipc", set_up);
    let trial = Command::new(&wrapper[0]).args(&wrapper[1..]).arg("true").output();
    if !trial.is_ok_and(|trial| trial.status.success()) {
        dist_test::skip!("needs namespaces in which to run {set_up:?}");
    }
    // Longer than the deadline of the ranks inside, whose report says more.
    Ranks::new(1).wrapper(wrapper).deadline(2 * LONG).run_bare(|_| {
        test();
        Ok(())
    });
}

#[track_caller]
pub(crate) fn nft(commands: &str) {
    assert!(Command::new("nft").arg(commands).status().unwrap().success(), "{commands}");
}

#[test]
fn a_cut_network_is_found_within_keepalive_and_a_busy_rank_is_left_alone() {
    const KEEPALIVE: Duration = Duration::from_secs(4);
    in_namespaces("ip link add switch up type bridge; nft list ruleset", || {
        Ranks::new(4).wrapper(unshare("--net", BECOME_A_HOST)).run_bare(|rank| {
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
                nft("add table inet cut");
                note_the_time(world.job())?;
                let chain = |hook| format!("add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; policy drop ; }}");
                nft(&format!("{} ; {}", chain("input"), chain("output")));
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
fn a_reset_between_living_ranks_is_reported_as_that_with_both_ends() {
    in_namespaces("ip link add switch up type bridge; nft list ruleset", || {
        Ranks::new(4).wrapper(unshare("--net", BECOME_A_HOST)).run_bare(|rank| {
            let init = Init::new().method("tcp://192.0.2.1:29500").set("store_host", "auto");
            let world = init.timeout(LONG).connect()?;
            let names = introduce(&world)?;
            let apart = (rank != 2).then(|| world.subgroup("apart", &[0, 1, 3])).transpose()?;
            let reject = || {
                nft("add table inet f ; add chain inet f in { type filter hook input priority 0 ; }");
                nft("add rule inet f in ip saddr 192.0.2.4 tcp flags != rst reject with tcp reset");
                thread::sleep(Duration::from_millis(200));
                nft("delete table inet f");
            };
            let outcome: Result<()> = thread::scope(|threads| {
                (rank == 2).then(|| threads.spawn(reject));
                (0..).try_for_each(|_| sum(&world, 1000))
            });
            let both = format!("the connection between {} and {} was reset", names[2].1, names[3].1);
            assert_fails(outcome, PeerLost, None, &[&both]);
            apart.iter().try_for_each(|apart| sum(apart, 1000))?;
            // A shrink aborts that group too, under those who are still in its call.
            reach(world.job(), "summed")?;
            await_ranks(world.job(), "summed", 0..4)?;
            let again = world.shrink(LONG)?;
            assert_eq!(again.members(), [0, 1, 2, 3]);
            Ok(sum(&again, 1000)?)
        });
    });
}

#[test]
fn shared_memory_needs_no_room_in_dev_shm_and_a_killed_job_leaves_none() {
    in_namespaces("mount -t tmpfs -o size=4k tmpfs /dev/shm", || {
        let outcome = Layout::Shm.ranks(4).try_run_bare(|_| {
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
