//! The NVML and CUDA calls that `dist-device` makes, built as a library by the tests.
//!
//! | `MACHINE` | has |
//! |---|---|
//! | `r535`, `r570` | that driver, and five GPUs. A cgroup withholds the second. The last has two GPU instances, the second of them with two compute instances |
//! | `mixed` | the first four of those, of which the last is the fastest |
//! | `gb10` | one integrated GPU, whose memory NVML does not report |
//! | `orin` | the same, with no PCI address and a UUID that NVML cannot look up |

use std::env::var;
use std::ffi::{CStr, c_char};

const MACHINE: &str = env!("MACHINE");
const WITHHELD: usize = 1;
const FASTEST: usize = 3;
const MIG_PARENT: usize = 4;

const NOT_SUPPORTED: u32 = 3;
const NO_PERMISSION: u32 = 4;
const NOT_FOUND: u32 = 6;

/// A handle is a position in this list.
const UUIDS: [&CStr; 8] = [
    c"GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
    c"GPU-00000000-0000-0000-0000-000000000000",
    c"GPU-89a0c1de-0000-4000-8000-000000000001",
    c"GPU-5e3b7f10-0000-4000-8000-000000000002",
    c"GPU-c4d2e6a8-0000-4000-8000-000000000003",
    c"MIG-11aa22bb-0000-5000-8000-000000000004",
    c"MIG-33cc44dd-0000-5000-8000-000000000005",
    c"MIG-55ee66ff-0000-5000-8000-000000000006",
];

fn gpu_count() -> usize {
    match MACHINE {
        "gb10" | "orin" => 1,
        "mixed" => 4,
        _ => 5,
    }
}

fn is_integrated() -> bool {
    gpu_count() == 1
}

fn gpu_instance(device: usize) -> u32 {
    if device == 5 { 1 } else { 2 }
}

fn bus(device: usize) -> u32 {
    0x3b + device.min(MIG_PARENT) as u32
}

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
extern "C" fn nvmlSystemGetDriverVersion(version: &mut [u8; 10], _length: u32) -> u32 {
    *version = if MACHINE == "r535" { *b"535.54.03\0" } else { *b"570.86.15\0" };
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> u32 {
    *count = gpu_count() as u32;
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, device: &mut usize) -> u32 {
    *device = index as usize;
    if *device == WITHHELD { NO_PERMISSION } else { 0 }
}

#[no_mangle]
unsafe extern "C" fn nvmlDeviceGetHandleByUUID(uuid: *const c_char, device: &mut usize) -> u32 {
    let found = UUIDS.iter().position(|known| *known == CStr::from_ptr(uuid));
    let Some(found) = found.filter(|_| MACHINE != "orin") else { return NOT_FOUND };
    *device = found;
    0
}

#[no_mangle]
unsafe extern "C" fn nvmlDeviceGetUUID(device: usize, uuid: *mut c_char, _length: u32) -> u32 {
    let text = &UUIDS[device].to_bytes_with_nul()[if MACHINE == "orin" { 4 } else { 0 }..];
    uuid.copy_from(text.as_ptr().cast(), text.len());
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetPciInfo_v3(device: usize, pci: &mut PciInfo) -> u32 {
    if MACHINE == "orin" {
        return NOT_SUPPORTED;
    }
    pci.bus = bus(device);
    let bus_id = format!("00000000:{:02X}:00.0", pci.bus);
    pci.bus_id[..bus_id.len()].copy_from_slice(bus_id.as_bytes());
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMemoryInfo_v2(device: usize, memory: &mut Memory) -> u32 {
    if is_integrated() {
        return NOT_SUPPORTED;
    }
    if device == MIG_PARENT {
        return NO_PERMISSION;
    }
    memory.total = 80 << 30;
    memory.used = (device as u64) << 30;
    memory.free = memory.total - memory.used;
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(device: usize, count: &mut u32) -> u32 {
    *count = 7;
    if device == MIG_PARENT { 0 } else { NOT_SUPPORTED }
}

#[no_mangle]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(_: usize, slot: u32, found: &mut usize) -> u32 {
    *found = match slot {
        0 => 5,
        2 => 6,
        3 => 7,
        _ => return NOT_FOUND,
    };
    0
}

#[no_mangle]
extern "C" fn nvmlDeviceGetGpuInstanceId(device: usize, id: &mut u32) -> u32 {
    *id = gpu_instance(device);
    0
}

/// CUDA's devices by ordinal, after "CUDA Device Enumeration" in NVIDIA's MIG user guide.
fn enumerated() -> Vec<usize> {
    let mut gpus: Vec<_> = (0..gpu_count()).filter(|&gpu| gpu != WITHHELD).collect();
    if MACHINE == "mixed" && var("CUDA_DEVICE_ORDER").as_deref() != Ok("PCI_BUS_ID") {
        gpus.sort_by_key(|&gpu| gpu != FASTEST);
    }
    if let Ok(list) = var("CUDA_VISIBLE_DEVICES") {
        let find = |entry: &str| match entry.parse::<usize>() {
            Ok(index) => gpus.get(index).copied(),
            Err(_) if entry.is_empty() => None,
            Err(_) => UUIDS.iter().position(|uuid| uuid.to_bytes().starts_with(entry.as_bytes())),
        };
        gpus = list.split(',').map_while(find).collect();
    }
    let expand = |gpu| if gpu == MIG_PARENT { 5..8 } else { gpu..gpu + 1 };
    let mut devices: Vec<_> = gpus.into_iter().flat_map(expand).collect();
    if devices.contains(&6) {
        devices.retain(|&device| device != 7);
    }
    match devices.iter().find(|&&device| device > MIG_PARENT) {
        Some(&instance) if MACHINE == "r535" => vec![instance],
        _ => devices,
    }
}

#[no_mangle]
extern "C" fn cuDriverGetVersion(version: &mut i32) -> u32 {
    *version = 12_020;
    0
}

#[no_mangle]
extern "C" fn cuInit(_flags: u32) -> u32 {
    match var("STAND_IN_INIT").as_deref() {
        Ok("fails") => 802,
        Ok("hangs") => loop {
            std::thread::park();
        },
        _ if enumerated().is_empty() => 100,
        _ => 0,
    }
}

#[no_mangle]
extern "C" fn cuGetErrorString(_code: u32, text: &mut *const c_char) -> u32 {
    *text = c"system not yet initialized".as_ptr();
    0
}

#[no_mangle]
extern "C" fn cuDeviceGetCount(count: &mut u32) -> u32 {
    *count = enumerated().len() as u32;
    0
}

#[no_mangle]
extern "C" fn cuDeviceGet(device: &mut u32, ordinal: u32) -> u32 {
    *device = enumerated()[ordinal as usize] as u32;
    0
}

#[no_mangle]
extern "C" fn cuDeviceGetUuid_v2(uuid: &mut [u8; 16], device: u32) -> u32 {
    let digits = UUIDS[device as usize].to_str().unwrap()[4..].replace('-', "");
    *uuid = u128::from_str_radix(&digits, 16).unwrap().to_be_bytes();
    0
}

#[no_mangle]
extern "C" fn cuDeviceGetAttribute(value: &mut u32, attribute: u32, device: u32) -> u32 {
    *value = match attribute {
        18 => is_integrated().into(),
        33 if MACHINE != "orin" => bus(device as usize),
        _ => 0,
    };
    0
}
