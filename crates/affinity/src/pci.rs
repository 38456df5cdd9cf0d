use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A device's address on the PCI bus. It prints as sysfs spells it: `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciId {
    pub(crate) domain: u32,
    pub(crate) bus: u8,
    pub(crate) device: u8,
    pub(crate) function: u8,
}

impl FromStr for PciId {
    type Err = Error;

    /// Also reads the spellings of `nvidia-smi` (`00000000:3B:00.0`) and `lspci` (`3b:00.0`).
    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text.trim())
            .ok_or_else(|| Error(format!("{text:?} is no PCI id; write one like 0000:3b:00.0")))
    }
}

fn parse(text: &str) -> Option<PciId> {
    let (rest, function) = text.rsplit_once('.')?;
    let (rest, device) = rest.rsplit_once(':')?;
    let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
    let field = |digits, highest| u8::from_str_radix(digits, 16).ok().filter(|&n| n <= highest);
    Some(PciId {
        domain: u32::from_str_radix(domain, 16).ok()?,
        bus: field(bus, 0xff)?,
        device: field(device, 0x1f)?,
        function: field(function, 7)?,
    })
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        f.pad(&format!("{domain:04x}:{bus:02x}:{device:02x}.{function}"))
    }
}
