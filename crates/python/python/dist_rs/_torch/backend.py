"""PyTorch's operations on CPU tensors, each as calls of one of our groups."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import _profiler_enabled

from .. import Error, Group
from .. import Work as Call
from .staging import Outputs, counts, joined, source, uneven_counts
from .work import Context, Work

_OPS: dict[int, Any] = {
    int(getattr(dist.ReduceOp, theirs)): ours
    for theirs, ours in {
        "SUM": "sum",
        "AVG": "avg",
        "PRODUCT": "product",
        "MIN": "min",
        "MAX": "max",
        "BAND": "and",
        "BOR": "or",
        "BXOR": "xor",
    }.items()
}
_NO_TIME = timedelta()
# PyTorch's tags are signed.
_TAG = 0xFFFF_FFFF

Tensors = list[Tensor]


def _operation(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def run(backend: "Backend", *arguments: Any) -> Any:
        if backend._staged:
            backend._staged.copy_those_for(arguments)
        try:
            return method(backend, *arguments)
        except Error as error:
            raise backend._context.explain(error) from None

    return run


class Backend(dist.BackendBase):
    def __init__(self, group: Group, context: Context, name: Any, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        self.group, self.is_open, self._name = group, True, name
        self._options = dist.BackendBase.Options("dist", timeout)
        self._context, self._staged = context, context.staged
        self._sequence = 0
        self.set_timeout(timeout)

    def getBackendName(self) -> str:
        return "dist"

    @property
    def options(self) -> dist.BackendBase.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self.group = self.group.with_timeout(timeout.total_seconds())

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence

    def abort(self) -> None:
        self.group.abort("its process group was aborted")
        self.shutdown()

    def shutdown(self) -> None:
        self.is_open = False
        self.group.close()

    def _on(self, options: Any) -> Group:
        """The handle for the next collective."""
        self._sequence += 1
        timeout = options.timeout
        return self.group if timeout <= _NO_TIME else self.group.with_timeout(timeout.total_seconds())

    def _op(self, operation: str, options: Any) -> Any:
        op = options.reduceOp.op
        return _OPS.get(int(op)) or self.group._refuse(
            operation, f"dist has no {op.name}; scale, and use SUM"
        )

    def _only(self, operation: str, items: Sequence[Any]) -> Any:
        if len(items) != 1:
            self.group._refuse(operation, f"dist takes one tensor for each rank, and got {len(items)}")
        return items[0]

    def _check_list(self, operation: str, tensors: Tensors, like: Tensor, equal: bool = False) -> Tensors:
        if len(tensors) != self.group.size:
            self.group._refuse(operation, f"the list has {len(tensors)} tensors for {self.group.size} ranks")
        if equal and any(tensor.numel() != like.numel() for tensor in tensors):
            self.group._refuse(
                operation, f"the list's tensors have {counts(tensors)} elements, not {like.numel()}"
            )
        return self._check_dtypes(operation, tensors, like)

    def _check_dtypes(self, operation: str, tensors: Tensors, like: Tensor) -> Tensors:
        for tensor in tensors:
            if tensor.dtype != like.dtype or tensor.is_sparse:
                self.group._refuse(operation, f"a list of dense {like.dtype} holds a {tensor.type()}")
        return tensors

    def _record(self, name: str, work: Work, inputs: Tensors) -> None:
        backend = dist.get_backend(dist.distributed_c10d._resolve_process_group(self._name))
        title = f"{'dist' if ':' in backend else backend}:{name}"
        work.record(torch.autograd._record_function_with_args_enter(title, *inputs))

    def _started(
        self, name: str, options: Any, calls: list[Call], inputs: Tensors, results: Tensors, outputs: Outputs
    ) -> Work:
        work = Work(calls, results, outputs, self._context)
        if _profiler_enabled():
            self._record(name, work, inputs)
        if not options.asyncOp:
            self._block(calls)
            work.wait()
        elif outputs.copies:
            self._staged.append((calls, outputs))
        return work

    def _block(self, calls: list[Call]) -> None:
        try:
            for call in calls:
                call.wait()
        except BaseException:
            # After Ctrl-C the caller has its tensors back, and no handle on the call.
            self.group.abort("a signal interrupted its call")
            for call in calls:
                with suppress(Error):
                    call.wait()
            raise

    def _message(self, name: str, call: Call, tensors: Tensors, outputs: Outputs) -> Work:
        work = Work([call], tensors, outputs, self._context, is_message=True)
        if _profiler_enabled():
            self._record(name, work, tensors)
        return work

    @_operation
    def allreduce(self, tensors: Tensors, options: Any) -> Work | None:
        tensor, op, outputs = self._only("all_reduce", tensors), self._op("all_reduce", options), Outputs()
        if tensor.is_sparse:
            return self._sum_sparse(tensor, options)
        array = outputs.target(tensor)
        # Making a `Work` takes longer than a small call does.
        if not (options.asyncOp or outputs.copies or self._staged or _profiler_enabled()):
            return self._on(options).all_reduce(array, op)
        call = self._on(options).all_reduce(array, op, async_op=True)
        return self._started("all_reduce", options, [call], tensors, tensors, outputs)

    @_operation
    def allreduce_sparse(self, tensors: Tensors, options: Any) -> Work:
        return self._sum_sparse(self._only("all_reduce", tensors), options)

    def _sum_sparse(self, tensor: Tensor, options: Any) -> Work:
        """It blocks, since each step needs the last one's result."""
        tensors, group = [tensor], self._on(options)
        if self._op("all_reduce", options) != "sum":
            group._refuse("all_reduce", "sparse tensors can only be summed")
        mine, sizes = tensor.detach().coalesce(), torch.empty(group.size, dtype=torch.int64, device="cpu")
        layout = f"{tuple(mine.shape)} {mine.sparse_dim()}"
        group.all_gather(torch.tensor([mine._nnz()], device="cpu"), sizes, label=layout)
        gathered = []
        for rows in mine.indices().t(), mine.values():
            gathered.append(rows.new_empty(int(sizes.sum()), *rows.shape[1:]))
            group.all_gather(source(rows), gathered[-1], (sizes * rows.shape[1:].numel()).tolist())
        total = torch.sparse_coo_tensor(gathered[0].t(), gathered[1], mine.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return self._started("sparse_all_reduce", options, [], tensors, tensors, Outputs())

    @_operation
    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Work:
        op, outputs = self._op("all_reduce", options), Outputs()
        whole = outputs.parts(tensors, joined(self._check_dtypes("all_reduce", tensors, tensors[0])))
        call = self._on(options).all_reduce(whole, op, label=str(counts(tensors)), async_op=True)
        return self._started("all_reduce", options, [call], tensors, tensors, outputs)

    @_operation
    def reduce(self, tensors: Tensors, options: Any) -> Work:
        tensor, op, outputs = self._only("reduce", tensors), self._op("reduce", options), Outputs()
        call = self._on(options).reduce(outputs.target(tensor), options.rootRank, op, async_op=True)
        return self._started("reduce", options, [call], tensors, tensors, outputs)

    @_operation
    def broadcast(self, tensors: Tensors, options: Any) -> Work:
        tensor, outputs = self._only("broadcast", tensors), Outputs()
        call = self._on(options).broadcast(outputs.target(tensor), options.rootRank, async_op=True)
        return self._started("broadcast", options, [call], tensors, tensors, outputs)

    @_operation
    def allgather(self, lists: list[Tensors], tensors: Tensors, options: Any) -> Work:
        tensor, outputs = self._only("all_gather", tensors), Outputs()
        parts = self._check_list("all_gather", self._only("all_gather", lists), tensor)
        call = self._on(options).all_gather(
            source(tensor), outputs.parts(parts), uneven_counts(parts), async_op=True
        )
        return self._started("all_gather", options, [call], tensors, parts, outputs)

    @_operation
    def allgather_coalesced(self, lists: list[Tensors], tensors: Tensors, options: Any) -> Work:
        sizes, outputs = counts(tensors), Outputs()
        if [counts(parts) for parts in lists] != [sizes] * self.group.size:
            self.group._refuse("all_gather", f"each rank needs a list of outputs with {sizes} elements")
        parts = [part for parts in lists for part in parts]
        self._check_dtypes("all_gather", parts + tensors, tensors[0])
        call = self._on(options).all_gather(
            joined(tensors), outputs.parts(parts), label=str(sizes), async_op=True
        )
        return self._started("all_gather", options, [call], tensors, parts, outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], options)

    @_operation
    def all_gather_single_coalesced(self, wholes: Tensors, parts: Tensors, options: Any) -> Work:
        group, outputs = self._on(options), Outputs()
        pairs = zip(parts, wholes, strict=True)
        calls = [
            group.all_gather(source(part), outputs.target(whole), async_op=True) for part, whole in pairs
        ]
        return self._started("all_gather", options, calls, parts, wholes, outputs)

    @_operation
    def reduce_scatter(self, tensors: Tensors, lists: list[Tensors], options: Any) -> Work:
        tensor, op, outputs = (
            self._only("reduce_scatter", tensors),
            self._op("reduce_scatter", options),
            Outputs(),
        )
        parts = self._check_list("reduce_scatter", self._only("reduce_scatter", lists), tensor)
        call = self._on(options).reduce_scatter(
            joined(parts), outputs.target(tensor), op, uneven_counts(parts), async_op=True
        )
        return self._started("reduce_scatter", options, [call], parts, tensors, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    @_operation
    def reduce_scatter_single_coalesced(self, parts: Tensors, wholes: Tensors, options: Any) -> Work:
        group, op, outputs = self._on(options), self._op("reduce_scatter", options), Outputs()
        pairs = zip(wholes, parts, strict=True)
        calls = [
            group.reduce_scatter(source(whole), outputs.target(part), op, async_op=True)
            for whole, part in pairs
        ]
        return self._started("reduce_scatter", options, calls, wholes, parts, outputs)

    @_operation
    def gather(self, lists: list[Tensors], tensors: Tensors, options: Any) -> Work:
        tensor, root, outputs = self._only("gather", tensors), options.rootRank, Outputs()
        parts = (
            self._check_list("gather", self._only("gather", lists), tensor, True)
            if root == self.group.rank
            else []
        )
        call = self._on(options).gather(
            source(tensor), outputs.parts(parts) if parts else None, root, async_op=True
        )
        return self._started("gather", options, [call], tensors, parts, outputs)

    @_operation
    def gather_single(self, output: Tensor, input: Tensor, options: Any) -> Work:
        outputs = Outputs()
        call = self._on(options).gather(
            source(input), outputs.target(output), options.rootRank, async_op=True
        )
        return self._started("gather", options, [call], [input], [output], outputs)

    @_operation
    def scatter(self, tensors: Tensors, lists: list[Tensors], options: Any) -> Work:
        tensor, root, outputs = self._only("scatter", tensors), options.rootRank, Outputs()
        parts = (
            self._check_list("scatter", self._only("scatter", lists), tensor, True)
            if root == self.group.rank
            else []
        )
        call = self._on(options).scatter(
            joined(parts) if parts else None, outputs.target(tensor), root, async_op=True
        )
        return self._started("scatter", options, [call], parts, tensors, outputs)

    @_operation
    def alltoall(self, received: Tensors, sent: Tensors, options: Any) -> Work:
        outputs = Outputs()
        for tensors in sent, received:
            self._check_list("all_to_all", tensors, sent[0])
        call = self._on(options).all_to_all(
            joined(sent), outputs.parts(received), counts(sent), counts(received), async_op=True
        )
        return self._started("all_to_all", options, [call], sent, received, outputs)

    @_operation
    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], options: Any
    ) -> Work:
        outputs = Outputs()
        # One rank may give split sizes and another none, and their calls must still match.
        sizes = self._split(input, sent), self._split(output, received)
        call = self._on(options).all_to_all(source(input), outputs.target(output), *sizes, async_op=True)
        return self._started("all_to_all", options, [call], [input], [output], outputs)

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        total, size = len(tensor) if tensor.dim() else 1, self.group.size
        rows = rows or [total // size] * size
        if sum(rows) != total or min(rows) < 0:
            self.group._refuse("all_to_all", f"the {total} rows of a tensor cannot be split as {rows}")
        return [count * tensor.shape[1:].numel() for count in rows]

    @_operation
    def barrier(self, options: Any) -> Work:
        return self._started(
            "barrier", options, [self._on(options).barrier(async_op=True)], [], [], Outputs()
        )

    @_operation
    def monitored_barrier(self, options: Any, wait_all_ranks: bool) -> None:
        """Every barrier of ours names all the ranks that are absent."""
        timeout = options.timeout
        (self.group if timeout < _NO_TIME else self.group.with_timeout(timeout.total_seconds())).barrier()
        self._staged.copy_ended()

    @_operation
    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        call = self.group.send(source(self._only("send", tensors)), to, tag & _TAG, async_op=True)
        return self._message("send", call, tensors, Outputs())

    @_operation
    def recv(self, tensors: Tensors, sender: int, tag: int) -> Work:
        outputs = Outputs()
        call = self.group.recv(outputs.target(self._only("recv", tensors)), sender, tag & _TAG, async_op=True)
        work = self._message("recv", call, tensors, outputs)
        work.sender = sender
        return work

    @_operation
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        outputs = Outputs()
        call = self.group.recv_any(outputs.target(self._only("recv", tensors)), tag & _TAG, async_op=True)
        return self._message("recvAnySource", call, tensors, outputs)
