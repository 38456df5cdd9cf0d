//! The class `Group`.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use dist_runtime::fork::{Owner, lock};
use dist_runtime::{Call, Envelope, OpKind, Result, World};
use pyo3::prelude::*;

use crate::array::Array;
use crate::calls::{Arguments, LabelArgument, Request, Returned};
use crate::work::{duration, interruptibly};
use crate::{invalid, raise, site};

/// What the handles of one group share.
pub(crate) struct Shared {
    /// Locked only with the GIL. `None` once it is closed.
    open: Mutex<Option<(dist_runtime::Group, Option<World>)>>,
    owner: Owner,
    /// Calls start without the GIL, and so need this to have an order.
    pub(crate) starting: Mutex<()>,
    /// Whether a thread is in a blocking collective.
    pub(crate) is_occupied: AtomicBool,
}

impl Drop for Shared {
    /// Leaving waits until what was sent is delivered.
    fn drop(&mut self) {
        let open = lock(&self.open).take();
        Python::try_attach(|py| py.detach(|| drop(open)));
    }
}

#[pyclass(frozen, module = "dist_rs")]
pub(crate) struct Group {
    pub(crate) shared: Arc<Shared>,
    timeout: Duration,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    local_rank: usize,
    members: Arc<[usize]>,
}

type Object<'a, 'py> = &'a Bound<'py, PyAny>;
type Counts = Option<Vec<usize>>;

fn request(kind: OpKind, is_async: bool, arguments: impl FnOnce() -> Result<Arguments>) -> Request {
    Request { kind, arguments: arguments(), label: None, is_async }
}

fn pair(input: Object<'_, '_>, output: Object<'_, '_>) -> Result<(Array, Array)> {
    Ok((Array::source(input, "input")?, Array::target(output, "output")?))
}

fn reduction(array: Object<'_, '_>, op: &str) -> Result<Arguments> {
    Arguments::in_place(Array::target(array, "array")?.checked()?).reduced_by(op)
}

impl Group {
    fn new(group: dist_runtime::Group, world: Option<World>, local_rank: usize) -> Self {
        let (timeout, name, members) =
            (group.timeout(), group.name().into(), group.members().into());
        let (rank, size, (starting, is_occupied)) =
            (group.rank(), group.size(), Default::default());
        let (open, owner) = (Mutex::new(Some((group, world))), Owner::current());
        let shared = Arc::new(Shared { open, owner, starting, is_occupied });
        Self { shared, timeout, name, rank, size, local_rank, members }
    }

    pub(crate) fn of_world(world: World) -> Self {
        Self::new(world.group().clone(), Some(world.clone()), world.job().local_rank())
    }

    pub(crate) fn world(&self) -> PyResult<World> {
        let world = lock(&self.shared.open).as_ref().and_then(|(_, world)| world.clone());
        world.ok_or_else(|| raise(invalid("give the open group that init returned")))
    }

    /// For one call, which is recorded with the Python line that it comes from.
    pub(crate) fn handle(&self, py: Python<'_>) -> PyResult<dist_runtime::Group> {
        self.shared.owner.check().map_err(raise)?;
        let site = site::of_caller(py);
        let group = lock(&self.shared.open).as_ref().map(|(group, _)| group.at(site));
        let group =
            group.ok_or_else(|| raise(invalid(format!("group {} is closed", self.name))))?;
        Ok(if group.timeout() == self.timeout { group } else { group.with_timeout(self.timeout) })
    }

    fn child(
        &self,
        py: Python<'_>,
        form: impl FnOnce(&dist_runtime::Group) -> Result<dist_runtime::Group> + Send + 'static,
    ) -> PyResult<Self> {
        let group = self.handle(py)?;
        Ok(Self::new(interruptibly(py, move || form(&group))?, None, self.local_rank))
    }
}

#[pymethods]
impl Group {
    #[getter]
    fn members(&self) -> &[usize] {
        &self.members
    }

