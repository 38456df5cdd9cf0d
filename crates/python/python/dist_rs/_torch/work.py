"""Our started calls as one of PyTorch's."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .. import Error
from .. import Work as Call
from .completer import Completer
from .staging import Outputs

_order = threading.Lock()


class Staged(deque[tuple[list[Call], Outputs]]):
    """Collectives that have results to copy. A program may wait only for a later one."""

    def copy_ended(self) -> None:
        with _order:
            while self and all(call.is_done() for call in self[0][0]):
                calls, outputs = self.popleft()
                # Its own wait raises that.
                with suppress(Error):
                    for call in calls:
                        call.wait()
                    outputs.copy()


class Work(dist.Work):
    def __init__(
        self,
        calls: list[Call],
        results: list[Tensor],
        outputs: Outputs,
        completer: Callable[[], Completer] | None,
        staged: Staged,
    ) -> None:
        """With no `completer` the calls are messages, which may end in any order."""
        super().__init__()
        self._calls, self._results, self._outputs, self._completer = calls, results, outputs, completer
        self._staged = staged
        self._recorded: threading.Event | None = None
        self.sender = -1

    def _wait_for_calls(self, seconds: float | None = None) -> None:
        for call in self._calls:
            if received := call.wait(seconds):
                self.sender, count = received
                if count != (room := self._results[0].numel()):
                    message = f"rank {self.sender} of the group sent {count} elements to a tensor of {room}"
                    raise Error(message, "Mismatch", self.sender)

    def finish(self, seconds: float | None = None) -> list[Tensor]:
        self._wait_for_calls(seconds)
        if self._staged:
            self._staged.copy_ended()
        if self._outputs.copies:
            with _order:
                self._outputs.copy()
        return self._results

    def _when_done(self, complete: Callable[[], object]) -> None:
        if self._completer is None:
            completer = Completer()
            completer.add(self._wait_for_calls, complete)
            completer.stop()
        elif isinstance(threading.current_thread(), Completer):
            # A callback may wait for this, and would then hold up the thread that completes it.
            complete()
        else:
            self._completer().add(self._wait_for_calls, complete)

    def record(self, span: object) -> None:
        """Ends a span of the profiler when the calls end, and before a wait returns."""
        recorded = self._recorded = threading.Event()

        def end() -> None:
            torch.autograd._record_function_with_args_exit(span)  # type: ignore[arg-type]
            recorded.set()

        self._when_done(end)

    def wait(self, timeout: timedelta = timedelta()) -> bool:
        self.finish(timeout.total_seconds() if timeout > timedelta() else None)
        if self._recorded and not isinstance(threading.current_thread(), Completer):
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
