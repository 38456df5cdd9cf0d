//! The loaded NCCL backend, on the library that stands in for NCCL and the driver.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

#[path = "../../nccl/tests/nccl/suite.rs"]
mod suite;

use std::sync::Arc;

use dist_core::{Backends, Device};
use dist_plugin::{Plugin, SearchPath};
use dist_test::ThreadRanks;

#[test]
fn the_suite_passes_on_device_memory() {
    let stand_in = dist_nccl_stand_in::path();
    let file = SearchPath::new(stand_in.parent().unwrap().to_str().unwrap()).find("nccl").unwrap();
    // SAFETY: both are this workspace's own libraries.
    let (driver, plugin) = unsafe { (libloading::Library::new(&stand_in), Plugin::load(&file)) };
    std::mem::forget(driver.unwrap());
    let plugin = plugin.unwrap();
    assert!(plugin.is_device_backend());

    let backends =
        Backends::new(Arc::new(dist_cpu::CpuBackend::new())).with_device(Arc::new(plugin));
    let ranks = ThreadRanks::new(2, backends).options(|rank, options| {
        options.device = Device::Cuda(rank as u32);
        options.params.insert("nccl.library".into(), stand_in.display().to_string());
    });
    ranks.run(|world| suite::run(&suite::promised(false).largest(300).random_rounds(1), world));
}
