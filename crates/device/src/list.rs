/// One entry of `CUDA_VISIBLE_DEVICES` or its twins.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceId {
    /// A position among the devices that the list chooses from.
    Index(usize),
    /// `GPU-…` or `MIG-…`: a UUID, or enough of its start to be unique.
    Uuid(String),
}

/// The entries of a device list, up to the first that is neither an index nor a UUID.
///
/// That is where CUDA and ROCm stop reading, so no text is an error. Whether the entries name
/// real devices is decided by [`Gpus::visible`](crate::Gpus::visible).
///
/// ```
/// use dist_device::{DeviceId, parse_device_list};
///
/// assert_eq!(parse_device_list("0,-1,2"), [DeviceId::Index(0)]);
/// ```
pub fn parse_device_list(text: &str) -> Vec<DeviceId> {
    text.split(',').map_while(|entry| parse_entry(entry.trim())).collect()
}

fn parse_entry(entry: &str) -> Option<DeviceId> {
    if let Some(digits) = entry.strip_prefix("GPU-").or_else(|| entry.strip_prefix("MIG-")) {
        return (!digits.is_empty()).then(|| DeviceId::Uuid(entry.to_owned()));
    }
    // CUDA reads an index as `strtoul` does, and ignores what follows the digits.
    let unsigned = entry.strip_prefix('+').unwrap_or(entry);
    let digits = unsigned.split(|c: char| !c.is_ascii_digit()).next()?;
    digits.parse().ok().map(DeviceId::Index)
}
