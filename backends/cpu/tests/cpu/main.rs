//! The CPU backend through the public `Group`, with threads as ranks.

mod boards;
mod conformance;
mod large;
mod messages;
mod programs;
mod settings;

use std::sync::Arc;

use dist_core::{Backends, GroupOptions};
use dist_cpu::CpuBackend;
use dist_test::ThreadRanks;

/// How a test's ranks are spread over hosts.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    Shm,
    Tcp,
    /// TCP as it is between hosts.
    Encrypted,
    /// Hosts of this many consecutive ranks; the last may have fewer.
    Blocks(usize),
    /// Ranks dealt out to this many hosts in turn.
    Cyclic(usize),
}

impl Layout {
    fn apply(self, rank: usize, options: &mut GroupOptions) {
        match self {
            Self::Shm => set(options, "transport", "shm"),
            Self::Tcp => set(options, "transport", "tcp"),
            Self::Encrypted => {
                Self::Tcp.apply(rank, options);
                options.credentials.distrusts_loopback = true;
            }
            Self::Blocks(each) => options.host = format!("host{}", rank / each),
            Self::Cyclic(hosts) => options.host = format!("host{}", rank % hosts),
        }
    }
}

fn cpu() -> Backends {
    Backends::new(Arc::new(CpuBackend::new()))
}

fn set(options: &mut GroupOptions, key: &str, value: impl ToString) {
    options.params.insert(key.to_owned(), value.to_string());
}

/// Ranks whose options `adjust` has had the last word on.
fn ranks_with(
    size: usize,
    layout: Layout,
    adjust: impl Fn(usize, &mut GroupOptions) + Send + Sync + 'static,
) -> ThreadRanks {
    ThreadRanks::new(size, cpu()).options(move |rank, options| {
        layout.apply(rank, options);
        adjust(rank, options);
    })
}
