//! The system calls, with masks of any width: libc's `cpu_set_t` ends at 1024 CPUs.
#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use libc::{c_int, c_long, c_ulong, pid_t};

use crate::CpuSet;
use crate::cpu_set::MAX_CPUS;

pub(crate) const THIS_THREAD: pid_t = 0;
const WORD_BITS: usize = c_ulong::BITS as usize;

/// A set of CPUs or NUMA nodes, laid out as the kernel takes it.
#[derive(Debug)]
pub(crate) struct Mask([c_ulong; MAX_CPUS / WORD_BITS]);

impl Mask {
    pub(crate) fn of(members: impl IntoIterator<Item = usize>) -> Self {
        let mut mask = Self([0; _]);
        for member in members.into_iter().filter(|&member| member < MAX_CPUS) {
            mask.0[member / WORD_BITS] |= 1 << (member % WORD_BITS);
        }
        mask
    }
}

fn check(result: c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(crate) fn affinity(thread: pid_t) -> io::Result<CpuSet> {
    let Mask(mut words) = Mask::of([]);
    let size = size_of_val(&words);
    // SAFETY: the kernel writes at most `size` bytes, and `words` is that long.
    check(unsafe { libc::syscall(libc::SYS_sched_getaffinity, thread, size, words.as_mut_ptr()) })?;
    Ok((0..MAX_CPUS).filter(|cpu| words[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1).collect())
}

pub(crate) fn set_affinity(thread: pid_t, Mask(words): &Mask) -> io::Result<()> {
    let size = size_of_val(words);
    // SAFETY: the kernel reads at most `size` bytes, and `words` is that long.
    check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, thread, size, words.as_ptr()) })
}

pub(crate) fn prefer_memory(Mask(words): &Mask) -> io::Result<()> {
    // SAFETY: the kernel reads at most `MAX_CPUS` bits, and `words` holds that many.
    check(unsafe {
        libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, words.as_ptr(), MAX_CPUS)
    })
}

/// Where the calling thread's memory comes from.
#[derive(Debug)]
pub(crate) struct MemoryPolicy {
    mode: c_int,
    nodes: Mask,
}

impl MemoryPolicy {
    pub(crate) fn current() -> io::Result<Self> {
        let (mut mode, Mask(mut words)) = (0, Mask::of([]));
        let (nodes, none): (_, c_ulong) = (words.as_mut_ptr(), 0);
        // SAFETY: the kernel writes one integer, and at most `MAX_CPUS` bits, which `words` holds.
        check(unsafe {
            libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, nodes, MAX_CPUS, none, none)
        })?;
        Ok(Self { mode, nodes: Mask(words) })
    }

    pub(crate) fn restore(&self) -> io::Result<()> {
        let Self { mode, nodes: Mask(words) } = self;
        // SAFETY: the kernel reads at most `MAX_CPUS` bits, and `words` holds that many.
        check(unsafe { libc::syscall(libc::SYS_set_mempolicy, *mode, words.as_ptr(), MAX_CPUS) })
    }
}

pub(crate) fn threads() -> io::Result<Vec<pid_t>> {
    let names = fs::read_dir("/proc/self/task")?.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| name.to_str()?.parse().ok()).collect())
}

pub(crate) fn pin_before_exec(command: &mut Command, cpus: Mask, node: Mask) {
    let pin = move || {
        let _ = set_affinity(THIS_THREAD, &cpus).and_then(|()| prefer_memory(&node));
        Ok(())
    };
    // SAFETY: `pin` makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(pin) };
}
