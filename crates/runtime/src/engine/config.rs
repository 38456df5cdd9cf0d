//! What an engine asks for, and how that becomes settings.

use std::time::Duration;

use dist_core::{Backends, Device, GroupOptions, Result};
use dist_topology::{Axis, Mapping, Place, Sizes};
use serde::{Deserialize, Serialize};

use crate::registry::{Choice, Memory, find_for};
use crate::{Init, Job, config_error};

const STAGING: &str = "nccl.staging_bytes";

/// Where an engine's tensors live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeviceKind {
    /// Host memory.
    #[default]
    #[serde(alias = "CPU")]
    Cpu,
    /// One NVIDIA GPU for each rank.
    #[serde(alias = "CUDA")]
    Cuda,
}

/// What [`Engine::start`](crate::Engine::start) needs to know.
///
/// Every field may be left out. One that keeps its default defers to `dist.toml` and the `DIST_*`
/// variables. Ranks may differ only in `init_method`, `timeout`, `pin`, `base_device` and
/// `device_step`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EngineConfig {
    /// Where tensors live.
    pub device: DeviceKind,
    /// The parallel sizes. `nnodes` is taken from the job.
    pub mapping: Sizes,
    /// Such as `cpu`, `mpi` or `cpu:gloo,cuda:nccl`. A CPU engine uses only the `cpu:` part.
    pub backend: Option<String>,
    /// Where ranks meet: `env://`, `tcp://HOST:PORT`, `file:///PATH` or `etcd://HOST:PORT,...`.
    pub init_method: Option<String>,
    /// How long start-up, and then each call, may wait. In a file: seconds, or text such as `5m`.
    #[serde(with = "seconds")]
    pub timeout: Option<Duration>,
    /// Reduce in rank order, so that a row's sum does not depend on its batch.
    pub deterministic: bool,
    /// On by default. Off, host memory is reduced over TCP instead of through shared memory.
    pub custom_all_reduce: bool,
    /// The elements in one token's hidden state. With `max_tokens`, it sizes the staging buffer
    /// that each group takes on a GPU in deterministic mode: 4 bytes an element, from 1 MiB to
    /// 1 GiB. The setting `nccl.staging_bytes` wins.
    pub hidden_size: Option<usize>,
    /// The most tokens in one collective. Larger ones still work, in several rounds.
    pub max_tokens: Option<usize>,
    /// On by default. Off, the process keeps the CPUs that it was started with.
    pub pin: bool,
    /// Start-up fails if a rank's free memory is under this share of another's. The default is
    /// 90, and 0 turns the check off.
    pub min_memory_percent: Option<u8>,
}

impl Default for EngineConfig {
    fn default() -> Self {
        Self::new(Sizes::default())
    }
}

impl EngineConfig {
    /// A CPU engine with these parallel sizes.
    pub fn new(mapping: Sizes) -> Self {
        Self {
            device: DeviceKind::Cpu,
            mapping,
            backend: None,
            init_method: None,
            timeout: None,
            deterministic: false,
            custom_all_reduce: true,
            hidden_size: None,
            max_tokens: None,
            pin: true,
            min_memory_percent: None,
        }
    }

    pub(super) fn override_settings(&self, init: Init) -> Init {
        let settings = [
            ("backend", self.backend.clone()),
            ("init_method", self.init_method.clone()),
            ("deterministic", self.deterministic.then(|| "true".into())),
            ("transport", (!self.custom_all_reduce).then(|| "tcp".into())),
            ("pin", (!self.pin).then(|| "false".into())),
            ("min_memory_percent", self.min_memory_percent.map(|percent| percent.to_string())),
        ];
        let given = settings.into_iter().filter_map(|(key, value)| Some((key, value?)));
        let init = given.fold(init, |init, (key, value)| init.set(key, value));
        self.timeout.into_iter().fold(init, Init::timeout)
    }

