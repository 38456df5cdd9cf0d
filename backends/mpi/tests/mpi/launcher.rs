//! How tests start an MPI job. The plugin's tests share this file.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

/// More ranks than cores, as any user, and on this host alone. Other MPIs ignore these.
const SETTINGS: [(&str, &str); 12] = [
    ("MPIEXEC_TIMEOUT", "400"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_mpi_yield_when_idle", "0"),
    ("OMPI_MCA_oob_tcp_if_include", "lo"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("UCX_TLS", "self,sm"),
];

/// `program`, which is an MPI launcher or starts one.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.envs(SETTINGS).stdin(Stdio::null());
    command
}
