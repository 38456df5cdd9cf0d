//! The launchers of one job on a [`Network`], and what they print.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use super::network::{Network, address};
use super::{PROGRAM, Result};

/// A job that takes longer for anything has hung.
pub(super) const HANG: Duration = Duration::from_secs(120);
const ETCD_MEMBERS: usize = 3;

pub(super) struct Line {
    pub(super) at: Instant,
    pub(super) host: usize,
    pub(super) text: String,
}

impl Line {
    /// The generation and the ranks of a group that has finished its first step.
    pub(super) fn group(&self) -> Option<(u64, Vec<usize>)> {
        let (generation, rest) = self.text.strip_prefix("generation ")?.split_once(": ranks ")?;
        Some((generation.parse().ok()?, serde_json::from_str(rest.split_once(", step")?.0).ok()?))
    }
}

pub(super) struct Job<'a> {
    pub(super) network: Network,
    built: &'a Path,
    /// Each with its host.
    launchers: Vec<(usize, Child)>,
    etcd: Vec<Child>,
    output: (Sender<Line>, Receiver<Line>),
    pub(super) lines: Vec<Line>,
    pub(super) variables: Vec<(&'static str, &'static str)>,
    directory: tempfile::TempDir,
}

impl<'a> Job<'a> {
    pub(super) fn new(built: &'a Path, hosts: usize) -> Result<Self> {
        let mut network = Network::new()?;
        (0..hosts).try_for_each(|_| network.add_host().map(drop))?;
        let (launchers, etcd, lines, variables) = Default::default();
        let (output, directory) = (mpsc::channel(), tempfile::tempdir()?);
        Ok(Self { network, built, launchers, etcd, output, lines, variables, directory })
    }

    /// Starts a member on each of the first three hosts, and returns their addresses.
    pub(super) fn start_etcd(&mut self) -> Result<String> {
        let all = |each: fn(usize) -> String| Vec::from_iter((0..ETCD_MEMBERS).map(each)).join(",");
        let cluster = all(|host| format!("m{host}=http://{}:2380", address(host)));
        for host in 0..ETCD_MEMBERS {
            let [clients, peers] = [2379, 2380].map(|it| format!("http://{}:{it}", address(host)));
            let line = format!(
                "etcd --name m{host} --initial-cluster {cluster} --listen-client-urls {clients} \
                 --advertise-client-urls {clients} --listen-peer-urls {peers} \
                 --initial-advertise-peer-urls {peers}"
            );
            let mut etcd = self.network.command(host);
            etcd.args(line.split_whitespace()).current_dir(&self.directory);
            self.etcd.push(etcd.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        }
        Ok(all(|host| format!("{}:2379", address(host))))
    }

    /// Runs the `launcher`'s words on `host`, and then the program with these `arguments`.
    pub(super) fn launch(&mut self, host: usize, launcher: &str, arguments: &str) -> Result<()> {
        let (reader, writer) = std::io::pipe()?;
        let path = std::env::var_os("PATH").unwrap_or_default();
        let path = std::env::join_paths(
            [self.built.into()].into_iter().chain(std::env::split_paths(&path)),
        )?;
        let mut command = self.network.command(host);
        command.args(launcher.split_whitespace()).arg(PROGRAM).args(arguments.split_whitespace());
        command
            .env("PATH", path)
            .env("DIST_TOKEN", "the token of a test")
            .envs(self.variables.clone());
        command.current_dir(&self.directory).stdin(Stdio::null());
        self.launchers.push((host, command.stdout(writer.try_clone()?).stderr(writer).spawn()?));
        let output = self.output.0.clone();
        std::thread::spawn(move || {
            let mut lines = BufReader::new(reader).lines().map_while(std::io::Result::ok);
            lines.try_for_each(|text| output.send(Line { at: Instant::now(), host, text }))
        });
        Ok(())
    }

    /// Waits for a group of `size` ranks that has not been waited for yet, and says when it had
    /// finished a step.
    pub(super) fn await_group(&mut self, size: usize) -> Result<Instant> {
        let began = Instant::now();
        while began.elapsed() < HANG {
            let Ok(line) = self.output.1.recv_timeout(Duration::from_millis(100)) else {
                match self.has_ended() {
                    true => break,
                    false => continue,
                }
            };
            let (at, found) = (line.at, line.group().is_some_and(|(_, ranks)| ranks.len() == size));
            self.lines.push(line);
            if found {
                return Ok(at);
            }
        }
        Err(format!("no group of {size} ranks came to train").into())
    }

    fn has_ended(&mut self) -> bool {
        self.launchers.iter_mut().all(|(_, launcher)| !matches!(launcher.try_wait(), Ok(None)))
    }

    fn leftovers(&self) -> Vec<String> {
        let all = (0..self.network.size()).flat_map(|host| self.network.processes(host));
        all.map(|(_, name)| name).filter(|name| name != "etcd").collect()
    }

    /// Lets stopped processes go on, if the job has not ended within `time`.
    pub(super) fn resume_after(&mut self, time: Duration) {
        let began = Instant::now();
        while !self.has_ended() && began.elapsed() < time {
            std::thread::sleep(Duration::from_millis(20));
        }
        let all = (0..self.network.size()).flat_map(|host| self.network.processes(host));
        all.for_each(|(pid, _)| _ = kill_process(pid, Signal::CONT));
    }

    /// Waits until nothing of the job runs, and returns each launcher's host and status.
    pub(super) fn finish(&mut self) -> Result<Vec<(usize, ExitStatus)>> {
        let began = Instant::now();
        while !(self.has_ended() && self.leftovers().is_empty()) {
            if began.elapsed() > HANG {
                return Err(format!("it hung, or left processes: {:?}", self.leftovers()).into());
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        // Each pipe has lost its last writer, so its thread ends.
        self.output.0 = mpsc::channel().0;
        self.lines.extend(self.output.1.iter());
        self.launchers.iter_mut().map(|(host, launcher)| Ok((*host, launcher.wait()?))).collect()
    }

    /// All that has been printed, for people.
    pub(super) fn log(&mut self) -> String {
        self.lines.extend(self.output.1.try_iter());
        let began = self.lines.iter().map(|line| line.at).min().unwrap_or_else(Instant::now);
        let show = |Line { at, host, text }: &Line| {
            format!("  {:>7.3} host {host}: {text}\n", (*at - began).as_secs_f64())
        };
        self.lines.iter().map(show).collect()
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        (0..self.network.size()).for_each(|host| self.network.kill(host));
        let launchers = self.launchers.iter_mut().map(|(_, launcher)| launcher);
        launchers.chain(&mut self.etcd).for_each(|child| _ = child.kill().and(child.wait()));
    }
}
