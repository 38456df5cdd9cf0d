use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::auth::Credentials;
use crate::{Device, Error, ErrorKind, Result};

/// The settings of a world, which all its groups inherit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupOptions {
    /// How long a call, or forming a group, may wait. The default is 1800 s.
    pub timeout: Duration,
    /// Reduce in rank order, whatever the message size, transport or node layout.
    pub deterministic: bool,
    /// What connections between ranks prove.
    pub credentials: Credentials,
    /// This host's name, for messages. Ranks whose names differ never share memory.
    pub host: String,
    /// The address that this rank listens on and gives to its peers. The default is loopback.
    pub address: IpAddr,
    /// The device that a device backend uses.
    pub device: Device,
    /// Enqueue a collective on device memory only once the other ranks are known to make the same.
    /// Otherwise they are compared while the device works.
    pub check_device_calls: bool,
    /// Where to write the flight record on a failure. By default it is not written.
    pub flight_dir: Option<PathBuf>,
    /// How many calls of each group the record keeps, at least, in place of 64. If this is set, the
    /// record is also written once the world's last group has been dropped.
    pub flight_calls: Option<usize>,
    /// Backends' own settings, such as `transport` or `cpu.chunk_bytes`. Sizes are byte counts,
    /// durations are seconds, and switches are `true` or `false`.
    pub params: BTreeMap<String, String>,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(1800),
            deterministic: false,
            credentials: Credentials::default(),
            host: "localhost".to_owned(),
            address: Ipv4Addr::LOCALHOST.into(),
            device: Device::Host,
            check_device_calls: false,
            flight_dir: None,
            flight_calls: None,
            params: BTreeMap::new(),
        }
    }
}

impl GroupOptions {
    /// The parsed value of `params[key]`, if it is set.
    pub fn param<T: FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        let Some(text) = self.params.get(key) else { return Ok(None) };
        text.parse().map(Some).map_err(|cause| {
            Error::new(ErrorKind::Config, format!("setting {key} cannot be {text:?}: {cause}"))
        })
    }
}
