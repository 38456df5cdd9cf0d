//! The launcher, for the `distctl` command and for Ray.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use dist_launch::Launch;
use dist_runtime::{Error, Init};
use pyo3::prelude::*;

use crate::{invalid, raise};

#[pyfunction]
pub(crate) fn distctl(py: Python<'_>, own_words: usize) -> u8 {
    let code = py.detach(|| dist_cli::main(own_words));
    (0..=u8::MAX).find(|&number| ExitCode::from(number) == code).unwrap_or(1)
}

/// Returns the first failure's rank, the exit status and the summary.
#[pyfunction]
pub(crate) fn launch(
    py: Python<'_>,
    command: Vec<OsString>,
    ranks: usize,
    node: (usize, usize),
    master: (String, u16),
) -> PyResult<(Option<usize>, u8, String)> {
    let (program, arguments) =
        command.split_first().ok_or_else(|| raise(invalid("the command is empty")))?;
    let (mut launch, (node_rank, nnodes)) = (Launch::new(ranks), node);
    if nnodes > 1 {
        let nodes = &mut launch.nodes;
        (nodes.node_rank, nodes.nnodes) = (Some(node_rank), Some(nnodes));
        (nodes.master_addr, nodes.master_port) = (Some(master.0), Some(master.1));
    }
    let rank = |_| {
        let mut command = Command::new(program);
        command.args(arguments);
        command
    };
    let outcome = py.detach(|| launch.run(rank)).map_err(raise)?;
    Ok((outcome.failures.first().map(|it| it.rank), outcome.exit_code(), outcome.to_string()))
}

#[pyfunction]
pub(crate) fn free_port(port_range: Option<&str>) -> PyResult<u16> {
    let init =
        port_range.into_iter().fold(Init::new(), |init, range| init.set("port_range", range));
    let listener = dist_net::listen_in("", init.settings().map_err(raise)?.port_range());
    let address = listener.and_then(|it| it.local_addr());
    address.map(|it| it.port()).map_err(|cause| raise(Error::io("find a free port", cause)))
}
