//! The NCCL backend as the plugin `libdist_nccl_plugin.so`.
//!
//! The crate has no Rust API. Build it, and tell a program where it is:
//!
//! ```sh
//! cargo build -p dist-cli -p dist-nccl-plugin
//! DIST_PLUGIN_PATH=$PWD/target/debug target/debug/distctl doctor
//! ```

dist_plugin::export!(dist_plugin::Export::cuda(dist_nccl::NcclBackend::new()));
