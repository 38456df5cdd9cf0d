//! The conformance suite: what every backend must compute.
//!
//! Every rank of a group calls [`Suite::run`]. Inputs are a function of the seed, so each rank
//! works out the right answer alone, serially, and trusts nothing that the backend moved. The
//! ranks may be threads or processes, in a test or in a program of their own.
//!
//! ```
//! use dist_core::Group;
//! use dist_test::conformance::Suite;
//!
//! let summary = Suite::new().seed(7).run(&Group::solo()?)?;
//! assert!(summary.calls > 500);
//! # Ok::<(), dist_core::Error>(())
//! ```

mod buffer;
mod case;
mod collectives;
mod groups;
mod host;
mod messages;
mod optional;
mod random;
mod reference;
mod runner;
mod staged;
mod started;
mod values;

pub use buffer::Buffer;
use dist_core::{Group, Result};
use runner::Runner;

/// Something that the CPU backend promises and another backend may not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Promise {
    /// And, or and xor work. If waived, they may be refused as `Unsupported`, by name.
    BitwiseReductions,
    /// Halves are combined in `f32`. If waived, they may be rounded at each step.
    HalvesInF32,
    /// Min and max give NaN if any element is NaN. If waived, they may give anything then.
    NanInMinMax,
    /// Min and max put -0 below +0.
    SignedZerosInMinMax,
    /// Reductions run in rank order when the group is `deterministic`.
    RankOrder,
    /// Messages are matched by tag. If waived, only tag 0 is used.
    Tags,
    /// A send, receive or collective that waits holds up no call of another kind or group.
    IndependentProgress,
    /// Integers can be averaged. If waived, that may be refused as `Unsupported`, by name; a mean
    /// that is given must still be exact.
    IntegerAverages,
    /// `i16` and `u16` can be reduced. If waived, that may be refused as `Unsupported`, by name.
    ShortIntegerReductions,
}

/// The suite's settings, which must be the same on all ranks.
///
/// It neither kills ranks nor makes them disagree.
#[derive(Clone, Debug)]
pub struct Suite {
    seed: u64,
    largest: usize,
    random_rounds: usize,
    waived: Vec<Promise>,
}

/// What one rank checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// How many calls were compared with the reference.
    pub calls: usize,
    /// A checksum of their outputs, for comparing one run with another.
    pub digest: u64,
}

impl Default for Suite {
    fn default() -> Self {
        Self { seed: 0, largest: 5000, random_rounds: 3, waived: Vec::new() }
    }
}

impl Suite {
    /// The whole suite, with every [`Promise`] checked.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses the values, and the calls and subgroups of the random part. The default is 0.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// About how many elements the largest buffers have. The default is 5000, so shrink the
    /// backend's chunks and thresholds to a few hundred bytes, or raise this.
    #[must_use]
    pub fn largest(self, elements: usize) -> Self {
        Self { largest: elements.max(1), ..self }
    }

    /// How often the random part forms new subgroups and runs about 25 calls. The default is 3.
    #[must_use]
    pub fn random_rounds(self, random_rounds: usize) -> Self {
        Self { random_rounds, ..self }
    }

    /// Declares that the backend does not keep `promise`.
    #[must_use]
    pub fn waive(mut self, promise: Promise) -> Self {
        self.waived.push(promise);
        self
    }

    /// Runs the suite on host memory. Every rank of `group` makes this call.
    ///
    /// A wrong result is a `Backend` error that names the call, the element and the seed. A rank
    /// that fails aborts `group`, so that the others return too.
    pub fn run(&self, group: &Group) -> Result<Summary> {
        self.run_on(group, |bytes| Ok(buffer::Host::with(bytes)))
    }

    /// Like [`run`](Self::run), on the memory that `upload` copies bytes to, such as a GPU's.
    /// It is never given an empty slice. Barriers, values and shared buffers stay on the host.
    pub fn run_on<B: Buffer>(
        &self,
        group: &Group,
        upload: impl Fn(&[u8]) -> Result<B>,
    ) -> Result<Summary> {
        self.run_sections(group, &|bytes| Ok(Box::new(upload(bytes)?)))
    }

    fn run_sections(&self, group: &Group, upload: &buffer::Upload<'_>) -> Result<Summary> {
        let sections: [fn(&Runner<'_>) -> Result<()>; 22] = [
            collectives::movements,
            collectives::reductions,
            collectives::sizes,
            collectives::uneven_counts,
            collectives::repeatability,
            collectives::batches_and_background,
            collectives::many_buffers,
            messages::exchanges,
            messages::tags,
            messages::many_tags,
            messages::independent_progress,
            started::many_in_flight,
            started::send_behind_a_batch,
            started::many_groups,
            optional::any_source,
            optional::probes_and_short_messages,
            optional::cancelling,
            host::serde_values,
            host::shared_buffers,
            host::refusals,
            groups::subgroups_and_splits,
            random::rounds,
        ];
        let runner = Runner::new(self, group, upload);
        runner.or_abort(|| sections.iter().try_for_each(|section| section(&runner)))?;
        Ok(runner.summary())
    }

    fn keeps(&self, promise: Promise) -> bool {
        !self.waived.contains(&promise)
    }
}
