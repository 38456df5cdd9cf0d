//! Finding a job from a process id.
//!
//! A rank keeps its contact in a file with no name. The kernel lets only its user open that, through
//! `/proc`; it can be read while the rank is stopped; and nothing is left after a crash.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use dist_core::limits::check_file_size;
use dist_core::{Error, ErrorKind, Result};
use procfs::process::{FDTarget, Process, all_processes};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::move_into_link_name_space;

use crate::Contact;
use crate::wire::encode;

const NAME: &str = "dist-status";

pub(crate) fn create() -> io::Result<File> {
    Ok(memfd_create(NAME, MemfdFlags::CLOEXEC)?.into())
}

/// What follows the contact is ignored, so a shorter one can overwrite a longer.
pub(crate) fn write(file: &File, contact: &Contact) {
    let bytes = encode(contact);
    _ = check_file_size(bytes.len() as u64).and_then(|()| file.write_all_at(&bytes, 0));
}

fn contacts_in(process: &Process) -> procfs::ProcResult<Vec<(u32, Contact)>> {
    let is_ours =
        |target: &FDTarget| matches!(target, FDTarget::MemFD(name) if name.starts_with(NAME));
    let read = |descriptor| {
        let bytes = fs::read(format!("/proc/{}/fd/{descriptor}", process.pid)).ok()?;
        Some((
            process.pid as u32,
            serde_json::Deserializer::from_slice(&bytes).into_iter().next()?.ok()?,
        ))
    };
    Ok(process
        .fd()?
        .flatten()
        .filter(|it| is_ours(&it.target))
        .filter_map(|it| read(it.fd))
        .collect())
}

/// The contacts of the ranks in process `pid` and its descendants, each with its process id. If
/// there are none and it is `srun`, those of its tasks on this host.
pub fn contacts_of(pid: u32) -> Result<Vec<(u32, Contact)>> {
    let failed = |cause| match cause {
        procfs::ProcError::NotFound(_) => {
            Error::new(ErrorKind::Unavailable, format!("there is no process {pid}"))
        }
        procfs::ProcError::PermissionDenied(_) => Error::new(
            ErrorKind::Unauthorized,
            format!(
                "process {pid} is another user's, or has privileges; give the job's address and token instead"
            ),
        ),
        cause => Error::io(format_args!("look into process {pid}"), io::Error::other(cause)),
    };
    let root = Process::new(pid.try_into().unwrap_or(-1)).map_err(failed)?;
    let mut contacts = contacts_in(&root).map_err(failed)?;
    let mut children: HashMap<_, Vec<_>> = HashMap::new();
    for stat in all_processes().map_err(failed)?.filter_map(|it| it.ok()?.stat().ok()) {
        children.entry(stat.ppid).or_default().push(stat.pid);
    }
    let contacts_by_pid =
        |pid| Process::new(pid).and_then(|it| contacts_in(&it)).unwrap_or_default();
    let mut below = children.remove(&root.pid).unwrap_or_default();
    while let Some(pid) = below.pop() {
        contacts.extend(contacts_by_pid(pid));
        below.extend(children.remove(&pid).unwrap_or_default());
    }
    if contacts.is_empty() && root.stat().is_ok_and(|it| it.comm == "srun") {
        let ports = ports_of(&root).map_err(failed)?;
        let is_task = |pid: &i32| {
            let variables = Process::new(*pid).and_then(|it| it.environ()).unwrap_or_default();
            let port = variables.get(std::ffi::OsStr::new("SLURM_SRUN_COMM_PORT"));
            port.and_then(|port| port.to_str()?.parse().ok())
                .is_some_and(|port| ports.contains(&port))
        };
        contacts.extend(children.into_values().flatten().filter(is_task).flat_map(contacts_by_pid));
    }
    Ok(contacts)
}

/// The local TCP ports of its sockets.
fn ports_of(process: &Process) -> procfs::ProcResult<HashSet<u16>> {
    let inode = |target| if let FDTarget::Socket(inode) = target { Some(inode) } else { None };
    let inodes: HashSet<_> = process.fd()?.flatten().filter_map(|it| inode(it.target)).collect();
    let sockets = process.tcp()?.into_iter().chain(process.tcp6().unwrap_or_default());
    Ok(sockets.filter(|it| inodes.contains(&it.inode)).map(|it| it.local_address.port()).collect())
}

fn shares(pid: u32, namespace: &str) -> io::Result<bool> {
    let id =
        |process: &str| fs::metadata(format!("/proc/{process}/ns/{namespace}")).map(|it| it.ino());
    Ok(id(&pid.to_string())? == id("thread-self")?)
}

/// Whether this thread is in the network namespace of process `pid`.
pub fn shares_network(pid: u32) -> bool {
    shares(pid, "net").unwrap_or(true)
}

/// Moves this process, which must have one thread, to the network namespace of process `pid`.
pub fn enter_network_of(pid: u32) -> Result<()> {
    let enter = |namespace| {
        let link = File::open(format!("/proc/{pid}/ns/{namespace}"))?;
        io::Result::Ok(move_into_link_name_space(link.as_fd(), None)?)
    };
    if shares_network(pid) {
        return Ok(());
    }
    // A user has the right only within a user namespace of their own.
    enter("net").or_else(|cause| enter("user").map_err(|_| cause).and_then(|()| enter("net"))).map_err(|cause| {
        let message = format!(
            "process {pid} is in another network namespace, which cannot be entered ({cause}); run this in its container"
        );
        Error::new(ErrorKind::Unavailable, message)
    })
}
