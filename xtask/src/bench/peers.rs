//! The contenders: ours, and whichever peers are installed, each at its fastest settings.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::de::DeserializeOwned;

use super::cases::{Case, Transport, Variant};
use super::hosts::{ADDRESSES, Hosts, INTERFACE};

/// Keeps large buffers on the heap, in huge pages. Every contender gets it.
const MALLOC: &str =
    "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000:glibc.malloc.hugetlb=1";
/// Keeps glibc from copying with `rep movsb`, which some addresses make very slow on Zen 3.
const VECTOR_COPIES: &str = "glibc.cpu.x86_rep_movsb_threshold=4000000000";
const UCX: &str =
    "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=self,sm";
const TCP: &str = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo";
const LONG_TCP: &str = "--mca btl_tcp_eager_limit 1048576 --mca btl_tcp_max_send_size 1048576";
const RING: &str = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5 \
                    --mca coll_tuned_allreduce_algorithm_segmentsize 262144";

const CROWDED: &str = "--oversubscribe --bind-to none --mca mpi_yield_when_idle 1";

/// A program that prints lines of JSON.
pub(super) struct Contender {
    pub(super) name: String,
    pub(super) most_rounds: u16,
    words: Vec<OsString>,
    /// What runs on the second host meanwhile, with the same flags.
    partner: Option<Box<Self>>,
}

impl Contender {
    pub(super) fn new(name: impl Into<String>, program: &Path, flags: &str) -> Self {
        let words = vec![program.into()];
        Self { name: name.into(), most_rounds: u16::MAX, words, partner: None }.with(flags)
    }

    /// Starts it through `wrapper`.
    fn under(mut self, wrapper: &str) -> Self {
        self.words.splice(..0, wrapper.split_whitespace().map(OsString::from));
        self
    }

    pub(super) fn with_path(mut self, path: &Path) -> Self {
        self.words.push(path.into());
        self
    }

    pub(super) fn with(mut self, flags: &str) -> Self {
        self.words.extend(flags.split_whitespace().map(OsString::from));
        self
    }

    fn command(&self, flags: &[&str]) -> Command {
        // A peer that hangs must not hang the benchmark.
        let mut command = Command::new("timeout");
        command.arg("300").args(&self.words).env("GLIBC_TUNABLES", MALLOC);
        command.envs(
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")),
        );
        command.args(flags).stdin(Stdio::null());
        command
    }

    pub(super) fn run<Line: DeserializeOwned>(
        &self,
        flags: &[&str],
    ) -> Result<Vec<Line>, Box<dyn Error>> {
        let partner =
            self.partner.as_ref().map(|it| it.command(flags).stdout(Stdio::null()).spawn());
        let partner = partner.transpose()?;
        let output = self.command(flags).output();
        partner.map(|mut partner| partner.wait()).transpose()?;
        let output = output?;
        if !output.status.success() {
            let (name, said) = (&self.name, String::from_utf8_lossy(&output.stderr));
            return Err(format!("{name} failed ({}): {:.300}", output.status, said.trim()).into());
        }
        let printed = String::from_utf8_lossy(&output.stdout);
        let lines = printed.lines().filter(|line| line.starts_with('{'));
        Ok(lines.map(serde_json::from_str).collect::<Result<_, _>>()?)
    }
}

/// The usual way, and then the case's variants.
pub(super) fn ours(
    name: &str,
    distctl: &Path,
    case: &Case<'_>,
    hosts: Option<&Hosts>,
) -> Vec<Contender> {
    let Case { ranks, transport, ops, .. } = *case;
    let entry = |variant: Option<Variant>| {
        let name = variant.map_or(name.into(), |it| format!("{name}, {}", it.label()));
        let bench = format!("bench --json --ops {ops} {}", variant.map_or("", Variant::flags));
        let Some(hosts) = hosts else {
            let transport = if transport == Transport::Shm { "shm" } else { "tcp" };
            return Contender::new(
                name,
                distctl,
                &format!("{bench} -n {ranks} --transport {transport}"),
            );
        };
        let encrypts = variant == Some(Variant::Encrypted)
            || transport == Transport::Hosts { is_shaped: true };
        let [first, second] = [0, 1].map(|host| {
            let node = format!("--nnodes 2 --node-rank {host} --master-addr {}", ADDRESSES[0]);
            Contender::new(&name, distctl, &format!("run --raw-output -n {} {node} --", ranks / 2))
                .under(&format!(
                    "{} env DIST_TOKEN=bench DIST_ENCRYPT={encrypts}",
                    hosts.enter(host)
                ))
                .with_path(distctl)
                .with(&bench)
        });
        Contender { partner: Some(Box::new(second)), ..first }
    };
    [None].into_iter().chain(case.variants.iter().copied().map(Some)).map(entry).collect()
}

