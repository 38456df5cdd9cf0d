//! The line of the user's Python code that a call comes from.
#![allow(unsafe_code)]

use std::sync::{LazyLock, Mutex};

use dist_runtime::flight::Site;
use dist_runtime::fork::lock;
use pyo3::prelude::*;
use pyo3::{ffi, intern};
use rustc_hash::FxHashMap;

/// These only pass a call on.
const LIBRARIES: [&str; 6] =
    ["dist_rs", "torch", "ray", "contextlib", "threading", "typing_extensions"];
/// Code that is compiled anew for each call must not fill the memory.
const MOST_PLACES: usize = 1 << 16;

/// By the address of a code object, which is kept so that no other gets it, and an instruction.
/// A place in a library has no site.
type Places = FxHashMap<(usize, isize), (Option<Site>, Py<PyAny>)>;

static PLACES: LazyLock<Mutex<Places>> = LazyLock::new(Mutex::default);
static UNKNOWN: LazyLock<Site> = LazyLock::new(|| Site::leak("a library's Python code".into()));

pub(crate) fn of_caller(py: Python<'_>) -> Site {
    find(py).ok().flatten().unwrap_or_else(|| *UNKNOWN)
}

fn find(py: Python<'_>) -> PyResult<Option<Site>> {
    // SAFETY: the thread is attached, and the call gives a borrowed frame or null.
    let mut frame = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    while let Some(current) = frame.filter(|frame| !frame.is_none()) {
        // SAFETY: it is a frame, and the call gives a new reference. Reading `f_code` is audited,
        // and so slower.
        let code = unsafe {
            Bound::from_owned_ptr(py, ffi::PyFrame_GetCode(current.as_ptr().cast()).cast())
        };
        let key = (code.as_ptr().addr(), current.getattr(intern!(py, "f_lasti"))?.extract()?);
        // No Python runs under the lock, so the GIL is never given up with it held.
        let (known, count) = {
            let places = lock(&PLACES);
            (places.get(&key).map(|it| it.0), places.len())
        };
        let site = match known {
            Some(site) => site,
            None if count >= MOST_PLACES => return Ok(None),
            None => {
                let site = describe(&current, &code)?.map(Site::leak);
                let replaced = lock(&PLACES).insert(key, (site, code.unbind()));
                drop(replaced);
                site
            }
        };
        if site.is_some() {
            return Ok(site);
        }
        frame = Some(current.getattr(intern!(py, "f_back"))?);
    }
    Ok(None)
}

fn describe(frame: &Bound<'_, PyAny>, code: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    let module = frame.getattr("f_globals")?.call_method1("get", ("__name__",))?.to_string();
    let is_library = LIBRARIES.contains(&module.split('.').next().unwrap_or_default());
    let (file, line) = (code.getattr("co_filename")?, frame.getattr("f_lineno")?);
    Ok((!is_library).then(|| format!("{file}:{line}")))
}
