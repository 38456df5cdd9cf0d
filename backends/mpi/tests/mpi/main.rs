//! The backend under a real launcher: `mpirun`, or the program that `MPIRUN` names.
//!
//! Each test starts copies of this binary, which run the same test as ranks. MPI joins only the
//! processes of its own launcher, so `dist_test::ranks` cannot start them.

mod embedded;
mod failures;
mod job;
mod launcher;
mod results;
mod spy;