enum Kind {
    OpenMpi { major: u32 },
    Mpich,
    IntelMpi,
    Gloo,
}

pub(super) struct Peer {
    /// Such as `Open MPI 5.0.11`.
    pub(super) name: String,
    kind: Kind,
    launcher: PathBuf,
    program: PathBuf,
}

fn output_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn source_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(name)
}

/// Looks in every directory on `PATH`, and builds the MPI program `source` for each MPI found.
pub(super) fn find(source: &str, wanted: &[String]) -> Result<Vec<Peer>, Box<dyn Error>> {
    let build = super::target()?.join("peers").join(source);
    let is_wanted = |name: &str| {
        let name = name.replace(' ', "").to_lowercase();
        wanted.iter().any(|prefix| name.starts_with(&prefix.replace(' ', "").to_lowercase()))
    };
    let mut peers: Vec<Peer> = Vec::new();
    for directory in std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()) {
        for suffix in ["", ".openmpi", ".mpich"] {
            let [launcher, compiler] =
                ["mpiexec", "mpicc"].map(|name| directory.join(format!("{name}{suffix}")));
            let Some((name, kind)) = identify_mpi(&launcher) else { continue };
            if !is_wanted(&name) || !compiler.exists() || peers.iter().any(|peer| peer.name == name)
            {
                continue;
            }
            let program = build.join(name.replace(' ', "-"));
            std::fs::create_dir_all(&build)?;
            // The `mpicc` of Intel's wheels does not find its own library.
            let is_intel = matches!(kind, Kind::IntelMpi);
            let mut compile = Command::new(if is_intel { "cc".into() } else { compiler });
            compile.envs([("OMPI_CC", "cc"), ("MPICH_CC", "cc")]).args(["-O2", "-o"]).arg(&program);
            compile.arg(source_path(source));
            if is_intel {
                compile
                    .arg("-I")
                    .args(["../include", "../lib/libmpi.so.12"].map(|it| directory.join(it)));
            }
            compile.arg("-Xlinker").arg("-rpath");
            match output_of(compile.arg("-Xlinker").arg(directory.join("../lib"))) {
                Some(_) => peers.push(Peer { name, kind, launcher, program }),
                None => eprintln!("left out: {name}, whose compiler failed: {compile:?}"),
            }
        }
    }
    let mut python = Command::new("python3");
    python.args(["-c", "import torch; print(torch.__version__)"]);
    if let Some(version) = is_wanted("gloo").then(|| output_of(&mut python)).flatten() {
        let (name, program) =
            (format!("Gloo {}", version.trim()), source_path("gloo_collectives.py"));
        peers.push(Peer { name, kind: Kind::Gloo, launcher: "chrt".into(), program });
    }
    Ok(peers)
}

fn identify_mpi(launcher: &Path) -> Option<(String, Kind)> {
    let text = output_of(Command::new(launcher).arg("--version"))?;
    let version =
        text.split_whitespace().find(|word| word.starts_with(|c: char| c.is_ascii_digit()))?;
    if text.contains("Intel(R) MPI") {
        return Some((format!("Intel MPI {version}"), Kind::IntelMpi));
    }
    if text.contains("HYDRA") {
        return Some((format!("MPICH {version}"), Kind::Mpich));
    }
    let major = version.split('.').next()?.parse().ok().filter(|_| text.contains("(Open"))?;
    Some((format!("Open MPI {version}"), Kind::OpenMpi { major }))
}

impl Peer {
    /// The settings worth trying; which of them is fastest depends on the size.
    pub(super) fn contenders(
        &self,
        case: &Case<'_>,
        cores: usize,
        hosts: Option<&Hosts>,
    ) -> Vec<Contender> {
        let is_crowded = case.ranks > cores;
        let mut all = self.configurations(case, is_crowded, hosts);
        if case.transport == Transport::Shm && !is_crowded && !matches!(self.kind, Kind::Gloo) {
            let tuned = format!("env GLIBC_TUNABLES={MALLOC}:{VECTOR_COPIES}");
            all.extend(self.configurations(case, is_crowded, hosts).into_iter().map(|it| {
                Contender { name: format!("{} vector-copies", it.name), ..it }.under(&tuned)
            }));
        }
        all
    }

