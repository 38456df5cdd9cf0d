//! Which NCCL the library claims to be: the one in its file's name, as for a real one, or 2.28.9.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::path::{Path, PathBuf};

const NAME: &str = "libnccl.so.2";

thread_local! {
    pub(crate) static VERSION: Cell<i32> = Cell::new(in_file_name().unwrap_or(22809));
}

unsafe extern "C" {
    /// The first of the four pointers is the file's name.
    fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> i32;
}

fn in_file_name() -> Option<i32> {
    let mut info = [std::ptr::null(); 4];
    // SAFETY: it fills in `info`.
    (unsafe { dladdr(NAME.as_ptr().cast(), &mut info) } != 0).then_some(())?;
    let path = std::fs::canonicalize(crate::text(info[0])).ok()?;
    let version = path.file_name()?.to_str()?.strip_prefix("libnccl.so.")?;
    version.split('.').try_fold(0, |code, part| Some(code * 100 + part.parse::<i32>().ok()?))
}

/// Installs a copy of the shared library in `folder` as NCCL `version`, and returns its path.
pub fn install(folder: &Path, version: &str) -> std::io::Result<PathBuf> {
    let file = format!("libnccl.so.{version}");
    std::fs::create_dir_all(folder)?;
    std::fs::copy(crate::path(), folder.join(&file))?;
    std::os::unix::fs::symlink(file, folder.join(NAME))?;
    Ok(folder.join(NAME))
}
