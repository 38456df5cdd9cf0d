//! One rank of a run. It panics on a wrong result or a leak, and otherwise prints a [`Report`].

use std::io::Read;
use std::process::ExitCode;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use dist_core::{Error, Group, Result};
use dist_runtime::{Init, World};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use super::plan::{DIVISIONS, Fault, Plan, Step};
use super::{calls, open_descriptors};
use crate::Outcome;

/// Longer than a run may take, so an error must never need it.
const LONG: Duration = Duration::from_secs(600);
/// For the faults that only a deadline can find.
const SHORT: Duration = Duration::from_millis(1500);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) error: Option<Error>,
    /// The members of the world after a shrink.
    pub(super) recovered_with: Option<Vec<usize>>,
}

pub(super) fn run(plan: &Plan, rank: usize) -> Outcome {
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // All start together, or a short deadline would count the time that a process takes to load.
    println!();
    std::io::stdin().read_to_end(&mut Vec::new())?;
    let descriptors = open_descriptors()?;
    let report = take_part(plan, rank)?;

    assert_eq!(open_descriptors()?, descriptors, "descriptors were left open");
    // A background call's thread lingers for a second, and holds nothing.
    let is_monitor = |task: std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.contains("monitor"))
    };
    let ended = Instant::now();
    while std::fs::read_dir("/proc/self/task")?.flatten().any(is_monitor) {
        assert!(ended.elapsed() < Duration::from_secs(10), "a thread was left running");
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(shared_mappings()?, [""; 0], "shared memory was left mapped");
    println!("{}", serde_json::to_string(&report)?);
    Ok(ExitCode::SUCCESS)
}

fn shared_mappings() -> std::io::Result<Vec<String>> {
    let map = std::fs::read_to_string("/proc/self/maps")?;
    Ok(map.lines().filter(|line| line.contains(" rw-s ")).map(str::to_owned).collect())
}

fn take_part(plan: &Plan, rank: usize) -> Result<Report, Box<dyn std::error::Error>> {
    let in_init = plan.fault == Fault::KillInInit;
    let init = Init::new().rank(rank).world_size(plan.size());
    let init = init.set("host_name", format!("host{}", plan.hosts[rank]));
    let init = plan.settings.iter().fold(init, |init, (key, value)| init.set(key, value));
    let strike = (in_init && rank == plan.victim).then(|| strike(plan, None));
    let world = match init.timeout(if in_init { SHORT } else { LONG }).connect() {
        Ok(world) => world,
        Err(error) => return Ok(Report { error: Some(error), recovered_with: None }),
    };
    let mut groups: [Option<Group>; DIVISIONS] = Default::default();
    groups[0] = Some(world.group().clone());
    let error = take_steps(plan, &world, &mut groups, strike).err();

    // Memory with no name goes with its last process, however that ends.
    let named = shared_mappings()?.into_iter().find(|line| !line.contains("/memfd:"));
    assert_eq!(named, None, "a crash would leave this shared memory behind");
    if plan.fault != Fault::KillAndRecover {
        return Ok(Report { error, recovered_with: None });
    }
    let rest = world.shrink(LONG)?;
    for (index, step) in plan.steps.iter().enumerate().take(4) {
        if let Step::Call { call, .. } = step {
            calls::make(&rest, *call, index)?;
        }
    }
    Ok(Report { error, recovered_with: Some(rest.members().to_vec()) })
}

fn take_steps(
    plan: &Plan,
    world: &World,
    groups: &mut [Option<Group>],
    mut striking: Option<JoinHandle<()>>,
) -> Result<()> {
    let is_victim = world.rank() == plan.victim;
    let mut timeout = LONG;
    if plan.fault == Fault::KillAndRecover {
        // A rank whose `init` fails has no group to shrink.
        world.barrier()?;
    }
    let steps = plan.steps.iter().enumerate().try_for_each(|(index, step)| {
        let is_now = index == plan.moment;
        if is_now && plan.fault == Fault::Suspend {
            world.barrier()?;
            timeout = SHORT;
        }
        if is_now && is_victim && striking.is_none() {
            striking = Some(strike(plan, Some(world.group().clone())));
        }
        match *step {
            Step::Divide { division, ref colours, by_split } => {
                let (name, mine) = (format!("step{index}"), colours[world.rank()]);
                let members: Vec<_> =
                    (0..plan.size()).rev().filter(|&it| colours[it] == mine).collect();
                groups[division] = Some(match by_split {
                    true => world.with_timeout(timeout).split(&name, mine, 0)?,
                    false => world.with_timeout(timeout).subgroup(&name, &members)?,
                });
                Ok(())
            }
            Step::Call { division, call } => {
                let group = groups[division].as_ref().expect("formed").with_timeout(timeout);
                let Fault::Mismatch(spoilt) = plan.fault else {
                    return calls::make(&group, call, index);
                };
                calls::make(&group, if is_now && is_victim { spoilt } else { call }, index)?;
                assert!(!is_now || group.rank_of(plan.victim).is_none(), "a mismatch went unseen");
                Ok(())
            }
        }
    });
    // The last call comes after the fault, so that no rank can miss it.
    striking.map(JoinHandle::join).transpose().expect("the fault could not strike");
    steps.and_then(|()| world.with_timeout(timeout).barrier())
}

/// Brings the plan's fault on this process, after its delay.
fn strike(plan: &Plan, world: Option<Group>) -> JoinHandle<()> {
    let (fault, delay) = (plan.fault, plan.delay);
    let signal = |signal| kill_process(getpid(), signal).expect("a process may signal itself");
    thread::spawn(move || {
        thread::sleep(delay);
        match fault {
            Fault::Kill | Fault::KillAndRecover | Fault::KillInInit => signal(Signal::KILL),
            Fault::ShortPause | Fault::Suspend => signal(Signal::STOP),
            Fault::Exit => std::process::exit(0),
            Fault::Abort => world.iter().for_each(|world| world.abort("chaos")),
            Fault::None | Fault::Mismatch(_) => {}
        }
    })
}
