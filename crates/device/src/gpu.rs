use std::fmt;
use std::ops::Deref;
use std::path::Path;

use crate::{Error, ErrorKind, amd, host_memory, nvidia, visibility};

/// Who made a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// Found through CUDA and NVML.
    Nvidia,
    /// Found through sysfs.
    Amd,
}

/// A reading of a device's or the host's memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// All there is. What a driver reserves counts as neither used nor free.
    pub total: u64,
    /// Allocated, by any process.
    pub used: u64,
    /// Still to be had.
    pub free: u64,
}

/// One GPU, one MIG instance of an NVIDIA GPU, or one partition of an AMD GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) index: usize,
    pub(crate) pci_id: String,
    pub(crate) uuid: Option<String>,
    pub(crate) mig: Mig,
    pub(crate) source: Source,
}

#[derive(Clone, Debug)]
pub(crate) enum Mig {
    Off,
    /// A GPU that can only be used through these compute instances.
    Parent(Vec<Gpu>),
    /// A compute instance. Those of one GPU instance share its memory.
    Instance {
        gpu_instance: Option<u32>,
    },
}

/// Where a GPU's memory is read.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// With NVML's index of the GPU, or of an instance's parent.
    Nvml(nvidia::Driver, u32),
    /// An integrated NVIDIA GPU has no memory of its own.
    Host,
    /// CUDA lists it, but NVML does not, for this reason.
    Unreadable(Error),
    Sysfs(amd::Node),
}

impl Gpu {
    /// Who made it.
    pub fn vendor(&self) -> Vendor {
        match self.source {
            Source::Nvml(..) | Source::Host | Source::Unreadable(_) => Vendor::Nvidia,
            Source::Sysfs(_) => Vendor::Amd,
        }
    }

    /// Its position among all of the machine's GPUs, whatever the environment hides.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its address as sysfs spells it, such as `0000:3b:00.0`. An instance or a partition has its
    /// parent's. It is empty for a GPU that is not on a PCI bus, such as Jetson Orin's.
    pub fn pci_id(&self) -> &str {
        &self.pci_id
    }

    /// `GPU-…` or `MIG-…`. Some AMD cards have none.
    pub fn uuid(&self) -> Option<&str> {
        self.uuid.as_deref()
    }

    /// Whether it is an NVIDIA GPU whose memory is the host's, as on GB10 and Jetson.
    pub fn uses_host_memory(&self) -> bool {
        matches!(self.source, Source::Host)
    }

    /// Reads its memory now. If it [uses the host's](Self::uses_host_memory), that is
    /// [`host_memory`].
    pub fn memory(&self) -> Result<Memory, Error> {
        match &self.source {
            Source::Nvml(driver, index) => driver.memory(self, *index),
            Source::Host => host_memory(),
            Source::Unreadable(cause) => {
                Err(Error::new(cause.kind(), format!("cannot read the memory of {self}: {cause}")))
            }
            Source::Sysfs(node) => node.memory(),
        }
    }

    /// This GPU, and then its MIG instances.
    pub(crate) fn and_instances(&self) -> impl Iterator<Item = &Gpu> {
        let instances = if let Mig::Parent(instances) = &self.mig { &instances[..] } else { &[] };
        std::iter::once(self).chain(instances)
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.index)?;
        if !self.pci_id.is_empty() {
            write!(f, " at {}", self.pci_id)?;
        }
        self.uuid.iter().try_for_each(|uuid| write!(f, " ({uuid})"))
    }
}

/// An ordered list of one vendor's GPUs. It dereferences to a slice.
#[derive(Clone, Debug)]
pub struct Gpus {
    pub(crate) gpus: Vec<Gpu>,
    /// The variables that narrowed the list, as `NAME="value"`.
    pub(crate) narrowed_by: Vec<String>,
}

impl Gpus {
    fn all(gpus: Vec<Gpu>) -> Self {
        Self { gpus, narrowed_by: Vec::new() }
    }

    pub(crate) fn vendor(&self) -> Option<Vendor> {
        self.first().map(Gpu::vendor)
    }

    /// All of the machine's GPUs: NVIDIA's if it has any, otherwise AMD's.
    pub fn detect() -> Result<Self, Error> {
        match Self::nvidia() {
            Ok(gpus) if gpus.is_empty() => Self::amd().or(Ok(gpus)),
            Err(nvidia) if nvidia.kind() == ErrorKind::NoDriver => {
                Self::amd().map_err(|amd| Error::new(amd.kind(), format!("{nvidia}; {amd}")))
            }
            answer => answer,
        }
    }

    /// All NVIDIA GPUs, in the order of `nvidia-smi`.
    pub fn nvidia() -> Result<Self, Error> {
        Self::from_nvml("libnvidia-ml.so.1")
    }

    /// Like [`nvidia`](Self::nvidia), with NVML loaded from `library`.
    pub fn from_nvml(library: impl AsRef<Path>) -> Result<Self, Error> {
        nvidia::Driver::load(library.as_ref())?.gpus().map(Self::all)
    }

    /// All AMD GPUs, in ROCm's order.
    pub fn amd() -> Result<Self, Error> {
        Self::from_sysfs("/sys")
    }

    /// Like [`amd`](Self::amd), with sysfs mounted at `sysfs`.
    pub fn from_sysfs(sysfs: impl AsRef<Path>) -> Result<Self, Error> {
        amd::gpus(sysfs.as_ref()).map(Self::all)
    }

    /// Those of the machine's GPUs that this process's environment leaves visible, by the rules
    /// that CUDA and ROCm document, in the order of their ordinals.
    ///
    /// This does not start CUDA, and so takes NVIDIA GPUs to be numbered as with
    /// `CUDA_DEVICE_ORDER=PCI_BUS_ID`. [`visible`](crate::visible) asks CUDA.
    #[must_use]
    pub fn visible(self) -> Self {
        self.visible_with(visibility::own_variable)
    }

    /// Like [`visible`](Self::visible), in the environment that `variable` looks names up in.
    #[must_use]
    pub fn visible_with(self, variable: impl Fn(&str) -> Option<String>) -> Self {
        visibility::narrow(self, &variable)
    }

    /// The ordinal for a rank that wants device `index`, which is usually its local rank.
    ///
    /// With one visible GPU the answer is always 0, since launchers often give each rank a list
    /// of its own.
    pub fn ordinal_for(&self, index: usize) -> Result<usize, Error> {
        let count = self.len();
        if count == 1 {
            return Ok(0);
        }
        if index < count {
            return Ok(index);
        }
        let cause = match self.narrowed_by.as_slice() {
            [] => String::new(),
            variables => format!(" under {}", variables.join(" and ")),
        };
        let mut message = format!(
            "device {index} is needed, but {count} GPUs are visible{cause}; \
             start fewer ranks on this node or make more GPUs visible"
        );
        message.extend(self.iter().enumerate().map(|(at, gpu)| format!("\n  {at}: {gpu}")));
        Err(Error::new(ErrorKind::NoSuchDevice, message))
    }
}

impl Deref for Gpus {
    type Target = [Gpu];

    fn deref(&self) -> &[Gpu] {
        &self.gpus
    }
}
