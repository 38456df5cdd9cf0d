//! The engine initializer's GPU path, on processes with stand-ins for NVML, CUDA and NCCL.

use std::path::Path;
use std::process::Command;

use dist_nccl::cudarc::driver::CudaContext;
use dist_nccl::output;
use dist_runtime::topology::{Axis, Sizes};
use dist_runtime::{Device, DeviceKind, Engine, EngineConfig, ReduceOp, Result};
use dist_test::Ranks;

use crate::assert_says;

const IN_RANK: &str = "NVML_STAND_IN_IS_BUILT";

/// Three ranks that see GPUs with 80, 78, 77 and 75 GiB free.
fn three_ranks(test: &str) -> Ranks {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    if std::env::var_os(IN_RANK).is_none() {
        std::fs::create_dir_all(&directory).unwrap();
        let built = Command::new("rustc")
            .args(["--edition=2021", "--crate-type=cdylib", "-o"])
            .arg(directory.join("libnvidia-ml.so.1"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../device/tests/device/nvml_stand_in.rs"))
            .status();
        assert!(built.unwrap().success());
    }
    Ranks::new(3)
        .env(IN_RANK, "1")
        .env("LD_LIBRARY_PATH", directory)
        .env("LD_PRELOAD", dist_nccl_stand_in::path())
        .env("DIST_NCCL_LIBRARY", dist_nccl_stand_in::path())
}

fn start(change: impl FnOnce(&mut EngineConfig)) -> Result<Engine> {
    let mut config = EngineConfig::new(Sizes::default().attn_tp(3));
    config.device = DeviceKind::Cuda;
    change(&mut config);
    Engine::start(&config)
}

#[test]
fn three_gpus_reduce_and_agree_on_the_least_free_memory() {
    three_ranks("reduce").env("CUDA_VISIBLE_DEVICES", "2,0,1").run_bare(|rank| {
        let engine =
            start(|config| (config.hidden_size, config.max_tokens) = (Some(1024), Some(512)))?;
        assert_eq!(
            (engine.device(), engine.least_free_memory()),
            (Device::Cuda(rank as u32), 77 << 30)
        );
        assert_eq!(engine.world().options().param("nccl.staging_bytes")?, Some(2 << 20));

        let group = engine.group(Axis::AttnTp)?;
        let stream = CudaContext::new(rank)?.new_stream()?;
        let mut on_gpu = stream.clone_htod(&[10_u32.pow(rank as u32)])?;
        group.all_reduce(&mut output(&mut on_gpu, &stream)?, ReduceOp::Sum)?;
        assert_eq!(stream.clone_dtoh(&on_gpu)?, [111]);
        assert_eq!(group.all_gather_value(&rank)?, [0, 1, 2]);

        let refusal = start(|config| config.min_memory_percent = Some(97)).unwrap_err();
        assert_says(&refusal, &["rank 0 on", "77.00 GiB", "97%", "80.00 GiB of rank 1"]);
        Ok(())
    });
}

#[test]
fn a_rank_beyond_the_visible_gpus_fails_every_rank_with_the_list() {
    three_ranks("beyond").env("CUDA_VISIBLE_DEVICES", "1,0,-1,2").run_bare(|_| {
        let refusal = start(|_| ()).unwrap_err();
        assert_eq!(refusal.peer(), Some(2));
        assert_says(&refusal, &["device 2 is needed", "\"1,0,-1,2\"", "1: GPU 0 at 0000:3b:00.0"]);
        Ok(())
    });
}
