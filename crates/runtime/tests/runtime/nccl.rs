//! The feature `nccl`, on the stand-in for the driver and NCCL.

use std::sync::Arc;

use dist_nccl::cudarc::driver::CudaContext;
use dist_runtime::{Device, Init, MemoryStore, ReduceOp};

#[test]
fn the_backend_is_found_by_name_and_gets_its_settings() {
    let (store, library) = (Arc::new(MemoryStore::new()), dist_nccl_stand_in::path());
    let join = |rank: usize, staging: &str| {
        let init = Init::new().rank(rank).world_size(2).store(store.clone());
        let init = init.backend("nccl").device(Device::Cuda(rank as u32));
        let init = init.set("nccl.library", library.to_str().unwrap());
        init.set("deterministic", "true").set("nccl.staging_bytes", staging).connect()
    };
    std::thread::scope(|scope| {
        for (rank, staging) in ["4 KiB", "4096"].into_iter().enumerate() {
            scope.spawn(move || {
                let world = join(rank, staging).unwrap();
                assert_eq!(world.options().params["nccl.staging_bytes"], "4096");
                let stream = CudaContext::new(rank).unwrap().default_stream();
                let mut data = stream.clone_htod(&[1.5_f32 + rank as f32]).unwrap();
                let mut lent = dist_nccl::output(&mut data, &stream).unwrap();
                world.all_reduce(&mut lent, ReduceOp::Sum).unwrap();
                drop(lent);
                assert_eq!(stream.clone_dtoh(&data).unwrap(), [4.0]);
            });
        }
    });
}
