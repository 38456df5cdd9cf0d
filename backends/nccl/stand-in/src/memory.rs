//! Device memory, at addresses that the host cannot read.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use crate::{lock, require};

static ALLOCATIONS: Mutex<BTreeMap<u64, Arc<Mutex<Vec<u8>>>>> = Mutex::new(BTreeMap::new());

pub(crate) fn allocate(bytes: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0x0100_0000_0000_0000);
    let address = NEXT.fetch_add(bytes.next_multiple_of(256) as u64 + 256, Ordering::Relaxed);
    lock(&ALLOCATIONS).insert(address, Arc::new(Mutex::new(vec![0xa5; bytes])));
    address
}

pub(crate) fn free(address: u64) {
    require(lock(&ALLOCATIONS).remove(&address).is_some(), "only an allocation can be freed");
}

fn with<T>(address: u64, len: usize, body: impl FnOnce(&mut [u8]) -> T) -> T {
    let found = lock(&ALLOCATIONS).range(..=address).next_back().map(|(at, it)| (*at, it.clone()));
    let (start, allocation) = found.unwrap_or_default();
    let (offset, mut bytes) = ((address - start) as usize, lock(&allocation));
    require(offset + len <= bytes.len(), "an access must lie within one allocation");
    body(&mut bytes[offset..offset + len])
}

pub(crate) fn read(address: u64, len: usize) -> Vec<u8> {
    with(address, len, |bytes| bytes.to_vec())
}

pub(crate) fn write(address: u64, new: &[u8]) {
    with(address, new.len(), |bytes| bytes.copy_from_slice(new));
}
