//! The structs of `include/dist_plugin.h`, which documents them. A test compares the two.

use std::ffi::c_void;

pub(crate) const VERSION: u32 = 1;

pub(crate) type Status = i32;
pub(crate) const OK: Status = 0;
pub(crate) const FAILED: Status = 1;
pub(crate) const NONE: Status = 2;

pub(crate) const MEMORY_HOST: u32 = 0;
pub(crate) const MEMORY_CUDA: u32 = 1;
pub(crate) const SPLIT: u32 = 1;
pub(crate) const SHRINK: u32 = 2;
pub(crate) const HAS_PEER: u32 = 1;
pub(crate) const HAS_SEQUENCE: u32 = 2;
pub(crate) const HAS_VENDOR_CODE: u32 = 4;
pub(crate) const HAS_REPORTER: u32 = 8;
pub(crate) const EXACT_INTEGER_AVG: u64 = 1;
pub(crate) const COMPARES_LABELS: u64 = 2;
pub(crate) const WORKS_IN_PLACE: u64 = 4;

pub(crate) type Handle = *mut c_void;
pub(crate) type Entry = unsafe extern "C" fn(*const Host, *const Reply) -> *const Table;

/// A function pointer that may be null.
macro_rules! function {
    (($($argument:ty),*) $(-> $result:ty)?) => {
        Option<unsafe extern "C" fn($($argument),*) $(-> $result)?>
    };
}

/// Declares C structs.
macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $kind:ty,)* })*) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub(crate) struct $name {
                $(pub(crate) $field: $kind,)*
            }
        )*

        /// C expressions, and the value that each has on the Rust side.
        #[cfg(test)]
        pub(crate) fn layout() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                facts.push((format!("sizeof({})", $c_name), size_of::<$name>()));
                $(
                    let field = stringify!($field).replace("this", "self");
                    let offset = std::mem::offset_of!($name, $field);
                    facts.push((format!("offsetof({}, {field})", $c_name), offset));
                    facts.push((format!("sizeof((({} *)0)->{field})", $c_name), size_of::<$kind>()));
                )*
            )*
            facts
        }
    };
}

structs! {
    Bytes = "dist_bytes" {
        ptr: *const u8,
        len: usize,
    }
    Error = "dist_error" {
        size: usize,
        kind: u32,
        has: u32,
        message: Bytes,
        group: Bytes,
        operation: Bytes,
        sequence: u64,
        peer: usize,
        vendor_code: i64,
        reporter: usize,
    }
    Reply = "dist_reply" {
        size: usize,
        this: Handle,
        value: unsafe extern "C" fn(Handle, Bytes),
        error: unsafe extern "C" fn(Handle, *const Error),
    }
    Host = "dist_host" {
        size: usize,
        logs: extern "C" fn(u32) -> u32,
        log: unsafe extern "C" fn(u32, Bytes),
    }
    Store = "dist_store" {
        size: usize,
        this: Handle,
        set: unsafe extern "C" fn(Handle, Bytes, Bytes, *const Reply) -> Status,
        get: unsafe extern "C" fn(Handle, Bytes, u64, *const Reply) -> Status,
        try_get: unsafe extern "C" fn(Handle, Bytes, *const Reply) -> Status,
        add: unsafe extern "C" fn(Handle, Bytes, i64, *mut i64, *const Reply) -> Status,
        compare_set: unsafe extern "C" fn(Handle, Bytes, Bytes, Bytes, *const Reply) -> Status,
        remove: unsafe extern "C" fn(Handle, Bytes, *const Reply) -> Status,
    }
    Watch = "dist_watch" {
        size: usize,
        this: Handle,
        poll: unsafe extern "C" fn(Handle, *const Reply) -> Status,
        report: unsafe extern "C" fn(Handle, *const Error),
    }
    Device = "dist_device" {
        memory: u32,
        ordinal: u32,
    }
    Param = "dist_param" {
        key: Bytes,
        value: Bytes,
    }
    Options = "dist_options" {
        size: usize,
        timeout_ns: u64,
        deterministic: u32,
        check_device_calls: u32,
        device: Device,
        job: Bytes,
        token: Bytes,
        host: Bytes,
        address: Bytes,
        flight_dir: Bytes,
        params: *const Param,
        param_count: usize,
    }
    Connect = "dist_connect" {
        size: usize,
        name: Bytes,
        rank: usize,
        members: *const usize,
        member_count: usize,
        options: *const Options,
        store: *const Store,
        host_failure: *const Watch,
        world_failure: *const Watch,
    }
    Op = "dist_op" {
        size: usize,
        kind: u32,
        dtype: u32,
        reduce: u32,
        tag: u32,
        device: Device,
        stream: *mut c_void,
        input: *mut u8,
        input_count: usize,
        output: *mut u8,
        output_count: usize,
        peer: usize,
        rows: usize,
        input_counts: *const usize,
        output_counts: *const usize,
        label: u64,
        in_place: u32,
    }
    Context = "dist_context" {
        size: usize,
        sequence: u64,
        timeout_ns: u64,
    }
    Derivation = "dist_derivation" {
        size: usize,
        kind: u32,
        colour: usize,
        lost: *const usize,
        lost_count: usize,
    }
    Table = "dist_plugin" {
        size: usize,
        name: Bytes,
        memory: u32,
        probe: function!((*const Options, *const Reply) -> Status),
        connect: function!((*const Connect, *mut Handle, *const Reply) -> Status),
        run: function!((Handle, *const Op, usize, *const Context, *const Reply) -> Status),
        abort: function!((Handle, *const Error)),
        destroy: function!((Handle)),
        failure: function!((Handle, *const Reply) -> Status),
        departure: function!((Handle, usize, *const Reply) -> Status),
        waited_ns: function!((Handle) -> u64),
        alloc_shared: function!(
            (Handle, usize, *const Context, *mut *mut u8, *mut Handle, *const Reply) -> Status
        ),
        free_shared: function!((Handle)),
        derive: function!(
            (Handle, *const Derivation, *const Connect, *mut Handle, *const Reply) -> Status
        ),
        identify: function!((u64, *mut usize, *mut usize, *const Reply) -> Status),
        broadcast: function!((Bytes, u64, *const Reply) -> Status),
        promises: u64,
    }
}

// SAFETY: a table holds only functions that any thread may call, and a name that never changes.
unsafe impl Send for Table {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table {}

/// Copies a struct that starts with its size. Fields that it is too short to hold are zero.
///
/// The structs that a plugin fills in need this, and those of the host's that have grown.
///
/// # Safety
/// `source` points to as many bytes as its first word says, and `T` is valid as zeroes.
pub(crate) unsafe fn read_sized<T: Copy>(source: *const T) -> T {
    let mut copy = std::mem::MaybeUninit::<T>::zeroed();
    // SAFETY: at most the source's own size is read, and at most `T`'s is written.
    unsafe {
        let size = source.cast::<usize>().read().min(size_of::<T>());
        let whole_words = size - size % size_of::<usize>();
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(source.cast(), whole_words);
        copy.assume_init()
    }
}
