//! Systems other than Linux, where every rank is left unpinned.

use std::io;
use std::process::Command;

use crate::CpuSet;

pub(crate) const THIS_THREAD: i32 = 0;

pub(crate) struct Mask;

impl Mask {
    pub(crate) fn of(_members: impl IntoIterator<Item = usize>) -> Self {
        Self
    }
}

fn unsupported<T>() -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "pinning needs Linux"))
}

pub(crate) fn affinity(_thread: i32) -> io::Result<CpuSet> {
    unsupported()
}

pub(crate) fn set_affinity(_thread: i32, _cpus: &Mask) -> io::Result<()> {
    unsupported()
}

pub(crate) fn prefer_memory(_node: &Mask) -> io::Result<()> {
    unsupported()
}

#[derive(Debug)]
pub(crate) struct MemoryPolicy;

impl MemoryPolicy {
    pub(crate) fn current() -> io::Result<Self> {
        unsupported()
    }

    pub(crate) fn restore(&self) -> io::Result<()> {
        unsupported()
    }
}

pub(crate) fn threads() -> io::Result<Vec<i32>> {
    unsupported()
}

pub(crate) fn pin_before_exec(_command: &mut Command, _cpus: Mask, _node: Mask) {}
