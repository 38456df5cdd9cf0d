//! Joining a job.

use std::collections::HashMap;
use std::sync::Arc;

use dist_runtime::Init;
use pyo3::prelude::*;

use crate::group::Group;
use crate::store::TorchStore;
use crate::work::interruptibly;

type Settings<'py> = HashMap<String, Bound<'py, PyAny>>;

fn with_settings(settings: Option<Settings<'_>>) -> Init {
    let given = settings.into_iter().flatten().filter(|(_, value)| !value.is_none());
    given.fold(Init::new(), |init, (key, value)| init.set(&key, value))
}

#[pyfunction]
#[pyo3(signature = (*, rank = None, world_size = None, store = None, **settings))]
pub(crate) fn init(
    py: Python<'_>,
    rank: Option<usize>,
    world_size: Option<usize>,
    store: Option<Py<PyAny>>,
    settings: Option<Settings<'_>>,
) -> PyResult<Group> {
    let init = rank.into_iter().fold(with_settings(settings), Init::rank);
    let init = world_size.into_iter().fold(init, Init::world_size);
    let store = store.map(|store| Arc::new(TorchStore::new(store)));
    let init = store.iter().fold(init, |init, store| init.store(store.clone()));
    let world = interruptibly(py, || init.connect());
    store.inspect(|store| store.close());
    world.map(Group::of_world)
}

#[pyfunction]
#[pyo3(signature = (own, address, secret, *, rank, world_size, **settings))]
pub(crate) fn connect_jobs(
    own: &Bound<'_, Group>,
    address: String,
    secret: String,
    rank: usize,
    world_size: usize,
    settings: Option<Settings<'_>>,
) -> PyResult<Group> {
    let (init, world) =
        (with_settings(settings).rank(rank).world_size(world_size), own.get().world()?);
    interruptibly(own.py(), move || init.connect_jobs(&world, &address, &secret))
        .map(Group::of_world)
}
