use std::collections::BTreeMap;
use std::marker::PhantomData;

use crate::CpuSet;
use crate::os::{self, Mask, MemoryPolicy};

/// Undoes [`Placement::apply`](crate::Placement::apply), for a process that is a rank for a while.
#[derive(Debug)]
pub struct Unpin {
    threads: BTreeMap<i32, CpuSet>,
    /// This thread's, which threads that start later would have inherited.
    own: Option<CpuSet>,
    memory: Option<MemoryPolicy>,
    /// Only a thread itself can set its memory policy.
    not_send: PhantomData<*const ()>,
}

impl Unpin {
    /// Notes each thread's CPUs and this thread's memory policy, and restores them when dropped.
    #[must_use]
    pub fn on_drop() -> Self {
        let threads = os::threads().unwrap_or_default().into_iter();
        Self {
            threads: threads.filter_map(|id| Some((id, os::affinity(id).ok()?))).collect(),
            own: os::affinity(os::THIS_THREAD).ok(),
            memory: MemoryPolicy::current().ok(),
            not_send: PhantomData,
        }
    }
}

impl Drop for Unpin {
    fn drop(&mut self) {
        // A call fails only for a thread that has ended, or CPUs that are no longer ours.
        for thread in os::threads().unwrap_or_default() {
            if let Some(cpus) = self.threads.get(&thread).or(self.own.as_ref()) {
                let _ = os::set_affinity(thread, &Mask::of(cpus.iter()));
            }
        }
        let _ = self.memory.as_ref().map(MemoryPolicy::restore);
    }
}
