//! The CPU backend as the plugin `libdist_cpu_plugin.so`.
//!
//! The crate has no Rust API. Build it, and tell a program where it is:
//!
//! ```sh
//! cargo build -p dist-cli -p dist-cpu-plugin
//! target/debug/distctl bench -n 2 --sizes 8 --backend $PWD/target/debug/libdist_cpu_plugin.so
//! ```

dist_plugin::export!(dist_plugin::Export::host(dist_cpu::CpuBackend::new()));

#[cfg(doctest)]
#[doc = include_str!("../../../docs/backends.md")]
struct Manual;
