use std::process::Command;
use std::sync::{Barrier, Mutex};
use std::{fs, thread};

use dist_affinity::{CpuSet, Machine, Placement, allowed_cpus, plan};

use crate::cpus;

/// Held by tests that read masks, since one of them moves every thread of the process.
static MASKS: Mutex<()> = Mutex::new(());

fn placement(on: &CpuSet, node: usize) -> Placement {
    plan(&Machine::default().with_numa_node(node, [on.clone()]), on, &[None]).remove(0)
}

fn last_cpu() -> CpuSet {
    allowed_cpus().unwrap().iter().last().into_iter().collect()
}

fn mask_in(status: &str) -> CpuSet {
    cpus(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).unwrap())
}

fn own_mask() -> CpuSet {
    mask_in(&fs::read_to_string("/proc/thread-self/status").unwrap())
}

#[test]
fn apply_moves_threads_that_already_run() {
    let _masks = MASKS.lock().unwrap();
    let (before, target, applied) = (own_mask(), last_cpu(), Barrier::new(2));
    let masks = thread::scope(|scope| {
        let bystander = scope.spawn(|| (applied.wait(), own_mask()).1);
        placement(&target, 0).apply();
        applied.wait();
        [own_mask(), bystander.join().unwrap()]
    });
    placement(&before, 0).apply();
    assert_eq!(masks, [target.clone(), target]);
}

#[test]
fn a_thread_is_pinned_alone_and_prefers_its_node() {
    let _masks = MASKS.lock().unwrap();
    let (before, target) = (own_mask(), last_cpu());
    let here = plan(&Machine::detect().unwrap(), &target, &[None]).remove(0);
    let rank = thread::spawn(move || {
        let applied = here.apply_to_thread();
        assert!(applied.pinned);
        assert_eq!(own_mask(), target);
        // Containers often forbid memory policies. Then there is a warning instead.
        let policies = fs::read_to_string("/proc/thread-self/numa_maps").unwrap_or_default();
        let preferred = policies.contains(&format!("prefer:{}", here.numa_node().unwrap()));
        assert_eq!(preferred, applied.warnings.is_empty(), "{applied:?}");
    });
    rank.join().unwrap();
    assert_eq!(own_mask(), before);
}

#[test]
fn refusals_by_the_kernel_are_warnings() {
    let _masks = MASKS.lock().unwrap();
    let rank = thread::spawn(|| {
        let before = own_mask();
        let absent_cpu = placement(&cpus("16000"), 0).apply();
        assert!(!absent_cpu.pinned && absent_cpu.warnings[0].contains("refused CPUs 16000"));
        assert_eq!(own_mask(), before);

        let target = last_cpu();
        let denied_memory = placement(&target, 1000).apply_to_thread();
        assert!(denied_memory.pinned && denied_memory.warnings[0].contains("NUMA node 1000"));
        assert_eq!(own_mask(), target);
    });
    rank.join().unwrap();
}

#[test]
fn a_command_starts_pinned_or_else_as_it_would_have() {
    let _masks = MASKS.lock().unwrap();
    for (target, expected) in [(last_cpu(), last_cpu()), (cpus("16000"), own_mask())] {
        let mut command = Command::new("cat");
        placement(&target, 0).apply_to_command(command.arg("/proc/self/status"));
        assert_eq!(
            mask_in(&String::from_utf8(command.output().unwrap().stdout).unwrap()),
            expected
        );
    }
}
