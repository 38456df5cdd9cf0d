//! Rust values as the ABI's structs, and back. What is lent borrows from its source.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use dist_core::auth::{Credentials, Token};
use dist_core::backend::{Context, Derivation, Op, RawBuf};
use dist_core::{DType, Device, Error, ErrorKind, GroupOptions, OpKind, ReduceOp, Result};

use crate::abi::{self, Bytes};

/// A kind's number is its index.
pub(crate) const KINDS: [ErrorKind; 14] = {
    use ErrorKind::*;
    [
        Backend,
        InvalidArgument,
        Config,
        Unsupported,
        Unavailable,
        Timeout,
        PeerLost,
        Mismatch,
        Aborted,
        Unauthorized,
        LimitExceeded,
        Protocol,
        Io,
        Remote,
    ]
};

/// # Safety
/// `ptr` is null, or points to `len` elements that live for `'a`.
pub(crate) unsafe fn slice<'a, T>(ptr: *const T, len: usize) -> Option<&'a [T]> {
    // SAFETY: the caller's promise.
    (!ptr.is_null()).then(|| unsafe { std::slice::from_raw_parts(ptr, len) })
}

impl Bytes {
    pub(crate) fn lend(bytes: &(impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { ptr: bytes.as_ref().as_ptr(), len: bytes.as_ref().len() }
    }

    fn lend_optional(bytes: Option<&(impl AsRef<[u8]> + ?Sized)>) -> Self {
        bytes.map_or(Self { ptr: std::ptr::null(), len: 0 }, Self::lend)
    }

    /// # Safety
    /// The bytes are absent, or live for `'a`.
    pub(crate) unsafe fn get<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.ptr, self.len) }.unwrap_or_default()
    }

    /// # Safety
    /// The bytes are absent or alive.
    pub(crate) unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.get() }).into_owned()
    }

    fn present(self) -> Option<Self> {
        (!self.ptr.is_null()).then_some(self)
    }
}

#[inline]
pub(crate) fn to_nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[inline]
pub(crate) fn from_nanos(nanos: u64) -> Duration {
    if nanos == u64::MAX { Duration::MAX } else { Duration::from_nanos(nanos) }
}

#[cold]
fn too_new(what: &str, code: u32) -> Error {
    let message = format!("the plugin does not know {what} {code}; rebuild it with this dist");
    Error::new(ErrorKind::Unsupported, message)
}

impl abi::Error {
    pub(crate) fn lend(error: &Error) -> Self {
        let flag = |present: bool, flag| if present { flag } else { 0 };
        Self {
            size: size_of::<Self>(),
            kind: KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0) as u32,
            has: flag(error.peer().is_some(), abi::HAS_PEER)
                | flag(error.sequence().is_some(), abi::HAS_SEQUENCE)
                | flag(error.vendor_code().is_some(), abi::HAS_VENDOR_CODE)
                | flag(error.reporter().is_some(), abi::HAS_REPORTER),
            message: Bytes::lend(error.message()),
            group: Bytes::lend_optional(error.group()),
            operation: Bytes::lend_optional(error.operation()),
            sequence: error.sequence().unwrap_or(0),
            peer: error.peer().unwrap_or(0),
            vendor_code: error.vendor_code().unwrap_or(0),
            reporter: error.reporter().unwrap_or(0),
        }
    }

    /// # Safety
    /// `source` is a valid `dist_error`.
    pub(crate) unsafe fn read(source: *const Self) -> Error {
        // SAFETY: the caller's promise; an error is valid as zeroes.
        let raw = unsafe { abi::read_sized(source) };
        // SAFETY: a valid error's texts are absent or alive.
        let text = |bytes: Bytes| bytes.present().map(|bytes| unsafe { bytes.text() });
        let kind = KINDS.get(raw.kind as usize).copied().unwrap_or(ErrorKind::Backend);
        let mut error = Error::new(kind, text(raw.message).unwrap_or_else(no_reason));
        if let Some(group) = text(raw.group) {
            error = error.with_group(group);
        }
        if let Some(operation) = text(raw.operation) {
            let sequence = (raw.has & abi::HAS_SEQUENCE != 0).then_some(raw.sequence);
            error = error.with_call(operation, sequence);
        }
        if raw.has & abi::HAS_PEER != 0 {
            error = error.with_peer(raw.peer);
        }
        if raw.has & abi::HAS_REPORTER != 0 {
            error = error.reported_by(raw.reporter);
        }
        if raw.has & abi::HAS_VENDOR_CODE != 0 {
            error = error.with_vendor_code(raw.vendor_code);
        }
        error
    }
}

pub(crate) fn no_reason() -> String {
    "the plugin failed and gave no reason".to_owned()
}

impl abi::Device {
    #[inline]
    fn new(device: Device) -> Self {
        match device {
            Device::Host => Self { memory: abi::MEMORY_HOST, ordinal: 0 },
            Device::Cuda(ordinal) => Self { memory: abi::MEMORY_CUDA, ordinal },
            _ => Self { memory: u32::MAX, ordinal: 0 },
        }
    }

    #[inline]
    fn read(self) -> Result<Device> {
        match self.memory {
            abi::MEMORY_HOST => Ok(Device::Host),
            abi::MEMORY_CUDA => Ok(Device::Cuda(self.ordinal)),
            other => Err(too_new("memory kind", other)),
        }
    }
}

