//! Starting a check's ranks, and being one.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dist_core::{Backend, Backends, Device, Group};
use dist_cpu::CpuBackend;
use dist_nccl::NcclBackend;
use dist_nccl::cudarc::driver::CudaContext;
use dist_store::FileStore;
use rustix::process::Signal;

use crate::checks::Check;
use crate::scenarios::FailingHost;
use crate::{Cli, Outcome};

struct Rank(Child);

impl Drop for Rank {
    fn drop(&mut self) {
        // A process that is stuck in the driver may never end, so it is not waited for.
        let _ = self.0.kill();
    }
}

pub(crate) fn run(cli: &Cli, check: Check, size: usize, gpus: usize) -> Outcome {
    let folder = tempfile::tempdir()?;
    let start = |rank: usize| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--only", &check.name(), "--timeout", &cli.timeout.to_string()]);
        command.args(["--rank", &rank.to_string(), "--ranks", &size.to_string()]);
        command.arg("--store").arg(folder.path().join("store"));
        command.envs(cli.library.iter().map(|path| ("DIST_NCCL_LIBRARY", path)));
        command.env("NCCL_SOCKET_IFNAME", "lo");
        if size > gpus {
            // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            command.env("NCCL_HOSTID", format!("gpu-check-{rank}")).env("NCCL_IB_DISABLE", "1");
        }
        command.spawn().map(Rank)
    };
    let mut running =
        (0..size).map(|rank| Ok((rank, start(rank)?))).collect::<Outcome<Vec<_>>>()?;
    let started = Instant::now();
    let mut complaints = Vec::new();
    while !running.is_empty() && started.elapsed().as_secs() < cli.timeout {
        std::thread::sleep(Duration::from_millis(20));
        running.retain_mut(|(rank, process)| {
            let Ok(Some(status)) = process.0.try_wait() else { return true };
            let as_planned = match check.kills_last_rank() && *rank == size - 1 {
                true => status.signal() == Some(Signal::KILL.as_raw()),
                false => status.success(),
            };
            if !as_planned {
                complaints.push(format!("rank {rank} ended with {status}"));
            }
            false
        });
    }
    let killed = |(rank, _): &(usize, _)| format!("rank {rank} was killed after {} s", cli.timeout);
    complaints.extend(running.iter().map(killed));
    if complaints.is_empty() { Ok(()) } else { Err(complaints.join("; ").into()) }
}

pub(crate) fn be(cli: &Cli, rank: usize) -> Outcome {
    let (Some(size), Some(store), &[check]) = (cli.ranks, &cli.store, &cli.only[..]) else {
        return Err("a rank runs one check".into());
    };
    let mut options = cli.options();
    let nccl = Arc::new(NcclBackend::new());
    nccl.probe(&options)?;
    options.device = Device::Cuda(rank as u32 % CudaContext::device_count()? as u32);
    check.adjust(&mut options);
    let store = Arc::new(FileStore::open(store, options.timeout)?);
    let host: Arc<dyn Backend> = match check {
        Check::FailedSplit => Arc::new(FailingHost),
        _ => Arc::new(CpuBackend::new()),
    };
    let backends = Backends::new(host).with_device(nccl);
    check.run(&Group::connect(backends, store, rank, size.into(), options)?)
}
