//! Hosts on one switch. Each is a network namespace, and so is the switch.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::Result;

pub(super) fn address(host: usize) -> String {
    format!("10.77.0.{}", host + 1)
}

/// A process that waits for the end of its input. Dropping it ends all that runs beside it.
struct Namespace {
    keeper: Child,
    name: PathBuf,
}

impl Namespace {
    fn new(setup: &str) -> Result<Self> {
        let mut unshare = Command::new("unshare");
        unshare.args(["--net", "--uts", "sh", "-ec", &format!("{setup}; echo; exec cat")]);
        let mut keeper = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        if keeper.stdout.take().is_none_or(|mut ready| ready.read_exact(&mut [0]).is_err()) {
            keeper.wait()?;
            return Err("no network namespace could be made; that takes root and iproute2".into());
        }
        Ok(Self { name: std::fs::read_link(format!("/proc/{}/ns/net", keeper.id()))?, keeper })
    }

    fn command(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter.args(["--net", "--uts", "--target", &self.keeper.id().to_string()]);
        nsenter
    }

    fn run(&self, script: &str) -> Result<()> {
        match self.command().args(["sh", "-ec", script]).status()?.success() {
            true => Ok(()),
            false => Err(format!("`{script}` failed").into()),
        }
    }

    fn processes(&self) -> Vec<(Pid, String)> {
        let describe = |entry: std::fs::DirEntry| {
            let pid: u32 = entry.file_name().to_str()?.parse().ok()?;
            let is_here = std::fs::read_link(entry.path().join("ns/net")).ok()? == self.name;
            let name = || std::fs::read_to_string(entry.path().join("comm")).ok();
            let name = (is_here && pid != self.keeper.id()).then(name)??;
            Some((Pid::from_raw(pid as i32)?, name.trim().to_owned()))
        };
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(describe).collect()
    }

    /// All are stopped first, so that none sees another die.
    fn kill_all(&self) {
        for signal in [Signal::STOP, Signal::KILL] {
            self.processes().into_iter().for_each(|(pid, _)| _ = kill_process(pid, signal));
        }
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.kill_all();
        // Waiting closes its input first.
        _ = self.keeper.wait();
    }
}

pub(super) struct Network {
    switch: Namespace,
    hosts: Vec<Namespace>,
}

impl Network {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { switch: Namespace::new("ip link add switch up type bridge")?, hosts: Vec::new() })
    }

    pub(super) fn size(&self) -> usize {
        self.hosts.len()
    }

    /// Returns the new host's number. Its name is its address.
    pub(super) fn add_host(&mut self) -> Result<usize> {
        let (host, switch) = (self.hosts.len(), self.switch.keeper.id());
        let address = address(host);
        self.hosts.push(Namespace::new(&format!(
            "hostname {address}; ip link set lo up
             ip link add eth0 type veth peer port{host} netns {switch}
             ip address add {address}/24 dev eth0; ip link set eth0 up"
        ))?);
        self.mend(host).map(|()| host)
    }

    /// A command whose arguments are a program to run on `host`.
    pub(super) fn command(&self, host: usize) -> Command {
        self.hosts[host].command()
    }

    /// The id and name of each.
    pub(super) fn processes(&self, host: usize) -> Vec<(Pid, String)> {
        self.hosts[host].processes()
    }

    pub(super) fn kill(&self, host: usize) {
        self.hosts[host].kill_all();
    }

    /// From now on the host's packets vanish.
    pub(super) fn cut(&self, host: usize) -> Result<()> {
        self.switch.run(&format!("ip link set port{host} nomaster"))
    }

    pub(super) fn mend(&self, host: usize) -> Result<()> {
        self.switch.run(&format!("ip link set port{host} master switch up"))
    }

    /// Isolated hosts reach all others, but not each other.
    pub(super) fn isolate(&self, host: usize) -> Result<()> {
        self.mend(host)?;
        self.switch.run(&format!("bridge link set dev port{host} isolated on"))
    }
}