impl abi::Options {
    pub(crate) fn lend<T>(options: &GroupOptions, to: impl FnOnce(&Self) -> T) -> T {
        let param = |(key, value)| abi::Param { key: Bytes::lend(key), value: Bytes::lend(value) };
        // The ABI has no field for it, so it travels as the setting.
        let mut settings = options.params.clone();
        if !options.credentials.encrypt || settings.contains_key("encrypt") {
            settings.insert("encrypt".into(), options.credentials.encrypt.to_string());
        }
        let params: Vec<_> = settings.iter().map(param).collect();
        let address = options.address.to_string();
        let flight_dir = options.flight_dir.as_ref().map(|path| path.as_os_str().as_bytes());
        to(&Self {
            size: size_of::<Self>(),
            timeout_ns: to_nanos(options.timeout),
            deterministic: options.deterministic.into(),
            check_device_calls: options.check_device_calls.into(),
            device: abi::Device::new(options.device),
            job: Bytes::lend(&options.credentials.job_id),
            token: Bytes::lend_optional(options.credentials.token.as_ref().map(Token::expose)),
            host: Bytes::lend(&options.host),
            address: Bytes::lend(&address),
            flight_dir: Bytes::lend_optional(flight_dir),
            params: params.as_ptr(),
            param_count: params.len(),
        })
    }

    /// # Safety
    /// Everything that `self` points to is alive.
    pub(crate) unsafe fn read(&self) -> Result<GroupOptions> {
        let mut options = GroupOptions::default();
        options.timeout = from_nanos(self.timeout_ns);
        options.deterministic = self.deterministic != 0;
        options.check_device_calls = self.check_device_calls != 0;
        options.device = self.device.read()?;
        // SAFETY: the caller's promise.
        unsafe {
            let token = self.token.present().map(|token| Token::new(token.text()));
            options.credentials = Credentials::new(self.job.text(), token);
            options.host = self.host.text();
            options.address = self.address.text().parse().map_err(|cause| {
                Error::new(ErrorKind::Config, format!("the address to listen on is bad: {cause}"))
            })?;
            options.flight_dir =
                self.flight_dir.present().map(|path| OsStr::from_bytes(path.get()).into());
            let params = slice(self.params, self.param_count).unwrap_or_default();
            options.params = params.iter().map(|it| (it.key.text(), it.value.text())).collect();
        }
        options.credentials.encrypt = options.param("encrypt")?.unwrap_or(true);
        Ok(options)
    }
}

impl abi::Op {
    #[inline]
    pub(crate) fn lend(op: &Op<'_>) -> Self {
        let counts = |counts: Option<&[usize]>| counts.map_or(std::ptr::null(), <[_]>::as_ptr);
        Self {
            size: size_of::<Self>(),
            kind: op.kind as u32,
            dtype: op.input.dtype as u32,
            reduce: op.reduce.map_or(0, |reduce| reduce as u32),
            tag: op.tag,
            device: abi::Device::new(op.input.device),
            stream: op.input.stream,
            input: op.input.ptr,
            input_count: op.input.count,
            output: op.output.ptr,
            output_count: op.output.count,
            peer: op.peer,
            rows: op.rows,
            input_counts: counts(op.input_counts),
            output_counts: counts(op.output_counts),
            label: op.label,
            in_place: op.in_place.into(),
        }
    }

    /// # Safety
    /// Counts that are not null have `members` entries, which live for `'a`.
    #[inline]
    pub(crate) unsafe fn read<'a>(&self, members: usize) -> Result<Op<'a>> {
        fn known<T>(what: &str, code: u32, from_code: fn(u8) -> Option<T>) -> Result<T> {
            code.try_into().ok().and_then(from_code).ok_or_else(|| too_new(what, code))
        }
        let (dtype, device) = (known("dtype", self.dtype, DType::from_code)?, self.device.read()?);
        let buffer = |ptr, count| RawBuf::host(ptr, count, dtype).on(device, self.stream);
        let mut op = Op::new(
            known("operation", self.kind, OpKind::from_code)?,
            buffer(self.input, self.input_count),
            buffer(self.output, self.output_count),
        );
        if self.reduce != 0 {
            op.reduce = Some(known("reduce op", self.reduce, ReduceOp::from_code)?);
        }
        (op.peer, op.tag, op.rows) = (self.peer, self.tag, self.rows);
        (op.label, op.in_place) = (self.label, self.in_place != 0);
        // SAFETY: the caller's promise.
        unsafe {
            op.input_counts = slice(self.input_counts, members);
            op.output_counts = slice(self.output_counts, members);
        }
        Ok(op)
    }
}

impl abi::Context {
    #[inline]
    pub(crate) fn new(context: Context) -> Self {
        let timeout_ns = to_nanos(context.timeout);
        Self { size: size_of::<Self>(), sequence: context.sequence, timeout_ns }
    }

    #[inline]
    pub(crate) fn read(&self) -> Context {
        Context::new(self.sequence, from_nanos(self.timeout_ns))
    }
}

impl abi::Derivation {
    pub(crate) fn lend(how: Derivation<'_>) -> Option<Self> {
        let (kind, colour, lost) = match how {
            Derivation::Split { colour } => (abi::SPLIT, colour, &[][..]),
            Derivation::Shrink { lost } => (abi::SHRINK, 0, lost),
            _ => return None,
        };
        let size = size_of::<Self>();
        Some(Self { size, kind, colour, lost: lost.as_ptr(), lost_count: lost.len() })
    }

    /// # Safety
    /// The list of lost ranks lives as long as `self`.
    pub(crate) unsafe fn read(&self) -> Option<Derivation<'_>> {
        match self.kind {
            abi::SPLIT => Some(Derivation::Split { colour: self.colour }),
            abi::SHRINK => {
                // SAFETY: the caller's promise.
                let lost = unsafe { slice(self.lost, self.lost_count) }.unwrap_or_default();
                Some(Derivation::Shrink { lost })
            }
            _ => None,
        }
    }
}
