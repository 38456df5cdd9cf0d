//! The backend under a real launcher: `mpirun`, or the program that `MPIRUN` names.
//!
//! Each test starts copies of this binary, which run the same test as ranks.

mod embedded;
mod failures;
mod job;
mod results;
mod spy;
