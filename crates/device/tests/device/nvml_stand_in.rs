//! The NVML calls that `dist-device` makes, built as a library by the tests.
//!
//! It has five GPUs. The second is withheld by a cgroup, and the last has two MIG instances.

use std::ffi::{CStr, c_char};

const NOT_SUPPORTED: u32 = 3;
const NO_PERMISSION: u32 = 4;
const NOT_FOUND: u32 = 6;

/// A handle is a position in this list.
const UUIDS: [&CStr; 7] = [
    c"GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
    c"GPU-00000000-0000-0000-0000-000000000000",
    c"GPU-89a0c1de-0000-4000-8000-000000000001",
    c"GPU-5e3b7f10-0000-4000-8000-000000000002",
    c"GPU-c4d2e6a8-0000-4000-8000-000000000003",
    c"MIG-11aa22bb-0000-5000-8000-000000000004",
    c"MIG-33cc44dd-0000-5000-8000-000000000005",
];

#[repr(C)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    device_id: u32,
    subsystem_id: u32,
    bus_id: [u8; 32],
}

#[repr(C)]
struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

#[no_mangle]
extern "C" fn nvmlInit_v2() -> u32 {
    0
}

#[no_mangle]
extern "C" fn nvmlShutdown() -> u32 {
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> u32 {
    *count = 5;
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize) -> u32 {
    *device = index as usize;
    if index == 1 { NO_PERMISSION } else { 0 }
}

#[no_mangle]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut usize) -> u32 {
    let Some(found) = UUIDS.iter().position(|known| *known == CStr::from_ptr(uuid)) else {
        return NOT_FOUND;
    };
    *device = found;
    0
}

#[no_mangle]
unsafe extern "C" fn nvmlDeviceGetUUID(device: usize, uuid: *mut c_char, _length: u32) -> u32 {
    uuid.copy_from(UUIDS[device].as_ptr(), UUIDS[device].count_bytes() + 1);
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: usize, pci: &mut PciInfo) -> u32 {
    pci.bus = 0x3b + device as u32;
    let bus_id = format!("00000000:{:02X}:00.0", pci.bus);
    pci.bus_id[..bus_id.len()].copy_from_slice(bus_id.as_bytes());
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: usize, memory: &mut Memory) -> u32 {
    memory.total = 80 << 30;
    memory.used = (device as u64) << 30;
    memory.free = memory.total - memory.used;
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: usize, count: &mut u32) -> u32 {
    *count = 7;
    if device == 4 { 0 } else { NOT_SUPPORTED }
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(_: usize, slot: u32, found: &mut usize) -> u32 {
    *found = match slot {
        0 => 5,
        2 => 6,
        _ => return NOT_FOUND,
    };
    0
}
