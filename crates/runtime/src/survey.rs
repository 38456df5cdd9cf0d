//! What works on this machine, and why the rest does not.

use dist_core::{GroupOptions, Result};
use dist_env::Settings;

use crate::registry::{BACKEND_NAMES, built_in, find_backend};
use crate::unavailable;

/// One thing that [`survey`] tried.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// `backend`, `plugin`, `transport` or `device`.
    pub kind: &'static str,
    /// Such as `mpi`, `shm`, a plugin's file or a device's ordinal.
    pub name: String,
    /// What was found, or why it cannot be used.
    pub outcome: Result<String>,
}

/// Tries every backend, plugin, transport and GPU that `settings` and this build can reach.
///
/// It loads the plugins, but talks to no other process.
pub fn survey(settings: &Settings) -> Vec<Finding> {
    let mut options = GroupOptions::default();
    options.params = settings.params();
    let backends = BACKEND_NAMES.iter().map(|&name| {
        let origin = if built_in(name).is_some() { "built in" } else { "plugin" };
        let found = find_backend(name, settings).and_then(|backend| backend.probe(&options));
        finding("backend", name, found.map(|found| format!("{origin}: {found}")))
    });
    let transports = ["shm", "tcp"].map(|name| {
        let mut options = options.clone();
        options.params.insert("transport".into(), name.into());
        let found = find_backend("cpu", settings).and_then(|backend| backend.probe(&options));
        let reach = if name == "shm" { "within this host" } else { "within and between hosts" };
        finding("transport", name, found.map(|_| format!("for the cpu backend, {reach}")))
    });
    backends.chain(plugins(settings, &options)).chain(transports).chain(devices()).collect()
}

fn finding(kind: &'static str, name: impl ToString, outcome: Result<String>) -> Finding {
    Finding { kind, name: name.to_string(), outcome }
}

#[cfg(feature = "plugin")]
fn plugins(settings: &Settings, options: &GroupOptions) -> Vec<Finding> {
    use dist_core::Backend;

    use crate::plugins::{load, search_path};
    use crate::registry::Memory;

    let path = search_path(settings);
    let chosen = settings.get("backend").unwrap_or_default().split([',', ':']);
    let by_path = chosen.filter(|name| name.contains('/')).map(|file| (file.into(), file.into()));
    let files = path.list().into_iter().chain(by_path).map(|(name, file)| {
        let found = load(Memory::Any, &file, settings).and_then(|plugin| plugin.probe(options));
        let note = built_in(&name).map_or("", |_| "; the built-in backend has its name");
        finding("plugin", &name, found.map(|found| format!("{}: {found}{note}", file.display())))
    });
    let about_path = |reason: String| finding("plugin", "-", Err(unavailable(reason)));
    let mut findings: Vec<_> = files.chain(path.problems().into_iter().map(about_path)).collect();
    if findings.is_empty() {
        findings.push(about_path("DIST_PLUGIN_PATH names no directory with a plugin".into()));
    }
    findings
}

#[cfg(not(feature = "plugin"))]
fn plugins(_: &Settings, _: &GroupOptions) -> Vec<Finding> {
    vec![finding("plugin", "-", Err(unavailable("loading one takes the cargo feature `plugin`")))]
}

fn devices() -> Vec<Finding> {
    let gpus = match dist_device::visible().and_then(|gpus| gpus.ordinal_for(0).map(|_| gpus)) {
        Ok(gpus) => gpus,
        Err(reason) => return vec![finding("device", "-", Err(unavailable(reason)))],
    };
    let described = gpus.iter().map(|gpu| {
        let memory = gpu.memory().map_err(unavailable)?;
        let (vendor, free, total) = (gpu.vendor(), memory.free >> 20, memory.total >> 20);
        let at = if gpu.pci_id().is_empty() { "" } else { " at " };
        let whose = if gpu.uses_host_memory() { "the host's " } else { "" };
        Ok(format!("{vendor:?} GPU{at}{}, {free} of {whose}{total} MiB free", gpu.pci_id()))
    });
    described.enumerate().map(|(ordinal, outcome)| finding("device", ordinal, outcome)).collect()
}
