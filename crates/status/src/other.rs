//! With no `/proc`, a job is found only by its address.

use std::fs::File;
use std::io;

use dist_core::{Error, ErrorKind, Result};

use crate::Contact;

pub(crate) fn create() -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn write(_: &File, _: &Contact) {}

/// Fails.
pub fn contacts_of(_: u32) -> Result<Vec<(u32, Contact)>> {
    Err(Error::new(
        ErrorKind::Unsupported,
        "only on Linux is a job found by a pid; give its address",
    ))
}

/// Always.
pub fn shares_network(_: u32) -> bool {
    true
}

/// Does nothing.
pub fn enter_network_of(_: u32) -> Result<()> {
    Ok(())
}
