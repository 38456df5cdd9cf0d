//! The NCCL backend as the plugin `libdist_nccl_plugin.so`.

dist_plugin::export!(dist_plugin::Export::cuda(dist_nccl::NcclBackend::new()));
