//! The CPU backend as the plugin `libdist_cpu_plugin.so`.

dist_plugin::export!(dist_plugin::Export::host(dist_cpu::CpuBackend::new()));
