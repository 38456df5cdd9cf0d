//! The GPUs that the ranks will see.
//!
//! A short-lived child asks CUDA, so that the launcher neither keeps the GPUs open nor passes to
//! its ranks what the driver does to a process.

use std::io::read_to_string;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use dist_affinity::PciId;
use dist_core::{Error, ErrorKind, Result};
use dist_launch::ProcessTree;

use crate::{Outcome, print};

/// The hidden subcommand that runs [`print_list`].
pub(crate) const SUBCOMMAND: &str = "list-gpus";

/// Each visible GPU's PCI id, or why there is no list.
type Answer = Result<Vec<String>>;

pub(crate) fn print_list() -> Outcome {
    let answer: Answer = match dist_device::visible() {
        Ok(gpus) => Ok(gpus.iter().map(|gpu| gpu.pci_id().to_owned()).collect()),
        Err(why) if why.kind() == dist_device::ErrorKind::NoDriver => {
            Err(Error::new(ErrorKind::Unavailable, why.to_string()))
        }
        Err(why) => Err(Error::new(ErrorKind::Backend, why.to_string())),
    };
    // On a line of its own, since a preloaded library may print too.
    print::result(format!("\n{}\n", serde_json::to_string(&answer)?))?;
    Ok(ExitCode::SUCCESS)
}

/// The address of each visible GPU that has one, by ordinal. With none it is `Unavailable`.
pub(super) fn list(timeout: Duration) -> Result<Vec<Option<PciId>>> {
    let failed = |cause| Error::io("ask the GPU driver", cause);
    let mut command = crate::Again::find().map_err(failed)?.command();
    command.arg(SUBCOMMAND).stdin(Stdio::null()).stdout(Stdio::piped());
    let mut child = ProcessTree::spawn(&mut command)?;
    let status = child.wait_for_exit(timeout)?.ok_or_else(|| {
        let message =
            format!("the GPU driver did not answer within {timeout:?}; check `nvidia-smi`");
        Error::new(ErrorKind::Timeout, message)
    })?;
    let stdout = child.stdout.take();
    drop(child);
    let printed = stdout.map(read_to_string).transpose().map_err(failed)?.unwrap_or_default();
    match printed.lines().find_map(|line| serde_json::from_str::<Answer>(line).ok()) {
        Some(Ok(ids)) if ids.is_empty() => {
            Err(Error::new(ErrorKind::Unavailable, "no GPU is visible"))
        }
        Some(ids) => Ok(ids?.iter().map(|id| id.parse().ok()).collect()),
        None => Err(Error::new(
            ErrorKind::Backend,
            format!("asking the GPU driver ended with {status}"),
        )),
    }
}
