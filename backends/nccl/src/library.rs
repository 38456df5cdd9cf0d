//! Finding and loading `libnccl.so.2`.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use dist_core::{Error, ErrorKind, Result};
use libloading::Library;

use crate::sys::{self, Code, Table, UniqueId};

const NAME: &str = "libnccl.so.2";
const FIRST_WITH_REVOKE: Version = Version(22807);
const PYTHON_PATIENCE: Duration = Duration::from_secs(30);

/// An NCCL version code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub(crate) c_int);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The code had one digit less up to 2.8.
        let major = if self.0 < 10_000 { 1000 } else { 10_000 };
        write!(f, "{}.{}.{}", self.0 / major, self.0 % major / 100, self.0 % 100)
    }
}

/// A loaded NCCL. It is never unloaded, since its threads may outlive any communicator.
#[derive(Debug)]
pub(crate) struct Nccl {
    pub(crate) table: Table,
    pub(crate) version: Version,
    pub(crate) path: PathBuf,
}

impl Nccl {
    /// Loads the library that `setting` names, or else the first usable one of the loader's and
    /// Python's.
    pub(crate) fn find(setting: Option<&str>) -> Result<Self> {
        let (mut tried, mut passed_over) = (String::new(), None);
        let mut attempt = |source: &str, path: Result<PathBuf, String>| {
            let loaded = path.and_then(|path| {
                // SAFETY: this runs the library's initialisers; the user chose it, as with linking.
                let library = unsafe { Library::new(&path) }.map_err(|why| why.to_string())?;
                Self::bind(library, path).inspect_err(|why| passed_over = Some(why.clone()))
            });
            loaded.map_err(|why| write!(tried, "\n  {source}: {why}")).ok()
        };
        let found = match setting.map(Path::new) {
            Some(path) if path.is_dir() => attempt("setting nccl.library", Ok(path.join(NAME))),
            Some(path) => attempt("setting nccl.library", Ok(path.into())),
            None => attempt("the loader's path", Ok(NAME.into())).or_else(|| {
                attempt("pip's wheel", in_python_path(Path::new("nvidia/nccl/lib").join(NAME)))
            }),
        };
        let found = found.ok_or_else(|| {
            let message = format!(
                "cannot load NCCL{tried}\n  install it with `pip install -U nvidia-nccl-cu13` \
                 (-cu12 for a CUDA 12 driver), or set DIST_NCCL_LIBRARY to the path of {NAME}"
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        if let Some(why) = passed_over {
            dist_core::log::warn!(
                "passed over the NCCL on the loader's path ({why}) for {}; set DIST_NCCL_LIBRARY \
                 to choose one yourself",
                found.path.display()
            );
        }
        Ok(found)
    }

    /// A library of the wrong version is unloaded, so that nothing else finds it by its name.
    fn bind(library: Library, path: PathBuf) -> Result<Self, String> {
        let shown = path.display();
        // The version comes first, since an old library also lacks functions.
        let version = version_of(&library)
            .ok_or_else(|| format!("{shown} is not NCCL: it has no ncclGetVersion"))?;
        if version < Version(sys::OLDEST) {
            let oldest = Version(sys::OLDEST);
            return Err(format!("{shown} is NCCL {version}, but {oldest} or later is needed"));
        }
        // NCCL calls its own functions by name, and the loader would give it the program's copy.
        let program = libloading::os::unix::Library::this().into();
        if let Some(linked) = version_of(&program).filter(|&linked| linked != version) {
            return Err(format!(
                "{shown} is NCCL {version}, but the program is linked with NCCL {linked}, and the \
                 two would mix; put the one to use first in LD_LIBRARY_PATH"
            ));
        }
        // SAFETY: the library says that it is NCCL.
        let table = unsafe { Table::resolve(Box::leak(Box::new(library))) }
            .map_err(|function| format!("{shown} is NCCL {version} but has no {function}"))?;
        Ok(Self { table, version, path })
    }

    /// Whether a communicator can be stopped and then shrunk. Aborting one frees it.
    pub(crate) fn can_shrink(&self) -> bool {
        self.version >= FIRST_WITH_REVOKE && self.table.ncclCommRevoke.is_some()
    }

    pub(crate) fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: it writes one id.
        match unsafe { (self.table.ncclGetUniqueId)(&mut id) } {
            sys::SUCCESS => Ok(id),
            code => {
                Err(Error::new(ErrorKind::Backend, self.describe(code))
                    .with_vendor_code(code.into()))
            }
        }
    }

    /// NCCL's own words for `code`, and for the last thing that went wrong in this process.
    pub(crate) fn describe(&self, code: Code) -> String {
        let text = |text: *const c_char| match text.is_null() {
            true => String::new(),
            // SAFETY: both functions return terminated strings in static memory.
            false => unsafe { CStr::from_ptr(text) }.to_string_lossy().trim().to_owned(),
        };
        // SAFETY: any code is allowed.
        let meaning = text(unsafe { (self.table.ncclGetErrorString)(code) });
        // SAFETY: the communicator is unused and may be null.
        match text(unsafe { (self.table.ncclGetLastError)(std::ptr::null_mut()) }) {
            last if last.is_empty() => format!("NCCL error {code}: {meaning}"),
            last => format!("NCCL error {code}: {meaning}\n  NCCL's last message: {last}"),
        }
    }
}

fn version_of(library: &Library) -> Option<Version> {
    let mut version = Version(0);
    // SAFETY: this is the function's type, and it writes one integer.
    unsafe {
        let get = library.get::<unsafe extern "C" fn(*mut c_int) -> Code>(b"ncclGetVersion");
        get.ok()?(&mut version.0)
    };
    Some(version)
}

/// Where `file` is among the packages of the `python3` on `PATH`.
pub(crate) fn in_python_path(file: impl AsRef<OsStr>) -> Result<PathBuf, String> {
    let file = Path::new(&file);
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let (sender, receiver) = std::sync::mpsc::channel();
    let asked = std::thread::Builder::new().spawn(move || sender.send(python.output()));
    let output = asked
        .and_then(|_| receiver.recv_timeout(PYTHON_PATIENCE).map_err(std::io::Error::other)?)
        .map_err(|cause| format!("cannot ask python3 where its packages are: {cause}"))?;
    let listing = String::from_utf8_lossy(&output.stdout);
    // A relative entry stands for the current directory, from which no code is loaded.
    let folders: Vec<_> = listing.lines().filter(|line| Path::new(line).is_absolute()).collect();
    let mut candidates = folders.iter().map(|folder| Path::new(folder).join(file));
    candidates
        .find(|path| path.exists())
        .ok_or_else(|| format!("no {} in python3's path ({})", file.display(), folders.join(":")))
}
