//! A device on which every call is over at once, for testing what the host does beside it.
#![allow(unsafe_code)]

use dist_core::backend::{Connect, Context, Op, RawBuf};
use dist_core::{Backend, BufMut, Communicator, DType, Device, Error, GroupOptions, Result};

/// A device backend that touches nothing.
#[derive(Debug)]
pub struct IdleDevice;

impl IdleDevice {
    /// What to set [`GroupOptions::device`] to.
    pub const DEVICE: Device = Device::Cuda(0);

    /// A buffer of `count` floats that is nowhere.
    ///
    /// # Safety
    /// Only for a group whose device backend is this one.
    pub unsafe fn buffer(count: usize) -> BufMut<'static> {
        let raw = RawBuf::host(std::ptr::dangling_mut::<f32>().cast(), count, DType::F32);
        // SAFETY: the backend never looks at it.
        unsafe { BufMut::from_raw(raw.on(Self::DEVICE, std::ptr::null_mut())) }
    }
}

impl Backend for IdleDevice {
    fn name(&self) -> &str {
        "idle"
    }

    fn probe(&self, _: &GroupOptions) -> Result<String> {
        Ok("no device".into())
    }

    fn connect(&self, _: &Connect) -> Result<Box<dyn Communicator>> {
        Ok(Box::new(Self))
    }
}

// SAFETY: it touches no buffer.
unsafe impl Communicator for IdleDevice {
    unsafe fn run(&self, _: &[Op<'_>], _: Context) -> Result<()> {
        Ok(())
    }

    fn abort(&self, _: &Error) {}

    fn failure(&self) -> Option<Error> {
        None
    }
}
