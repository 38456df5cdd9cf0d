//! What is measured.

use std::fmt;

const SIZES: &str = "8,1024,16384,262144,4194304,67108864";
const OTHERS: &str = "all_gather,reduce_scatter,broadcast,all_to_all,barrier,ping_pong";
const COLLECTIVES: &str =
    "all_reduce,reduce_scatter,all_gather,broadcast,reduce,all_to_all,barrier";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Transport {
    Shm,
    Tcp,
    /// TCP between two hosts, and shared memory within each. Ours is plain unless it is shaped.
    Hosts {
        is_shaped: bool,
    },
}

/// Another way to run ours.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    SharedBuffers,
    Bf16,
    F16,
    Encrypted,
}

impl Variant {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::SharedBuffers => "shared buffers",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Encrypted => "encrypted",
        }
    }

    pub(super) fn flags(self) -> &'static str {
        match self {
            Self::SharedBuffers => "--shared-buffers",
            Self::Bf16 => "--dtype bf16",
            Self::F16 => "--dtype f16",
            Self::Encrypted => "",
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Case<'a> {
    pub(super) name: &'a str,
    pub(super) transport: Transport,
    pub(super) ranks: usize,
    pub(super) ops: &'a str,
    pub(super) sizes: &'a str,
    pub(super) variants: &'a [Variant],
    /// Every contender writes its input before each call.
    pub(super) rewrite: bool,
    /// Something else spins on every core.
    pub(super) busy: bool,
}

pub(super) const fn all_reduce(name: &str, transport: Transport, ranks: usize) -> Case<'_> {
    let (ops, sizes) = ("all_reduce", SIZES);
    Case { name, transport, ranks, ops, sizes, variants: &[], rewrite: false, busy: false }
}

const fn hosts(name: &str, ranks: usize) -> Case<'_> {
    let case = all_reduce(name, Transport::Hosts { is_shaped: false }, ranks);
    Case { ops: COLLECTIVES, variants: &[Variant::Encrypted], ..case }
}

const fn shaped(name: &str, ranks: usize) -> Case<'_> {
    let case = all_reduce(name, Transport::Hosts { is_shaped: true }, ranks);
    Case { ops: COLLECTIVES, sizes: "4194304,16777216", ..case }
}

pub(super) const CASES: [Case<'_>; 12] = {
    use Transport::{Shm, Tcp};
    use Variant::{Bf16, F16, SharedBuffers};
    [
        Case { variants: &[SharedBuffers, Bf16, F16], ..all_reduce("shm2", Shm, 2) },
        Case { variants: &[SharedBuffers], rewrite: true, ..all_reduce("rewrite", Shm, 2) },
        all_reduce("shm4", Shm, 4),
        all_reduce("shm8", Shm, 8),
        all_reduce("tcp2", Tcp, 2),
        Case { sizes: "8", busy: true, ..all_reduce("busy", Shm, 4) },
        Case { ops: OTHERS, ..all_reduce("others-shm", Shm, 2) },
        Case { ops: OTHERS, ..all_reduce("others-tcp", Tcp, 2) },
        hosts("hosts2", 2),
        hosts("hosts4", 4),
        shaped("shaped2", 2),
        shaped("shaped4", 4),
    ]
};

impl fmt::Display for Case<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transport = match self.transport {
            Transport::Shm => "shared memory",
            Transport::Tcp => "TCP",
            Transport::Hosts { is_shaped: false } => "2 hosts, plain",
            Transport::Hosts { is_shaped: true } => "2 hosts at 1 Gbit/s, encrypted",
        };
        let rewrite = if self.rewrite { ", input rewritten" } else { "" };
        let busy = if self.busy { ", beside busy cores" } else { "" };
        write!(f, "{transport}, {} ranks{rewrite}{busy}", self.ranks)
    }
}
