//! From a file to its entry point, or the reason why it has none.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::{Entry, VERSION};

/// Entry symbols of versions up to this one are looked for, to explain a mismatch.
const LAST_VERSION_SOUGHT: u32 = 99;

/// # Safety
/// The library's initialisers are run.
pub(super) unsafe fn entry_of(path: &Path) -> Result<Entry, String> {
    // The system's loader would search for a bare name, perhaps in the current directory.
    if path.parent().is_none_or(|parent| parent.as_os_str().is_empty()) {
        return Err("give its directory too".to_owned());
    }
    let metadata = path.metadata().map_err(|cause| cause.to_string())?;
    if !metadata.is_file() {
        return Err("it is not a regular file".to_owned());
    }
    let file = File::open(path).map_err(|cause| cause.to_string())?;
    let read = |buffer: &mut [u8], offset| file.read_exact_at(buffer, offset).ok();
    if let Some(needed) = mapped_length(read).filter(|&needed| needed > metadata.len()) {
        let found = metadata.len();
        return Err(format!(
            "it is cut short, at {found} of {needed} bytes or more; copy it again"
        ));
    }
    // Binding every symbol now makes a missing one an error here, and not a crash in some call.
    // SAFETY: the caller's promise.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }.map_err(explain)?;
    // Its threads, exit handlers and thread-local destructors may need its code at any time.
    let library = std::mem::ManuallyDrop::new(library);
    let entry = |version: u32| {
        // SAFETY: only this version's entry is ever called, and the header gives its type.
        let symbol =
            unsafe { library.get::<Option<Entry>>(format!("dist_plugin_v{version}").as_bytes()) };
        symbol.ok().and_then(|symbol| *symbol)
    };
    entry(VERSION).ok_or_else(|| match (0..=LAST_VERSION_SOUGHT).find(|&it| entry(it).is_some()) {
        Some(theirs) => format!(
            "it has plugin ABI version {theirs}, and this program has version {VERSION}; \
             rebuild one of them with the other's version of dist"
        ),
        None => format!("it is no dist plugin: it does not export dist_plugin_v{VERSION}"),
    })
}

fn explain(cause: libloading::Error) -> String {
    let cause = cause.to_string();
    if cause.contains("cannot open shared object") || cause.contains("undefined symbol") {
        format!(
            "a library that it needs is missing or too old ({cause}); install that, or add its \
             directory to LD_LIBRARY_PATH"
        )
    } else {
        format!("it is no shared library that this machine can load ({cause})")
    }
}

/// Where the last segment of a 64-bit little-endian ELF file ends, or `None` for any other file.
///
/// The system's loader maps segments unchecked, so a half-copied file would be a SIGBUS.
fn mapped_length(read: impl Fn(&mut [u8], u64) -> Option<()>) -> Option<u64> {
    let number = |offset: u64, width: usize| {
        let mut bytes = [0; 8];
        read(&mut bytes[..width], offset).map(|()| u64::from_le_bytes(bytes))
    };
    if number(0, 6)?.to_le_bytes() != *b"\x7fELF\x02\x01\0\0" {
        return None;
    }
    let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    (0..entries).try_fold(0, |end: u64, index| {
        let field = |offset| number(table.checked_add(index * entry_size + offset)?, 8);
        Some(end.max(field(8)?.saturating_add(field(32)?)))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::mapped_length;

    fn length_of(file: &[u8]) -> Option<u64> {
        mapped_length(|buffer, offset| {
            buffer.copy_from_slice(file.get(offset.try_into().ok()?..)?.get(..buffer.len())?);
            Some(())
        })
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), ..Config::default() })]

        #[test]
        fn the_furthest_segment_is_found_and_no_damage_panics(
            segments in prop::collection::vec(any::<(u32, u32)>(), 1..8),
            damage in prop::collection::vec((6..120_usize, any::<u8>()), 0..16),
        ) {
            let mut file = b"\x7fELF\x02\x01".to_vec();
            file.resize(64, 0);
            (file[32], file[54], file[56]) = (64, 56, segments.len() as u8);
            for &(offset, size) in &segments {
                file.extend([1, offset, 0, 0, size, 0, 0].map(|it| u64::from(it).to_le_bytes()).concat());
            }
            let ends = segments.iter().map(|&(offset, size)| u64::from(offset) + u64::from(size));
            prop_assert_eq!(length_of(&file), ends.max());
            for (index, byte) in damage {
                file[index] = byte;
            }
            length_of(&file);
        }
    }
}
