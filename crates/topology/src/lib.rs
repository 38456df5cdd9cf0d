//! Which ranks form which groups. Pure arithmetic: no I/O, and nothing here communicates.
//!
//! A [`Mesh`] is any grid of named axes. A [`Mapping`] is an inference engine's layout, in which
//! attention, dense layers and experts each divide the ranks of a pipeline stage in their own way.
//!
//! ```
//! use dist_topology::{Axis, Mapping, Mlp, Sizes, Collective};
//!
//! let mapping = Mapping::new(8, &Sizes::default().attn_tp(2).dense_tp(4).moe_ep(8))?;
//! let place = mapping.place(5)?;
//! assert_eq!(place.group(Axis::AttnTp), [4, 5]);
//! assert_eq!(place.group(Axis::AttnDp), [1, 3, 5, 7]);
//! assert_eq!(place.share(Axis::AttnTp, 12), 6..12);
//!
//! // The four attention replicas hold 5, 0, 1 and 4 tokens.
//! let plan = place.plan(Mlp::Dense, &[5, 0, 1, 4])?;
//! assert_eq!(plan.before_mlp, [
//!     Collective::ReduceScatter { axis: Axis::AttnTp, tokens: vec![1, 0] },
//!     Collective::AllGather { axis: Axis::DenseTp, tokens: vec![1, 0, 2, 2] },
//! ]);
//! # Ok::<(), dist_topology::Error>(())
//! ```

mod axis;
mod fit;
mod mapping;
mod mesh;
mod place;
mod plan;
mod sizes;

use std::fmt;

pub use axis::Axis;
pub use mapping::Mapping;
pub use mesh::Mesh;
pub use place::Place;
pub use plan::{Collective, LayerPlan, Mlp, split_evenly};
pub use sizes::Sizes;

/// The most ranks that a mesh or a mapping may have.
const MAX_WORLD_SIZE: usize = 1 << 24;

/// Why sizes, a rank or token counts do not fit a layout.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

fn check_rank(rank: usize, world_size: usize) -> Result<(), Error> {
    if rank < world_size {
        return Ok(());
    }
    let last = world_size - 1;
    Err(Error(format!(
        "rank {rank} is outside a world of {world_size}, whose ranks are 0 to {last}"
    )))
}