    pub(super) fn backends(&self, init: &mut Init) -> Result<Backends> {
        if init.device.is_some() {
            return Err(config_error(
                "an engine selects its own device; set its config's device and base_device instead",
            ));
        }
        if let Some(own) = init.backends.take() {
            return Ok(own);
        }
        let settings = init.settings()?;
        let text = settings.get("backend").unwrap_or("cpu");
        let choice = Choice::parse(text)?;
        let host = Backends::new(find_for(Memory::Host, choice.host, &settings)?);
        match self.device {
            DeviceKind::Cuda => Ok(host.with_device(find_for(
                Memory::Device,
                choice.device.unwrap_or("nccl"),
                &settings,
            )?)),
            DeviceKind::Cpu if choice.device.is_some() && !text.contains(',') => {
                Err(config_error(format!(
                    "the backend {text} is for GPUs, but the engine's device is cpu; set device to cuda"
                )))
            }
            DeviceKind::Cpu => Ok(host),
        }
    }

    /// The device of the rank with this index on its node, whatever the size of the world.
    pub(super) fn device_index(&self, local_rank: usize) -> Result<usize> {
        let sizes = Sizes::default().base_device(self.mapping.base_device);
        let mapping = Mapping::new(1, &sizes.device_step(self.mapping.device_step));
        Ok(mapping.map_err(|cause| config_error(cause.to_string()))?.device_index(local_rank))
    }

    pub(super) fn place(&self, rank: usize, size: usize, nnodes: usize) -> Result<Place> {
        if let Some(asked) = self.mapping.nnodes.filter(|&asked| asked != nnodes) {
            return Err(config_error(format!(
                "the mapping has nnodes {asked}, but the job runs on {nnodes}; leave nnodes out"
            )));
        }
        let equal_nodes = Some(nnodes).filter(|&nnodes| size.is_multiple_of(nnodes));
        Mapping::new(size, &self.mapping.nnodes(equal_nodes))
            .and_then(|mapping| mapping.place(rank))
            .map_err(|cause| config_error(cause.to_string()))
    }

    pub(super) fn group_options(&self, job: &Job, device: Device) -> GroupOptions {
        let mut options = job.options_on(device);
        // The CPU backend's staging is sized for the cache, whatever the messages.
        let chosen = job.settings().iter().any(|it| it.key == STAGING && it.origin != "default");
        if let (Some(hidden_size), Some(max_tokens), false) =
            (self.hidden_size, self.max_tokens, chosen)
        {
            let bytes = hidden_size.saturating_mul(max_tokens).saturating_mul(size_of::<f32>());
            options.params.insert(STAGING.into(), bytes.clamp(1 << 20, 1 << 30).to_string());
        }
        options
    }

    /// What all ranks must have alike, by name. Addresses, deadlines and pinning may differ.
    pub(super) fn terms(&self, job: &Job, place: Option<&Place>) -> Vec<(String, String)> {
        let setting = |key| (key, job.settings().get(key).unwrap_or_default().to_owned());
        let size = |size: Option<usize>| size.map_or("unset".into(), |size| size.to_string());
        let mut terms = vec![
            ("device", format!("{:?}", self.device).to_lowercase()),
            ("custom_all_reduce", self.custom_all_reduce.to_string()),
            ("hidden_size", size(self.hidden_size)),
            ("max_tokens", size(self.max_tokens)),
            setting("deterministic"),
            setting("min_memory_percent"),
        ];
        if let Some(mapping) = place.map(Place::mapping) {
            let axes = Axis::ALL.iter();
            terms.extend(axes.map(|&axis| (axis.name(), mapping.size(axis).to_string())));
        }
        terms.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

mod seconds {
    use std::time::Duration;

    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub(super) fn serialize<S: Serializer>(
        time: &Option<Duration>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        time.map(|time| time.as_secs_f64()).serialize(to)
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Option<Duration>, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "a timeout is seconds, or text such as \"5m\"")]
        enum Typed {
            Seconds(f64),
            Text(String),
        }
        let read = |typed| match typed {
            Typed::Seconds(seconds) => {
                Duration::try_from_secs_f64(seconds).map_err(D::Error::custom)
            }
            Typed::Text(text) => dist_env::parse_duration(&text).map_err(D::Error::custom),
        };
        Option::deserialize(from)?.map(read).transpose()
    }
}
