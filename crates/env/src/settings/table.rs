//! Every setting, one line each. docs/settings.md lists the same keys.

use dist_core::{PortRange, Result};

use self::Kind::{
    Choice, Count, Duration, InitMethod, Name, Pause, PemFile, Ports, Secret, Size, Switch, Text,
};
use crate::values::{parse_choice, parse_switch};
use crate::{Rendezvous, config_error, parse_duration, parse_size};

const LAUNCHERS: &[&str] = &[
    "auto", "none", "torchrun", "openmpi", "mpich", "mpi", "slurm", "mvapich", "jsrun", "flux",
    "pals", "pmi",
];

/// Key, kind and default. Key `a.b` is `b` in table `[a]` of the file, and variable `DIST_A_B`.
/// Every setting but the secrets reaches backends in `GroupOptions::params`.
pub(super) const SETTINGS: &[(&str, Kind, Option<&str>)] = &[
    ("advertise_addr", Text, None),
    ("backend", Name, Some("cpu")),
    ("check_device_calls", Switch, Some("false")),
    ("cpu.chunk_bytes", Size, None),
    ("cpu.one_shot_bytes", Size, None),
    ("cpu.spin", Pause, None),
    ("cpu.stash_bytes", Size, None),
    ("cpu.tcp_chunk_bytes", Size, None),
    ("cpu.tcp_one_shot_bytes", Size, None),
    ("cpu.tcp_peers", Count, None),
    ("cpu.uncached_bytes", Size, None),
    ("cpu.zero_copy_bytes", Size, None),
    ("deterministic", Switch, Some("false")),
    ("encrypt", Switch, Some("true")),
    ("etcd.ca_cert", PemFile, None),
    ("etcd.cert", PemFile, None),
    ("etcd.key", PemFile, None),
    ("etcd.password", Secret, None),
    ("etcd.user", Text, None),
    ("flight_calls", Count, None),
    ("flight_dir", Text, None),
    ("host_name", Text, None),
    ("init_method", InitMethod, Some("env://")),
    ("insecure", Switch, Some("false")),
    ("job_id", Text, None),
    ("keepalive", Duration, Some("30")),
    ("launcher", Choice(LAUNCHERS), Some("auto")),
    ("log", Choice(&["off", "error", "warn", "info", "debug", "trace"]), Some("warn")),
    ("min_memory_percent", Count, Some("90")),
    ("mpi.chunk_bytes", Size, None),
    ("nccl.library", Text, None),
    ("nccl.staging_bytes", Size, None),
    ("pin", Switch, Some("true")),
    ("plugin_path", Text, None),
    ("port_range", Ports, None),
    ("secret_file", Text, None),
    ("status", Switch, Some("true")),
    ("store_host", Choice(&["auto", "external", "torch"]), Some("auto")),
    ("timeout", Duration, Some("1800")),
    ("token", Secret, None),
    ("transport", Choice(&["auto", "shm", "tcp"]), Some("auto")),
    ("warn_after", Duration, Some("60")),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Kept as typed.
    Text,
    /// Text that is never shown.
    Secret,
    /// A path. It is shown, so the file's text in its place is refused.
    PemFile,
    /// Names in any letter case, or a path.
    Name,
    Choice(&'static [&'static str]),
    /// `true` or `false`.
    Switch,
    /// Seconds, above zero.
    Duration,
    /// Seconds, which may be zero.
    Pause,
    /// Bytes.
    Size,
    /// A whole number.
    Count,
    Ports,
    InitMethod,
}

impl Kind {
    /// The one spelling of `typed` that readers of the setting see.
    pub(super) fn normalise(self, typed: &str) -> Result<String> {
        let text = typed.trim();
        Ok(match self {
            PemFile if text.contains("-----BEGIN") => {
                return Err(config_error("(hidden) is the text of a PEM file; give its path"));
            }
            Text | Secret | PemFile => text.to_owned(),
            Name if text.contains('/') => text.to_owned(),
            Name => text.to_lowercase().split_whitespace().collect(),
            Choice(choices) => parse_choice(text, choices)?.to_owned(),
            Switch => parse_switch(text)?.to_string(),
            Duration => match parse_duration(text)? {
                std::time::Duration::ZERO => {
                    return Err(config_error(format!(
                        "{text:?} leaves no time; to wait very long, write 365d"
                    )));
                }
                duration => duration.as_secs_f64().to_string(),
            },
            Pause => parse_duration(text)?.as_secs_f64().to_string(),
            Size => parse_size(text)?.to_string(),
            Count => text
                .parse::<u64>()
                .map_err(|_| config_error(format!("{text:?} is not a whole number")))?
                .to_string(),
            Ports => (text.parse::<PortRange>())
                .map_err(|fix| config_error(format!("{text:?} is no range of ports; {fix}")))?
                .to_string(),
            InitMethod => Rendezvous::from_url(text).map(|_| text.to_owned())?,
        })
    }
}
