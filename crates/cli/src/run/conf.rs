//! `--rdzv-conf`, with torchrun's keys.

use std::time::Duration;

use dist_core::{Error, ErrorKind};
use dist_env::Settings;
use dist_launch::Nodes;

const KEYS: &str = "join_timeout, timeout, last_call_timeout, close_timeout, read_timeout, \
                    keep_alive_interval, keep_alive_max_attempt, is_host, and for etcd protocol, \
                    ca_cert, ssl_cert and ssl_cert_key";

#[derive(Clone, Default)]
pub(super) struct Conf {
    pub(super) nodes: Nodes,
    /// Settings of the launcher and of its workers.
    pub(super) settings: Vec<(&'static str, String)>,
    wants_tls: Option<bool>,
}

impl Conf {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let Self { mut nodes, mut settings, mut wants_tls } = Self::default();
        let (mut interval, mut attempts) = (None, None);
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (key, value) = (key.trim(), value.trim());
            let bad = |why: &str| format!("{key} {why}");
            let pause = || dist_env::parse_duration(value).map_err(|why| format!("{key}: {why}"));
            let time = || match pause()? {
                Duration::ZERO => Err(bad("must be above 0")),
                time => Ok(Some(time)),
            };
            match key {
                _ if value.is_empty() => return Err(bad("has no value; write KEY=VALUE")),
                "join_timeout" | "timeout" => nodes.join_timeout = time()?,
                "last_call_timeout" => nodes.last_call_timeout = Some(pause()?),
                "close_timeout" => nodes.close_timeout = time()?,
                "read_timeout" => nodes.read_timeout = time()?,
                "keep_alive_interval" => interval = time()?,
                "keep_alive_max_attempt" => match value.parse() {
                    Ok(count @ 1..) => attempts = Some::<u32>(count),
                    _ => return Err(bad("must be a number from 1")),
                },
                "is_host" => match value.to_lowercase().as_str() {
                    "1" | "true" | "t" | "yes" | "y" => nodes.is_host = Some(true),
                    "0" | "false" | "f" | "no" | "n" => nodes.is_host = Some(false),
                    _ => return Err(bad("must be true or false")),
                },
                "protocol" => match value.to_lowercase().as_str() {
                    scheme @ ("http" | "https") => wants_tls = Some(scheme == "https"),
                    _ => return Err(bad("must be http or https")),
                },
                "ca_cert" | "cacert" => settings.push(("etcd.ca_cert", value.into())),
                "ssl_cert" | "cert" => settings.push(("etcd.cert", value.into())),
                "ssl_cert_key" | "key" => settings.push(("etcd.key", value.into())),
                _ => return Err(bad(&format!("is not supported; the keys are {KEYS}"))),
            }
        }
        if interval.is_some() || attempts.is_some() {
            // With torchrun's default for the other.
            let seconds = interval.map_or(5.0, |it| it.as_secs_f64());
            settings.push(("keepalive", (seconds * f64::from(attempts.unwrap_or(3))).to_string()));
        }
        Ok(Self { nodes, settings, wants_tls })
    }

    pub(super) fn apply(&self, settings: &mut Settings) -> dist_core::Result<()> {
        self.settings.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        let message = match (self.wants_tls, settings.get("etcd.ca_cert")) {
            (Some(true), None) => "protocol=https needs ca_cert, the authority that signed etcd's",
            (Some(false), Some(_)) => "protocol is http, but ca_cert turns TLS on; drop one",
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Config, format!("--rdzv-conf: {message}")))
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = (String, &str)> {
        let variable = |key: &str| format!("DIST_{}", key.replace('.', "_").to_uppercase());
        self.settings.iter().map(move |(key, value)| (variable(key), value.as_str()))
    }
}
