//! Buffers that already live in shared memory.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::Group;
use crate::backend::{SharedMemory, disagreement};
use crate::fork::Owner;
use crate::{Element, Error, ErrorKind, Result};

/// A slice from [`Group::alloc_shared`]. It may outlive its group.
#[derive(Debug)]
pub struct SharedBuffer<T> {
    memory: Memory,
    len: usize,
    owner: Owner,
    element: PhantomData<T>,
}

#[derive(Debug)]
enum Memory {
    Shared(Box<dyn SharedMemory>),
    Private(Vec<u64>),
}

impl<T> SharedBuffer<T> {
    /// Whether the memory is really shared. If not, the buffer works like any other.
    pub fn is_shared(&self) -> bool {
        matches!(self.memory, Memory::Shared(_))
    }

    /// Where the buffer of `rank` lies, for as long as this one lives, if this process has it mapped.
    #[doc(hidden)]
    pub fn part_of(&self, rank: usize) -> Option<*mut u8> {
        match &self.memory {
            Memory::Shared(memory) => memory.part_of(rank),
            Memory::Private(_) => None,
        }
    }
}

impl<T: Element> SharedBuffer<T> {
    /// A forked child must not write to its parent's buffer, nor give that back.
    #[cold]
    fn make_private(&mut self) {
        let mut words = vec![0_u64; size_of_val(&**self).div_ceil(8)];
        let bytes: &[u8] = bytemuck::cast_slice(self);
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        std::mem::forget(std::mem::replace(&mut self.memory, Memory::Private(words)));
    }
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let bytes = match &self.memory {
            Memory::Shared(bytes) => &bytes[..],
            Memory::Private(words) => bytemuck::cast_slice(words),
        };
        let start = bytes[..self.len * size_of::<T>()].as_ptr().cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: the memory began as zeros, and only elements have been written to it.
        unsafe { std::slice::from_raw_parts(start, self.len) }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        if self.owner.is_inherited() && self.is_shared() {
            self.make_private();
        }
        let bytes = match &mut self.memory {
            Memory::Shared(bytes) => &mut bytes[..],
            Memory::Private(words) => bytemuck::cast_slice_mut(words),
        };
        let start = bytes[..self.len * size_of::<T>()].as_mut_ptr().cast::<T>();
        assert!(start.is_aligned());
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(start, self.len) }
    }
}

impl Group {
    /// Gives every rank a zeroed buffer of `len` elements that the others can reach directly, so
    /// that an all-reduce in place needs no staging copy. All ranks call this, with one `len`.
    ///
    /// The shortcut is taken when all ranks pass the same range of the buffer. Where the backend
    /// has none, as between hosts, the buffer is ordinary memory.
    #[track_caller]
    pub fn alloc_shared<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        let bytes = len.saturating_mul(size_of::<T>());
        let mut sizes = vec![0_u64; self.size()];
        self.all_gather(&[bytes as u64], &mut sizes)?;
        let sizes = self.members().iter().copied().zip(sizes);
        if let Some(error) = disagreement("size in bytes of a shared buffer", sizes) {
            return Err(error.with_group(self.name()));
        }
        if bytes.saturating_mul(self.size()) > 1 << 46 {
            let message = format!("shared buffers of {len} elements on each rank pass 64 TiB");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let shared =
            if bytes == 0 { None } else { self.engine.alloc_shared(bytes, self.caller())? };
        let memory = match shared {
            Some(shared) => Memory::Shared(shared),
            None => Memory::Private(zeroed(bytes.div_ceil(8))?),
        };
        Ok(SharedBuffer { memory, len, owner: self.engine.owner, element: PhantomData })
    }
}

/// `len` zeros, or an error where `vec!` would end the process.
fn zeroed(len: usize) -> Result<Vec<u64>> {
    let mut words = Vec::new();
    words.try_reserve_exact(len).map_err(|cause| {
        Error::new(ErrorKind::LimitExceeded, format!("cannot allocate {len} words: {cause}"))
    })?;
    words.resize(len, 0);
    Ok(words)
}
