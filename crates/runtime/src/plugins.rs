//! Backends that the settings name as plugins.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};

use dist_core::{Backend, Result};
use dist_env::Settings;
use dist_plugin::{Plugin, SearchPath};

use crate::config_error;
use crate::registry::{Memory, require_trust};

pub(crate) fn search_path(settings: &Settings) -> SearchPath {
    SearchPath::new(settings.get("plugin_path").unwrap_or_default())
}

/// The file of the plugin `name`, which is itself a file if it has a `/`.
pub(crate) fn locate(name: &str, settings: &Settings) -> Result<PathBuf> {
    if name.contains('/') { Ok(name.into()) } else { search_path(settings).find(name) }
}

pub(crate) fn load(memory: Memory, file: &Path, settings: &Settings) -> Result<Plugin> {
    let by_path = settings.get("backend").is_some_and(|name| name.contains('/'));
    require_trust(settings, |key| {
        matches!(key, "plugin_path" | "nccl.library") || key == "backend" && by_path
    })?;
    // SAFETY: whoever runs this program has named the file or its directory, as with LD_PRELOAD.
    let plugin = unsafe { Plugin::load(file) }?;
    let (name, file) = (plugin.name(), file.display());
    match (memory, plugin.is_device_backend()) {
        (Memory::Host, true) => Err(config_error(format!(
            "the plugin {file} is for device memory; write the backend as cuda:{name}"
        ))),
        (Memory::Device, false) => Err(config_error(format!(
            "the plugin {file} is for host memory; write the backend as cpu:{name}"
        ))),
        _ => Ok(plugin),
    }
}
