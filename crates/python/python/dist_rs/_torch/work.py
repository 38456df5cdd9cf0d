"""Our started calls as one of PyTorch's."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import Error
from .. import Work as Call
from .completer import Completer, must_not_wait
from .staging import Outputs, Staged


class Context:
    """What the calls of one process group share."""

    def __init__(self, members: list[int], is_renumbered: bool) -> None:
        """`members` are PyTorch's global ranks, which errors do not know if it `is_renumbered`."""
        self.members, self._is_renumbered = members, is_renumbered
        self.staged = Staged()
        self._completer: Completer | None = None

    def completer(self) -> Completer:
        if self._completer is None:
            self._completer = Completer()
            weakref.finalize(self, self._completer.stop)
        return self._completer

    def explain(self, error: Error) -> Error:
        if not self._is_renumbered or error.peer is None:
            return error
        peer = self.members[error.peer]
        note = f"ranks are counted within the group, and its rank {error.peer} is global rank {peer}"
        return Error(f"{error}\n  {note}", error.kind, peer)


class Work(dist.Work):
    def __init__(
        self,
        calls: list[Call],
        results: list[Tensor],
        outputs: Outputs,
        context: Context,
        is_message: bool = False,
    ) -> None:
        super().__init__()
        self._calls, self._results, self._outputs = calls, results, outputs
        self._context, self._is_message = context, is_message
        self._recorded: threading.Event | None = None
        self.sender = -1

    def _wait_for_calls(self, seconds: float | None = None) -> None:
        for call in self._calls:
            try:
                received = call.wait(seconds)
            except Error as error:
                raise self._context.explain(error) from None
            if received:
                self.sender, count = received
                if count != (room := self._results[0].numel()):
                    peer = self._context.members[self.sender]
                    raise Error(f"rank {peer} sent {count} elements to a tensor of {room}", "Mismatch", peer)

    def finish(self, seconds: float | None = None) -> list[Tensor]:
        self._wait_for_calls(seconds)
        if self._context.staged:
            self._context.staged.copy_ended()
        self._outputs.copy()
        return self._results

    def _when_done(self, complete: Callable[[], object]) -> None:
        if must_not_wait():
            complete()
        elif self._is_message:
            # Messages end in any order.
            completer = Completer()
            completer.add(self._wait_for_calls, complete)
            completer.stop()
        else:
            self._context.completer().add(self._wait_for_calls, complete)

    def record(self, span: object) -> None:
        """Ends a span of the profiler when the calls end, and before a wait returns."""
        recorded = self._recorded = threading.Event()

        def end() -> None:
            torch.autograd._record_function_with_args_exit(span)  # type: ignore[arg-type]
            recorded.set()

        self._when_done(end)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        self.finish(timeout.total_seconds() if timeout > timedelta() else None)
        if self._recorded and not must_not_wait():
            self._recorded.wait()
        return True

    def is_completed(self) -> bool:
        if not all(call.is_done() for call in self._calls):
            return False
        with suppress(Error):
            self.finish()
        return True

    def result(self) -> list[Tensor]:
        return self.finish()

    def source_rank(self) -> int:
        return self.sender

    def get_future(self) -> Future[list[Tensor]]:
        ended: Future[None] = Future()
        # Only an exception from a callback is an error to C++ code, such as DDP's reducer.
        future = ended.then(lambda _: self.finish())
        # Even if the calls have ended, so that this one's callbacks follow those of earlier calls.
        self._when_done(lambda: ended.set_result(None))
        return future
