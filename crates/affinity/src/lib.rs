//! Gives each rank of a node the cores and memory nearest its device.
//!
//! There are three steps: describe the [`Machine`], make a pure [`plan`], and
//! [`apply`](Placement::apply) one rank's [`Placement`]. Pinning never fails a job: a rank that
//! cannot be pinned is left as it is, with a reason to log.
//!
//! ```
//! use dist_affinity::{Machine, plan};
//!
//! // Two NUMA nodes of two cores each, with two hardware threads a core, and a GPU on node 1.
//! let gpu = "0000:83:00.0".parse()?;
//! let machine = Machine::default()
//!     .with_numa_node(0, ["0,4".parse()?, "1,5".parse()?])
//!     .with_numa_node(1, ["2,6".parse()?, "3,7".parse()?])
//!     .with_device(gpu, Some(1));
//!
//! let placements = plan(&machine, &machine.cpus(), &[Some(gpu), Some(gpu)]);
//! assert_eq!(placements[0].cpus().to_string(), "2,6");
//! assert_eq!(placements[1].cpus().to_string(), "3,7");
//! # Ok::<(), dist_affinity::Error>(())
//! ```
//!
//! [`plan_here`] does the first two steps for the machine that it runs on.

mod apply;
mod cpu_set;
#[cfg(feature = "hwloc")]
mod hwloc;
mod machine;
#[cfg_attr(target_os = "linux", path = "os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "os/other.rs")]
mod os;
mod pci;
mod plan;
mod sysfs;
mod unpin;

use std::fmt;

pub use apply::{Applied, allowed_cpus};
pub use cpu_set::CpuSet;
pub use machine::Machine;
pub use pci::PciId;
pub use plan::{Placement, plan, plan_here};
#[doc(hidden)]
pub use unpin::Unpin;

/// Why some text, or the machine's description, could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
