use std::collections::BTreeSet;
use std::io;
use std::process::Command;

use crate::os::{self, Mask};
use crate::{CpuSet, Error, Placement};

/// How often to look again for threads that started while the others were being moved.
const SWEEPS: usize = 16;

/// What came of applying a [`Placement`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Applied {
    /// Whether the calling thread now has the placement's CPUs.
    pub pinned: bool,
    /// What was skipped or refused, and why. Worth logging; never worth failing for.
    pub warnings: Vec<String>,
}

/// The CPUs that the calling thread may run on: its inherited mask, within its cpuset.
pub fn allowed_cpus() -> Result<CpuSet, Error> {
    os::affinity(os::THIS_THREAD)
        .map_err(|cause| Error(format!("cannot read this thread's CPU mask: {cause}")))
}

impl Placement {
    /// Pins every thread of this process, those that already run too.
    ///
    /// The calling thread, and those it starts later, prefer memory of the placement's node.
    /// Linux cannot set that for other threads, whose default is the node that they now run on.
    pub fn apply(&self) -> Applied {
        let mut applied = self.apply_to_thread();
        if applied.pinned
            && let Err(cause) = move_all_threads(&Mask::of(self.cpus().iter()))
        {
            applied.warnings.push(format!("cannot move all running threads: {cause}"));
        }
        applied
    }

    /// Pins only the calling thread, for ranks that are threads of one process.
    pub fn apply_to_thread(&self) -> Applied {
        let unpinned =
            |why: &str| Applied { pinned: false, warnings: vec![format!("not pinned: {why}")] };
        let Some(node) = self.numa_node() else {
            return unpinned(self.skipped().unwrap_or_default());
        };
        if let Err(cause) = os::set_affinity(os::THIS_THREAD, &Mask::of(self.cpus().iter())) {
            return unpinned(&format!("the kernel refused CPUs {}: {cause}", self.cpus()));
        }
        let refusal = os::prefer_memory(&Mask::of([node])).err();
        let warning =
            refusal.map(|cause| format!("memory cannot prefer NUMA node {node}: {cause}"));
        Applied { pinned: true, warnings: warning.into_iter().collect() }
    }

    /// Pins the process that `command` starts, from its first instruction.
    ///
    /// If the kernel refuses, the process starts all the same.
    pub fn apply_to_command(&self, command: &mut Command) {
        if let Some(node) = self.numa_node() {
            os::pin_before_exec(command, Mask::of(self.cpus().iter()), Mask::of([node]));
        }
    }
}

fn move_all_threads(cpus: &Mask) -> io::Result<()> {
    let mut seen = BTreeSet::new();
    let mut outcome = Ok(());
    for _ in 0..SWEEPS {
        let before = seen.len();
        for thread in os::threads()?.into_iter().filter(|&thread| seen.insert(thread)) {
            match os::set_affinity(thread, cpus) {
                Err(ended) if ended.raw_os_error() == Some(libc::ESRCH) => {}
                moved => outcome = outcome.and(moved),
            }
        }
        if seen.len() == before {
            break;
        }
    }
    outcome
}
