//! The engine initializer's GPU path, on processes with stand-ins for NVML, CUDA and NCCL.

#[path = "../../../device/tests/device/machine.rs"]
mod machine;

use std::path::Path;
use std::time::Duration;

use dist_nccl::cudarc::driver::CudaContext;
use dist_nccl::output;
use dist_runtime::topology::{Axis, Sizes};
use dist_runtime::{Device, DeviceKind, Engine, EngineConfig, Environment, Init, ReduceOp, Result};
use dist_test::Ranks;

use crate::assert_says;

const IN_RANK: &str = "DRIVER_STAND_IN_IS_BUILT";

/// Three ranks on one of the stand-in's machines. Its servers' whole GPUs have 80, 78 and 77 GiB
/// free.
fn three_ranks(test: &str, machine: &str) -> Ranks {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test);
    if std::env::var_os(IN_RANK).is_none() {
        machine::install(machine, &directory);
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
    three_ranks("reduce", "r570").env("CUDA_VISIBLE_DEVICES", "2,0,1").run_bare(|rank| {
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
    three_ranks("beyond", "r570").env("CUDA_VISIBLE_DEVICES", "1,0,-1,2").run_bare(|_| {
        let refusal = start(|_| ()).unwrap_err();
        assert_eq!(refusal.peer(), Some(2));
        assert_says(&refusal, &["device 2 is needed", "\"1,0,-1,2\"", "1: GPU 0 at 0000:3b:00.0"]);
        Ok(())
    });
}

#[test]
fn a_rank_reads_the_memory_of_the_gpu_that_cuda_gives_it() {
    three_ranks("mixed", "mixed").run_bare(|rank| {
        let free = ["77.00 GiB after", "80.00 GiB after", "78.00 GiB after"][rank];
        let engine = start(|_| ())?.to_string();
        assert!(engine.ends_with(free), "{engine}");
        Ok(())
    });
}

fn ranks_divide_the_hosts_memory(machine: &str) {
    three_ranks(machine, machine).env("DIST_MIN_MEMORY_PERCENT", "0").run_bare(|rank| {
        // NCCL lets ranks share a GPU if it takes them for different hosts.
        #[allow(unsafe_code)]
        // SAFETY: no other thread of this rank reads the environment yet.
        unsafe {
            std::env::set_var("NCCL_HOSTID", rank.to_string());
        }
        let engine = start(|_| ())?;
        assert_eq!(engine.device(), Device::Cuda(0));
        let own: f64 = engine.to_string().rsplit(' ').nth(2).unwrap().parse()?;
        let least = engine.world().all_gather_value(&own)?.into_iter().fold(own, f64::min);
        let gibibytes = |bytes: u64| bytes as f64 / f64::from(1 << 30);
        assert!(0.0 < least && least <= gibibytes(dist_device::host_memory()?.total));
        assert!((gibibytes(engine.least_free_memory()) - least / 3.0).abs() < 0.01, "{engine}");
        Ok(())
    });
}

#[test]
fn an_engine_starts_on_gb10() {
    ranks_divide_the_hosts_memory("gb10");
}

#[test]
fn an_engine_starts_on_jetson_orin() {
    ranks_divide_the_hosts_memory("orin");
}

#[test]
fn a_rank_keeps_its_gpu_in_a_joint_world() {
    three_ranks("joint", "r570").run_bare(|rank| {
        let engine = start(|_| {})?;
        let (own, gpu) = (engine.world(), Device::Cuda(rank as u32));
        let at = own.broadcast_value(Some(&format!("127.0.0.1:{}", crate::port())), 0)?;
        let on_host = Init::new().connect()?;
        // In reverse, so that the new local rank would choose another GPU.
        let init = Init::new().rank(2 - rank).world_size(3);
        for (init, own) in [(init.clone(), own), (init.clone().backend("nccl"), &on_host)] {
            let joint = init.connect_jobs(own, &at, "secret")?;
            assert_eq!((joint.device(), joint.job().local_rank()), (gpu, 2 - rank));
            let stream = CudaContext::new(rank)?.new_stream()?;
            let mut weights = stream.clone_htod(&[rank as u32])?;
            joint.broadcast(&mut output(&mut weights, &stream)?, 0)?;
            assert_eq!(stream.clone_dtoh(&weights)?, [2]);
            joint.barrier()?;
        }
        assert_eq!(init.backend("cpu").connect_jobs(own, &at, "secret")?.device(), Device::Host);
        Ok(())
    });
}

#[test]
fn ranks_keep_their_gpus_when_an_engine_grows_and_shrinks() {
    three_ranks("elastic", "r570").run_bare(|rank| {
        let (mut variables, wait) = (Environment::current(), Duration::from_secs(60));
        let [host, port] = ["MASTER_ADDR", "MASTER_PORT"].map(|it| std::env::var(it).unwrap());
        variables.extend([("DIST_LAUNCHER_STORE", format!("{host}:{port}"))]);
        variables.extend([("DIST_LAUNCHER_KEYS", "keys")]);
        match rank {
            2 => variables.extend([("DIST_NEWCOMER", "1")]),
            _ => variables.extend([("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]),
        }
        let config = |size| {
            let mut config = EngineConfig::new(Sizes::default().attn_tp(size));
            config.device = DeviceKind::Cuda;
            config
        };
        let stream = CudaContext::new(rank)?.new_stream()?;
        let sum = |engine: &Engine| -> Result<Vec<u32>, Box<dyn std::error::Error>> {
            assert_eq!(engine.device(), Device::Cuda(rank as u32));
            let mut on_gpu = stream.clone_htod(&[10_u32.pow(rank as u32)])?;
            engine.world().all_reduce(&mut output(&mut on_gpu, &stream)?, ReduceOp::Sum)?;
            dist_nccl::wait(engine.world(), &stream)?;
            Ok(stream.clone_dtoh(&on_gpu)?)
        };
        let init = Init::new().environment(variables);
        let mut engine = Engine::start_with(&config(2.max(rank + 1)), init)?;
        if rank < 2 {
            while !engine.world().has_newcomers()? {}
            engine = engine.reform(&engine.world().grow(wait)?, &config(3))?;
        }
        assert_eq!(sum(&engine)?, [111]);
        let last = engine.world().barrier();
        if rank > 0 {
            last.and(engine.world().barrier()).unwrap_err();
            assert_eq!(sum(&engine.reform(&engine.world().shrink(wait)?, &config(2))?)?, [110]);
        }
        Ok(())
    });
}
