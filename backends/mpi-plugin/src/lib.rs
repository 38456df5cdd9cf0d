//! The MPI backend and rendezvous as the plugin `libdist_mpi_plugin.so`.
//!
//! The crate has no Rust API. Build it, and tell a program where it is:
//!
//! ```sh
//! cargo build -p dist-cli -p dist-mpi-plugin
//! DIST_PLUGIN_PATH=$PWD/target/debug mpirun -n 2 target/debug/distctl bench --sizes 8 --backend mpi
//! ```

use std::time::Duration;

use dist_core::Result;
use dist_plugin::{Bootstrap, Export};

dist_plugin::export!(Export::host(dist_mpi::MpiBackend::new()).with_bootstrap(CommWorld));

struct CommWorld;

impl Bootstrap for CommWorld {
    fn identify(&self, timeout: Duration) -> Result<(usize, usize)> {
        dist_mpi::identify(timeout)
    }

    fn broadcast(&self, message: &[u8], timeout: Duration) -> Result<Vec<u8>> {
        dist_mpi::broadcast(message, timeout)
    }
}
