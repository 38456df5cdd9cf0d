//! `dist_rs._native`. The stubs in `python/dist_rs/_native.pyi` document it.

mod array;
mod calls;
mod dlpack;
mod group;
mod init;
mod launch;
mod mapping;
mod site;
mod store;
mod work;

use dist_runtime::{Error, ErrorKind};
use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        group::Group,
        init::{connect_jobs, init},
        launch::{distctl, free_port, launch},
        mapping::{Mapping, Place},
        work::Work,
    };
}

/// The `dist_rs.Error` for `error`.
fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let arguments = (error.to_string(), format!("{:?}", error.kind()), error.peer());
        let made = py.import("dist_rs._error").and_then(|it| it.call_method1("Error", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidArgument, message.to_string())
}
