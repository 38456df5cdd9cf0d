//! The devices that CUDA gives this process, in its own words.
//!
//! Its rules for MIG depend on the driver, its order on the GPUs' speed, and MPS changes both.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::ManuallyDrop;

use libloading::Library;

use crate::{Error, ErrorKind};

const NO_DEVICE: c_int = 100;
/// From `cuInit`, if `CUDA_VISIBLE_DEVICES` repeats an entry.
const INVALID_DEVICE: c_int = 101;
const INTEGRATED: c_int = 18;
const PCI_BUS: c_int = 33;
const PCI_DEVICE: c_int = 34;
const PCI_DOMAIN: c_int = 50;

pub(crate) struct Device {
    /// As NVML spells it, less the `GPU-` or `MIG-`.
    pub(crate) uuid: String,
    pub(crate) pci_id: String,
    pub(crate) is_integrated: bool,
}

pub(crate) struct Cuda {
    init: unsafe extern "C" fn(c_uint) -> c_int,
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    get: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    uuid: unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int,
    attribute: unsafe extern "C" fn(*mut c_int, c_int, c_int) -> c_int,
    error_string: unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int,
}

impl Cuda {
    /// `None` if there is no driver for CUDA 11.4 or later.
    pub(crate) fn load() -> Option<Self> {
        // SAFETY: loading runs only the driver's initialisers, these are the functions' types, and
        // the library is never unloaded.
        unsafe {
            let library = ManuallyDrop::new(Library::new("libcuda.so.1").ok()?);
            Some(Self {
                init: *library.get(b"cuInit").ok()?,
                count: *library.get(b"cuDeviceGetCount").ok()?,
                get: *library.get(b"cuDeviceGet").ok()?,
                // The first version gives a MIG instance its parent's.
                uuid: *library.get(b"cuDeviceGetUuid_v2").ok()?,
                attribute: *library.get(b"cuDeviceGetAttribute").ok()?,
                error_string: *library.get(b"cuGetErrorString").ok()?,
            })
        }
    }

    /// By ordinal. This initialises the driver, but creates no context.
    pub(crate) fn devices(&self) -> Result<Vec<Device>, Error> {
        // SAFETY: it takes no pointer.
        match unsafe { (self.init)(0) } {
            NO_DEVICE | INVALID_DEVICE => return Ok(Vec::new()),
            code => self.check(code)?,
        }
        let mut count = 0;
        // SAFETY: it writes one integer.
        self.check(unsafe { (self.count)(&mut count) })?;
        (0..count).map(|ordinal| self.describe(ordinal)).collect()
    }

    fn describe(&self, ordinal: c_int) -> Result<Device, Error> {
        let (mut device, mut uuid) = (0, [0; 16]);
        // SAFETY: each writes one value of the type that it is given.
        unsafe {
            self.check((self.get)(&mut device, ordinal))?;
            self.check((self.uuid)(&mut uuid, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            self.check(unsafe { (self.attribute)(&mut value, which, device) }).map(|()| value)
        };
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let (domain, bus, slot) =
            (attribute(PCI_DOMAIN)?, attribute(PCI_BUS)?, attribute(PCI_DEVICE)?);
        Ok(Device {
            uuid: [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
            pci_id: format!("{domain:04x}:{bus:02x}:{slot:02x}.0"),
            is_integrated: attribute(INTEGRATED)? != 0,
        })
    }

    fn check(&self, code: c_int) -> Result<(), Error> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the driver gives a static string, or null for a code that it does not know.
        let text = unsafe {
            (self.error_string)(code, &mut text);
            if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
        };
        let message = format!(
            "CUDA cannot list the GPUs: {} (error {code}); check `nvidia-smi`",
            text.to_string_lossy()
        );
        Err(Error::new(ErrorKind::Query, message))
    }
}
