//! Tests on real processes: on the CPU, and with the feature `cuda` on GPUs or the stand-in.

/// Makes a test of each function for each device. It gets the [`Kind`] of device.
macro_rules! on_each_device {
    ($($test:ident),* $(,)?) => {
        mod cpu {$(
            #[test]
            fn $test() {
                super::$test(crate::Kind::Cpu);
            }
        )*}

        #[cfg(feature = "cuda")]
        mod cuda {$(
            #[test]
            fn $test() {
                skip_without_gpus!();
                super::$test(crate::Kind::Cuda);
            }
        )*}
    };
}

/// `xtask/tools/with-cuda-stand-in` sets the variable.
#[cfg(feature = "cuda")]
macro_rules! skip_without_gpus {
    () => {
        if std::env::var_os("STAND_IN_GPUS").is_none() {
            dist_test::skip_without_gpu!(3);
        }
    };
}

#[cfg(feature = "cuda")]
mod gpus;
mod mistakes;
mod results;
mod sample;

use std::fmt::Debug;

use candle_core::Device;
use dist_runtime::{ErrorKind, Group, Init};
use dist_test::{Ranks, TestResult};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Cpu,
    #[cfg(feature = "cuda")]
    Cuda,
}

/// Runs `body` on `size` ranks. On GPUs, odd ranks use the per-thread default stream.
#[track_caller]
fn ranks(kind: Kind, size: usize, body: impl FnOnce(&Group, &Device) -> TestResult) {
    Ranks::new(size).run_bare(|rank| {
        let init = match kind {
            Kind::Cpu => Init::new(),
            #[cfg(feature = "cuda")]
            Kind::Cuda => {
                Init::new().backend("nccl").device(dist_runtime::Device::Cuda(rank as u32))
            }
        };
        let world = init.connect()?;
        let device = match kind != Kind::Cpu && rank % 2 == 1 {
            true => Device::new_cuda(rank)?,
            false => dist_candle::device(&world)?,
        };
        assert_eq!(device.is_cpu(), kind == Kind::Cpu);
        body(&world, &device)
    });
}

#[track_caller]
fn assert_fails<T: Debug>(
    outcome: dist_candle::Result<T>,
    kind: ErrorKind,
    parts: &[&str],
) -> dist_candle::Error {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in: {error}");
    }
    error
}
