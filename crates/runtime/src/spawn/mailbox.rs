//! A rank's standard input is a nameless file. It holds the payload, and the rank appends its
//! result, so neither has a size limit or can be left behind.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;

use dist_core::limits::check_file_size;
use dist_core::{Error, ErrorKind, Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) fn create(payload: &[u8]) -> std::io::Result<File> {
    dist_net::make_room_for_descriptors();
    #[cfg(target_os = "linux")]
    let file = File::from(rustix::fs::memfd_create("dist-spawn", rustix::fs::MemfdFlags::CLOEXEC)?);
    #[cfg(not(target_os = "linux"))]
    let file = tempfile::tempfile()?;
    check_file_size(payload.len() as u64)?;
    // The rank's own reads of its standard input start after the payload.
    (&file).write_all(payload).map(|()| file)
}

pub(super) fn read_from(file: &File, start: u64) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len().saturating_sub(start) as usize];
    file.read_exact_at(&mut bytes, start).map(|()| bytes)
}

pub(super) fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    codec::encode(value).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot encode a value for spawn: {cause}"))
    })
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    codec::decode(bytes).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot decode a value of spawn: {cause}"))
    })
}