    fn with_timeout(&self, seconds: f64) -> PyResult<Self> {
        let (shared, name, members) =
            (self.shared.clone(), self.name.clone(), self.members.clone());
        Ok(Self { shared, timeout: duration(seconds)?, name, members, ..*self })
    }

    fn subgroup(&self, py: Python<'_>, name: String, ranks: Vec<usize>) -> PyResult<Self> {
        self.child(py, move |group| group.subgroup(&name, &ranks))
    }

    #[pyo3(signature = (name, colour, key = 0))]
    fn split(&self, py: Python<'_>, name: String, colour: u64, key: i64) -> PyResult<Self> {
        self.child(py, move |group| group.split(&name, colour, key))
    }

    fn abort(&self, py: Python<'_>, reason: &str) {
        if let Ok(group) = self.handle(py) {
            py.detach(|| group.abort(reason));
        }
    }

    fn close(&self, py: Python<'_>) {
        let open = lock(&self.shared.open).take();
        py.detach(|| drop(open));
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: Object<'_, '_>) {
        self.close(py);
    }

    fn __repr__(&self) -> String {
        format!("Group({}: rank {} of {})", self.name, self.rank, self.size)
    }

    /// For arguments that the PyTorch backend finds wrong.
    fn _refuse(&self, py: Python<'_>, operation: &str, why: &str) -> PyResult<Returned> {
        let kind = operation.parse().map_err(raise)?;
        self.submit(py, request(kind, true, || Err(invalid(why))), |_| Call::barrier())
    }

    #[pyo3(signature = (*, async_op = false))]
    fn barrier(&self, py: Python<'_>, async_op: bool) -> PyResult<Returned> {
        let request = request(OpKind::Barrier, async_op, || Ok(Arguments::new(None, None)));
        self.submit(py, request, |_| Call::barrier())
    }

    #[pyo3(signature = (array, op = "sum", *, label = None, async_op = false))]
    fn all_reduce(
        &self,
        array: Object<'_, '_>,
        op: &str,
        label: Option<LabelArgument>,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request =
            Request { label, ..request(OpKind::AllReduce, async_op, || reduction(array, op)) };
        self.submit(array.py(), request, |it| Call::all_reduce(it.output.write(), it.op))
    }

