//! Two hosts on one machine: network namespaces joined by veth, each with half of the cores.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::cores::allowed_cpus;

pub(super) const ADDRESSES: [&str; 2] = ["10.88.0.1", "10.88.0.2"];
pub(super) const INTERFACE: &str = "fabric";
/// A shaped link's rate in each direction, with headers.
pub(super) const SHAPED_BITS_A_SECOND: u64 = 1_000_000_000;

/// Each host is a process that waits for the end of its input. So the namespaces, and the link
/// with them, go when this process does, however it ends.
pub(super) struct Hosts(Vec<Child>);

impl Hosts {
    pub(super) fn new(is_shaped: bool) -> Result<Self, Box<dyn Error>> {
        let mut hosts = Self(Vec::new());
        for (host, address) in ADDRESSES.into_iter().enumerate() {
            let script = format!("hostname {address}; ip link set lo up; echo; exec cat");
            let mut unshare = Command::new("unshare");
            unshare.args(["--net", "--uts", "taskset", "-c", &cpus_of(host), "sh", "-ec", &script]);
            let mut host = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            let output = host.stdout.take().ok_or("no pipe")?;
            hosts.0.push(host);
            if BufReader::new(output).lines().next().is_none() {
                return Err("no network namespace could be made".into());
            }
        }
        let second = hosts.pid(1);
        hosts.run(
            0,
            &format!("ip link add {INTERFACE} type veth peer {INTERFACE} netns {second}"),
        )?;
        for (host, address) in ADDRESSES.into_iter().enumerate() {
            hosts.run(host, &format!("ip address add {address}/24 dev {INTERFACE}"))?;
            hosts.run(host, &format!("ip link set {INTERFACE} up"))?;
            if is_shaped {
                // The burst is two of TCP's largest packets; a smaller one loses rate to late timers.
                let filter =
                    format!("tbf rate {SHAPED_BITS_A_SECOND}bit burst 136kb latency 100ms");
                hosts.run(host, &format!("tc qdisc add dev {INTERFACE} root {filter}"))?;
            }
        }
        Ok(hosts)
    }

    pub(super) fn pid(&self, host: usize) -> u32 {
        self.0[host].id()
    }

    /// The words that run a command on `host`.
    pub(super) fn enter(&self, host: usize) -> String {
        format!("nsenter --target {} --net --uts taskset -c {}", self.pid(host), cpus_of(host))
    }

    fn run(&self, host: usize, command: &str) -> Result<(), Box<dyn Error>> {
        let line = format!("{} {command}", self.enter(host));
        match Command::new("sh").args(["-c", &line]).status()?.success() {
            true => Ok(()),
            false => Err(format!("`{command}` failed").into()),
        }
    }

    /// The bytes that have crossed the link so far, in both directions.
    pub(super) fn bytes_carried(&self) -> Result<u64, Box<dyn Error>> {
        let table = std::fs::read_to_string(format!("/proc/{}/net/dev", self.pid(0)))?;
        let row =
            table.lines().find_map(|row| row.trim().strip_prefix(INTERFACE)?.strip_prefix(':'));
        // Eight counters of what was received, then eight of what was sent, each with bytes first.
        let counters = row.ok_or("the link is gone")?.split_whitespace().step_by(8);
        Ok(counters.map(str::parse::<u64>).sum::<Result<_, _>>()?)
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        for host in &mut self.0 {
            // Waiting closes its input first.
            let _ = host.wait();
        }
    }
}

fn cpus_of(host: usize) -> String {
    let cpus = Vec::from_iter(allowed_cpus().map(|cpu| cpu.to_string()));
    cpus.chunks((cpus.len() / 2).max(1)).cycle().nth(host).unwrap_or_default().join(",")
}

/// The least that the busier of two hosts sends in one call, whatever the algorithm.
pub(super) fn least_bytes(op: &str, bytes: u64, ranks: usize) -> u64 {
    match op {
        "all_gather" | "reduce_scatter" => bytes / 2,
        "all_to_all" => bytes / 2 * (ranks as u64 / 2),
        _ => bytes,
    }
}
