use std::fmt;
use std::ops::Deref;
use std::path::{Path, PathBuf};

use crate::{Error, ErrorKind, amd, nvidia, visibility};

/// Who made a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// Found through NVML.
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

/// One GPU, or one MIG instance of a GPU.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) index: usize,
    pub(crate) pci_id: String,
    pub(crate) uuid: Option<String>,
    /// The UUIDs of its MIG instances.
    pub(crate) instances: Vec<String>,
    pub(crate) source: Source,
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Nvml(nvidia::Driver),
    Sysfs(PathBuf),
}

impl Gpu {
    /// Who made it.
    pub fn vendor(&self) -> Vendor {
        match self.source {
            Source::Nvml(_) => Vendor::Nvidia,
            Source::Sysfs(_) => Vendor::Amd,
        }
    }

    /// Its position among all of the machine's GPUs, whatever the environment hides.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Its address as sysfs spells it, such as `0000:3b:00.0`.
    pub fn pci_id(&self) -> &str {
        &self.pci_id
    }

    /// `GPU-…` or `MIG-…`. Some AMD cards have none.
    pub fn uuid(&self) -> Option<&str> {
        self.uuid.as_deref()
    }

    /// Reads its memory now.
    pub fn memory(&self) -> Result<Memory, Error> {
        match &self.source {
            Source::Nvml(driver) => driver.memory(self),
            Source::Sysfs(directory) => amd::memory(directory),
        }
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} at {}", self.index, self.pci_id)?;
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

    /// Those of the machine's GPUs that this process's environment leaves visible. A GPU's
    /// position in the result is its CUDA or HIP ordinal.
    #[must_use]
    pub fn visible(self) -> Self {
        self.visible_with(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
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
