//! Backends by name.

use std::sync::Arc;

use dist_core::{Backend, Error, Result};
use dist_env::Settings;

use crate::{config_error, unavailable};

/// The backends that a cargo feature of the same name builds in.
pub(crate) const BACKEND_NAMES: &[&str] = &["cpu", "nccl", "mpi"];

/// The backend called `name`, in lower case, or why this build has none.
///
/// With feature `plugin`, a name that is not built in is looked for in the `plugin_path` setting,
/// and one with a `/` is a plugin's file.
pub fn find_backend(name: &str, settings: &Settings) -> Result<Arc<dyn Backend>> {
    find_for(Memory::Any, name, settings)
}

/// Whose calls a backend is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Memory {
    Host,
    Device,
    Any,
}

pub(crate) fn find_for(
    memory: Memory,
    name: &str,
    settings: &Settings,
) -> Result<Arc<dyn Backend>> {
    let name = canonical(name);
    require_trust(settings, |key| name.contains("nccl") && key == "nccl.library")?;
    if let Some(backend) = built_in(name) {
        return Ok(backend);
    }
    #[cfg(feature = "plugin")]
    return match crate::plugins::locate(name, settings) {
        Ok(file) => Ok(Arc::new(crate::plugins::load(memory, &file, settings)?)),
        Err(absent) => Err(not_built_in(name, absent.message())),
    };
    #[cfg(not(feature = "plugin"))]
    {
        let _ = (memory, settings);
        Err(not_built_in(name, "loading one takes the cargo feature `plugin`"))
    }
}

pub(crate) fn built_in(name: &str) -> Option<Arc<dyn Backend>> {
    match name {
        #[cfg(feature = "cpu")]
        "cpu" => Some(Arc::new(dist_cpu::CpuBackend::new())),
        #[cfg(feature = "mpi")]
        "mpi" => Some(Arc::new(dist_mpi::MpiBackend::new())),
        #[cfg(feature = "nccl")]
        "nccl" => Some(Arc::new(dist_nccl::NcclBackend::new())),
        _ => None,
    }
}

/// A `dist.toml` that merely lies in the current directory must not be able to run code.
pub(crate) fn require_trust(settings: &Settings, names_code: impl Fn(&str) -> bool) -> Result<()> {
    match settings.iter().find(|setting| setting.origin == "dist.toml" && names_code(setting.key)) {
        Some(setting) => Err(config_error(format!(
            "the current directory's dist.toml sets {}, but is not trusted to load code; \
             to trust it, set DIST_CONFIG=./dist.toml",
            setting.key
        ))),
        None => Ok(()),
    }
}

fn canonical(name: &str) -> &str {
    if matches!(name, "tcp" | "gloo") { "cpu" } else { name }
}

fn not_built_in(name: &str, no_plugin: &str) -> Error {
    if BACKEND_NAMES.contains(&name) {
        let message = format!(
            "the backend {name} is not built in; turn on the cargo feature `{name}` of \
             dist-runtime or dist-cli, or install its plugin\n  {no_plugin}"
        );
        return unavailable(message);
    }
    let known = || BACKEND_NAMES.iter().chain(&["gloo", "tcp"]);
    let near = known().find(|known| strsim::damerau_levenshtein(name, known) <= 1);
    config_error(format!(
        "there is no backend {name:?} (DIST_BACKEND); the names are {}{}\n  nor is it a plugin: {no_plugin}",
        known().copied().collect::<Vec<_>>().join(", "),
        near.map(|near| format!("; did you mean {near}?")).unwrap_or_default()
    ))
}

/// The names of the backends for host memory and for device memory.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Choice<'a> {
    pub(crate) host: &'a str,
    pub(crate) device: Option<&'a str>,
}

impl<'a> Choice<'a> {
    /// Reads the `backend` setting: one name, or a name for each device as in PyTorch.
    pub(crate) fn parse(text: &'a str) -> Result<Self> {
        let (mut host, mut device) = (None, None);
        for part in text.split(',') {
            let (slot, name) = match part.split_once(':') {
                Some(("cpu", name)) if name != "nccl" => (&mut host, name),
                Some(("cuda", name)) if !matches!(canonical(name), "cpu" | "mpi") => {
                    (&mut device, name)
                }
                None if part == "nccl" => (&mut device, part),
                None => (&mut host, part),
                Some(_) => (&mut host, ""),
            };
            if name.is_empty() || slot.replace(name).is_some() {
                return Err(config_error(format!(
                    "the backend cannot be {text:?} (DIST_BACKEND); give one name, or one for \
                     each kind of memory as in cpu:gloo,cuda:nccl"
                )));
            }
        }
        Ok(Self { host: host.unwrap_or("cpu"), device })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_backend_always_comes_with_a_host_one() {
        let choice = |host, device| Ok(Choice { host, device });
        assert_eq!(Choice::parse("gloo"), choice("gloo", None));
        assert_eq!(Choice::parse("nccl"), choice("cpu", Some("nccl")));
        assert_eq!(Choice::parse("cuda:nccl,cpu:mpi"), choice("mpi", Some("nccl")));
        for bad in ["cpu,mpi", "cpu:nccl", "cuda:gloo", "xpu:xccl", "cpu:", ","] {
            assert!(Choice::parse(bad).unwrap_err().message().contains(bad));
        }
    }
}