    fn configurations(
        &self,
        case: &Case<'_>,
        is_crowded: bool,
        hosts: Option<&Hosts>,
    ) -> Vec<Contender> {
        let Case { ranks, transport, ops, .. } = *case;
        let entry = |flags: &str| self.entry("", flags, ops);
        match self.kind {
            Kind::OpenMpi { major } => self.open_mpi(major, case, is_crowded, hosts),
            Kind::Mpich | Kind::IntelMpi if transport != Transport::Shm => Vec::new(),
            // MPICH never yields, so it would only waste time when crowded.
            Kind::Mpich if is_crowded => Vec::new(),
            Kind::Mpich => vec![entry(&format!("-n {ranks} -bind-to core -genv UCX_TLS self,sm"))],
            Kind::IntelMpi => {
                let yields = "I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1 I_MPI_PIN=0";
                let settings =
                    format!("env I_MPI_FABRICS=shm {}", if is_crowded { yields } else { "" });
                vec![entry(&format!("-launcher fork -host localhost -n {ranks}")).under(&settings)]
            }
            Kind::Gloo if case.rewrite => Vec::new(),
            Kind::Gloo => {
                let mut gloo = entry("-b 0 python3").with(&format!("--ranks {ranks}"));
                if let Some(hosts) = hosts {
                    let enter = [0, 1].map(|host| hosts.pid(host));
                    gloo = (gloo.with(&format!("--hosts {},{}", enter[0], enter[1])))
                        .under(&format!("env GLOO_SOCKET_IFNAME={INTERFACE}"));
                } else if !is_crowded {
                    gloo = gloo.with("--pin");
                }
                if case.variants.contains(&Variant::Bf16) {
                    gloo = gloo.with("--ops all_reduce,all_reduce_bf16");
                }
                // It takes seconds to start.
                vec![Contender { most_rounds: 3, ..gloo }]
            }
        }
    }

    fn entry(&self, label: &str, flags: &str, ops: &str) -> Contender {
        let launcher =
            Contender::new(format!("{} {label}", self.name).trim(), &self.launcher, flags);
        launcher.with_path(&self.program).with("--ops").with(ops)
    }

    fn open_mpi(
        &self,
        major: u32,
        case: &Case<'_>,
        is_crowded: bool,
        hosts: Option<&Hosts>,
    ) -> Vec<Contender> {
        let Case { ranks, transport, ops, .. } = *case;
        let own =
            format!("--mca pml ob1 --mca btl self,{}", if major < 5 { "vader" } else { "sm" });
        let tcp_paths = |label: &str, flags: String| {
            [(format!("{label}-long"), format!("{flags} {LONG_TCP}")), (label.to_owned(), flags)]
        };
        let between = format!(
            "--host {} {own},tcp --mca btl_tcp_if_include {INTERFACE}",
            ADDRESSES.map(|address| format!("{address}:{}", ranks / 2)).join(",")
        );
        let paths = match transport {
            Transport::Shm => [("ucx".into(), UCX.into()), ("ob1".into(), own)],
            Transport::Tcp => tcp_paths("tcp", TCP.into()),
            Transport::Hosts { .. } => tcp_paths("tcp", format!("{between} --mca coll ^han")),
        };
        let placement = match (is_crowded, hosts) {
            (true, _) => CROWDED,
            (false, None) => "--bind-to core",
            // It would give both hosts the same cores.
            (false, Some(_)) => "--bind-to none",
        };
        let entry = |label: &str, flags: &str, ops| {
            let mut entry = self.entry(label, &format!("-n {ranks} {placement} {flags}"), ops);
            if let Some(hosts) = hosts {
                let agent = ["--mca".into(), "plm_rsh_agent".into(), source_path("ssh.sh").into()];
                entry.words.splice(1..1, agent);
                entry.words.insert(0, format!("ENTER_SECOND_HOST={}", hosts.enter(1)).into());
                entry = entry.under(&format!("{} env", hosts.enter(0)));
            }
            entry
        };
        let mut all = Vec::from_iter(paths.iter().map(|(label, flags)| entry(label, flags, ops)));
        for (label, flags) in paths.iter().filter(|_| ops.contains("all_reduce")) {
            all.push(entry(&format!("{label}+ring"), &format!("{flags} {RING}"), "all_reduce"));
        }
        // It works in two levels, and stands aside where a host has one rank.
        if hosts.is_some() && ranks > 2 {
            let paths = tcp_paths("han", format!("{between} --mca coll_han_priority 100"));
            all.extend(paths.map(|(label, flags)| entry(&label, &flags, ops)));
        }
        all
    }
}
