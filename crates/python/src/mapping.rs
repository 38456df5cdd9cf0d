//! The classes `Mapping` and `Place`.

use std::collections::HashMap;
use std::ops::Range;

use dist_runtime::topology::{self, Axis};
use pyo3::prelude::*;
use pyo3::types::PyRange;
use serde_json::{from_value, json};

use crate::{invalid, raise};

fn checked<T>(result: Result<T, impl ToString>) -> PyResult<T> {
    result.map_err(|why| raise(invalid(why)))
}

fn axis(name: &str) -> PyResult<Axis> {
    checked(from_value(json!(name)))
}

fn range(py: Python<'_>, range: Range<usize>) -> PyResult<Bound<'_, PyRange>> {
    PyRange::new(py, checked(range.start.try_into())?, checked(range.end.try_into())?)
}

#[pyclass(frozen, module = "dist_rs")]
pub(crate) struct Mapping(topology::Mapping);

#[pymethods]
impl Mapping {
    #[new]
    #[pyo3(signature = (world_size, **sizes))]
    fn new(world_size: usize, sizes: Option<HashMap<String, Option<usize>>>) -> PyResult<Self> {
        let sizes = checked(from_value(json!(sizes.unwrap_or_default())))?;
        checked(topology::Mapping::new(world_size, &sizes)).map(Self)
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    fn size(&self, axis: &str) -> PyResult<usize> {
        Ok(self.0.size(self::axis(axis)?))
    }

    fn groups(&self, axis: &str) -> PyResult<Vec<Vec<usize>>> {
        Ok(self.0.groups(self::axis(axis)?).collect())
    }

    fn place(&self, rank: usize) -> PyResult<Place> {
        checked(self.0.place(rank)).map(Place)
    }
}

#[pyclass(frozen, module = "dist_rs")]
pub(crate) struct Place(topology::Place);

#[pymethods]
impl Place {
    #[getter]
    fn node_rank(&self) -> usize {
        self.0.node_rank()
    }

    #[getter]
    fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    #[getter]
    fn device_index(&self) -> usize {
        self.0.device_index()
    }

    fn coordinate(&self, axis: &str) -> PyResult<usize> {
        Ok(self.0.coordinate(self::axis(axis)?))
    }

    fn group(&self, axis: &str) -> PyResult<Vec<usize>> {
        Ok(self.0.group(self::axis(axis)?))
    }

    fn share<'py>(
        &self,
        py: Python<'py>,
        axis: &str,
        count: usize,
    ) -> PyResult<Bound<'py, PyRange>> {
        range(py, self.0.share(self::axis(axis)?, count))
    }

    fn layers<'py>(&self, py: Python<'py>, count: usize) -> PyResult<Bound<'py, PyRange>> {
        range(py, checked(self.0.layers(count))?)
    }
}
