//! NCCL's C interface. The tests compare every item here with `nccl.h`.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// `ncclResult_t`. It stays an integer because newer libraries add values.
pub(crate) type Code = c_int;
/// `ncclComm_t`
pub(crate) type Comm = *mut c_void;
/// `cudaStream_t`
pub(crate) type Stream = *mut c_void;
/// `ncclDataType_t`
pub(crate) type DataType = c_int;
/// `ncclRedOp_t`
pub(crate) type RedOp = c_int;
type In = *const c_void;
type Out = *mut c_void;

macro_rules! constants {
    ($($name:ident = $value:expr, $in_header:literal;)*) => {
        $(pub(crate) const $name: c_int = $value;)*
        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, c_int)] = &[$(($in_header, $name)),*];
    };
}

constants! {
    SUCCESS = 0, "ncclSuccess";
    SYSTEM_ERROR = 2, "ncclSystemError";
    REMOTE_ERROR = 6, "ncclRemoteError";
    IN_PROGRESS = 7, "ncclInProgress";
    SUM = 0, "ncclSum";
    PRODUCT = 1, "ncclProd";
    MAX = 2, "ncclMax";
    MIN = 3, "ncclMin";
    AVG = 4, "ncclAvg";
    I8 = 0, "ncclInt8";
    U8 = 1, "ncclUint8";
    I32 = 2, "ncclInt32";
    U32 = 3, "ncclUint32";
    I64 = 4, "ncclInt64";
    U64 = 5, "ncclUint64";
    F16 = 6, "ncclFloat16";
    F32 = 7, "ncclFloat32";
    F64 = 8, "ncclFloat64";
    BF16 = 9, "ncclBfloat16";
    UNSET = c_int::MIN, "NCCL_CONFIG_UNDEF_INT";
    NO_COLOUR = -1, "NCCL_SPLIT_NOCOLOR";
    SHRINK_DEFAULT = 0, "NCCL_SHRINK_DEFAULT";
    REVOKE_DEFAULT = 0, "NCCL_REVOKE_DEFAULT";
}

/// The oldest NCCL that works, as a version code. Earlier ones keep a non-blocking call in storage
/// of the calling thread, which its next call on another communicator overwrites.
pub(crate) const OLDEST: c_int = 22700;

/// `ncclUniqueId`
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct UniqueId(pub(crate) [u8; 128]);

/// `ncclConfig_t` as of 2.27. A newer library copies `size` bytes over its own defaults.
#[repr(C)]
pub(crate) struct Config {
    pub(crate) size: usize,
    pub(crate) magic: c_uint,
    pub(crate) version: c_uint,
    pub(crate) blocking: c_int,
    pub(crate) cgaClusterSize: c_int,
    pub(crate) minCTAs: c_int,
    pub(crate) maxCTAs: c_int,
    pub(crate) netName: *const c_char,
    pub(crate) splitShare: c_int,
    pub(crate) trafficClass: c_int,
    pub(crate) commName: *const c_char,
    pub(crate) collnetEnable: c_int,
    pub(crate) CTAPolicy: c_int,
    pub(crate) shrinkShare: c_int,
    pub(crate) nvlsCTAs: c_int,
}

impl Config {
    pub(crate) const NON_BLOCKING: Self = Self {
        size: size_of::<Self>(),
        magic: 0xcafe_beef,
        version: OLDEST as c_uint,
        blocking: 0,
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: std::ptr::null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: std::ptr::null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
    };
}

macro_rules! table {
    (
        $(fn $name:ident($($argument:ty),*) -> $result:ty;)*
        $(newer fn $newer:ident($($takes:ty),*) -> $gives:ty;)*
    ) => {
        /// The functions of one loaded library.
        #[derive(Debug)]
        pub(crate) struct Table {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            $(pub(crate) $newer: Option<unsafe extern "C" fn($($takes),*) -> $gives>,)*
        }

        impl Table {
            /// Fails with the name of the first function that is missing.
            ///
            /// # Safety
            /// The library's functions of these names must be NCCL's.
            pub(crate) unsafe fn resolve(
                library: &'static libloading::Library,
            ) -> Result<Self, &'static str> {
                // SAFETY: the types are those of `nccl.h`, and the library is never unloaded.
                unsafe {
                    Ok(Self {
                        $($name: *library
                            .get(stringify!($name).as_bytes())
                            .map_err(|_| stringify!($name))?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|f| *f),)*
                    })
                }
            }
        }

        /// Each function's name, argument types and result type.
        #[cfg(test)]
        pub(crate) const PROTOTYPES: &[(&str, &[&str], &str)] = &[
            $((stringify!($name), &[$(stringify!($argument)),*], stringify!($result)),)*
            $((stringify!($newer), &[$(stringify!($takes)),*], stringify!($gives)),)*
        ];
    };
}

table! {
    fn ncclGetErrorString(Code) -> *const c_char;
    fn ncclGetLastError(Comm) -> *const c_char;
    fn ncclGetUniqueId(*mut UniqueId) -> Code;
    fn ncclCommInitRankConfig(*mut Comm, c_int, UniqueId, c_int, *mut Config) -> Code;
    fn ncclCommSplit(Comm, c_int, c_int, *mut Comm, *mut Config) -> Code;
    fn ncclCommShrink(Comm, *mut c_int, c_int, *mut Comm, *mut Config, c_int) -> Code;
    fn ncclCommGetAsyncError(Comm, *mut Code) -> Code;
    fn ncclCommFinalize(Comm) -> Code;
    fn ncclCommDestroy(Comm) -> Code;
    fn ncclCommAbort(Comm) -> Code;
    fn ncclGroupStart() -> Code;
    fn ncclGroupEnd() -> Code;
    fn ncclAllReduce(In, Out, usize, DataType, RedOp, Comm, Stream) -> Code;
    fn ncclReduce(In, Out, usize, DataType, RedOp, c_int, Comm, Stream) -> Code;
    fn ncclReduceScatter(In, Out, usize, DataType, RedOp, Comm, Stream) -> Code;
    fn ncclBroadcast(In, Out, usize, DataType, c_int, Comm, Stream) -> Code;
    fn ncclAllGather(In, Out, usize, DataType, Comm, Stream) -> Code;
    fn ncclSend(In, usize, DataType, c_int, Comm, Stream) -> Code;
    fn ncclRecv(Out, usize, DataType, c_int, Comm, Stream) -> Code;
    newer fn ncclCommRevoke(Comm, c_int) -> Code;
}