    #[pyo3(signature = (array, root, op = "sum", *, async_op = false))]
    fn reduce(
        &self,
        array: Object<'_, '_>,
        root: usize,
        op: &str,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::Reduce, async_op, || reduction(array, op));
        self.submit(array.py(), request, |it| Call::reduce(it.output.write(), it.op, root))
    }

    #[pyo3(signature = (array, root, *, label = None, async_op = false))]
    fn broadcast(
        &self,
        array: Object<'_, '_>,
        root: usize,
        label: Option<LabelArgument>,
        async_op: bool,
    ) -> PyResult<Returned> {
        // The root's is only read.
        let take = if root == self.rank { Array::source } else { Array::target };
        let request =
            request(OpKind::Broadcast, async_op, || take(array, "array").map(Arguments::in_place));
        self.submit(array.py(), Request { label, ..request }, |it| {
            Call::broadcast(it.output.write(), root)
        })
    }

    #[pyo3(signature = (input, output, counts = None, *, label = None, async_op = false))]
    fn all_gather(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        counts: Counts,
        label: Option<LabelArgument>,
        async_op: bool,
    ) -> PyResult<Returned> {
        let mut in_place = false;
        let request = request(OpKind::AllGather, async_op, || {
            let (part, whole) = pair(input, output)?;
            in_place = counts.is_none() && part.is_part_of(&whole, self.rank, self.size);
            Ok(Arguments::new((!in_place).then_some(part), Some(whole)).with_counts([None, counts]))
        });
        self.submit(input.py(), Request { label, ..request }, |it| match &it.counts[1] {
            Some(counts) => Call::all_gather_uneven(it.input.read(), it.output.write(), counts),
            None if in_place => Call::all_gather_in_place(it.output.write()),
            None => Call::all_gather(it.input.read(), it.output.write()),
        })
    }

    #[pyo3(signature = (input, output, op = "sum", counts = None, *, label = None, async_op = false))]
    fn reduce_scatter(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        op: &str,
        counts: Counts,
        label: Option<LabelArgument>,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::ReduceScatter, async_op, || {
            let (whole, part) = pair(input, output)?;
            Arguments::new(Some(whole), Some(part)).with_counts([counts, None]).reduced_by(op)
        });
        self.submit(input.py(), Request { label, ..request }, |it| match &it.counts[0] {
            Some(counts) => {
                Call::reduce_scatter_uneven(it.input.read(), it.output.write(), counts, it.op)
            }
            None => Call::reduce_scatter(it.input.read(), it.output.write(), it.op),
        })
    }

    #[pyo3(signature = (input, output, root, *, async_op = false))]
    fn gather(
        &self,
        input: Object<'_, '_>,
        output: Option<Object<'_, '_>>,
        root: usize,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::Gather, async_op, || {
            let whole = output.filter(|_| root == self.rank).map(|it| Array::target(it, "output"));
            Ok(Arguments::new(Some(Array::source(input, "input")?), whole.transpose()?))
        });
        self.submit(input.py(), request, |it| {
            Call::gather(it.input.read(), it.output.write(), root)
        })
    }

    #[pyo3(signature = (input, output, root, *, async_op = false))]
    fn scatter(
        &self,
        input: Option<Object<'_, '_>>,
        output: Object<'_, '_>,
        root: usize,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::Scatter, async_op, || {
            let whole = input.filter(|_| root == self.rank).map(|it| Array::source(it, "input"));
            Ok(Arguments::new(whole.transpose()?, Some(Array::target(output, "output")?)))
        });
        self.submit(output.py(), request, |it| {
            Call::scatter(it.input.read(), it.output.write(), root)
        })
    }

    #[pyo3(signature = (input, output, input_counts = None, output_counts = None, *, async_op = false))]
    fn all_to_all(
        &self,
        input: Object<'_, '_>,
        output: Object<'_, '_>,
        input_counts: Counts,
        output_counts: Counts,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::AllToAll, async_op, || {
            if input_counts.is_some() != output_counts.is_some() {
                return Err(invalid("give both input_counts and output_counts, or neither"));
            }
            let (input, output) = pair(input, output)?;
            Ok(Arguments::new(Some(input), Some(output)).with_counts([input_counts, output_counts]))
        });
        self.submit(input.py(), request, |it| match &it.counts {
            [Some(sent), Some(received)] => {
                Call::all_to_all_uneven(it.input.read(), sent, it.output.write(), received)
            }
            _ => Call::all_to_all(it.input.read(), it.output.write()),
        })
    }

    #[pyo3(signature = (array, to, tag = 0, *, async_op = false))]
    fn send(
        &self,
        array: Object<'_, '_>,
        to: usize,
        tag: u32,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::Send, async_op, || {
            Ok(Arguments::new(Some(Array::source(array, "array")?), None))
        });
        self.submit(array.py(), request, |it| Call::send(it.input.read(), to, tag))
    }

    #[pyo3(signature = (array, source, tag = 0, *, async_op = false))]
    fn recv(
        &self,
        array: Object<'_, '_>,
        source: usize,
        tag: u32,
        async_op: bool,
    ) -> PyResult<Returned> {
        let request = request(OpKind::Recv, async_op, || {
            Array::target(array, "array").map(Arguments::in_place)
        });
        self.submit(array.py(), request, |it| Call::recv(it.output.write(), source, tag))
    }

    #[pyo3(signature = (array, tag = 0, *, async_op = false))]
    fn recv_any(&self, array: Object<'_, '_>, tag: u32, async_op: bool) -> PyResult<Returned> {
        let request = request(OpKind::Recv, async_op, || {
            Array::target(array, "array").map(Arguments::in_place)
        });
        self.submit(array.py(), request, |it| {
            Call::recv_up_to(it.output.write(), None, tag, it.envelope.insert(Envelope::default()))
        })
    }
}
