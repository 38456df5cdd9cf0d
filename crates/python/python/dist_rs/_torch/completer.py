"""Threads that complete futures, since PyTorch runs their callbacks on whoever does."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from .. import Error

# How long exit waits for a callback.
_EXIT_SECONDS = 10
_running: set["Completer"] = set()


class Completer(threading.Thread):
    """It keeps the order of its calls, because their callbacks may make collectives."""

    def __init__(self) -> None:
        super().__init__(name="dist-completer", daemon=True)
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], Callable[[], object]] | None] = (
            queue.SimpleQueue()
        )
        self.in_torch = threading.Lock()
        _running.add(self)
        self.start()

    def add(self, wait: Callable[[], object], complete: Callable[[], object]) -> None:
        self._tasks.put((wait, complete))

    def stop(self) -> None:
        self._tasks.put(None)

    def run(self) -> None:
        while task := self._tasks.get():
            with suppress(Error):
                task[0]()
            with self.in_torch:
                task[1]()
                del task
        _running.discard(self)


@atexit.register
def _keep_out_of_torch() -> None:
    """A daemon thread that is in PyTorch's C++ when Python shuts down aborts the process."""
    for completer in list(_running):
        completer.in_torch.acquire(timeout=_EXIT_SECONDS)


os.register_at_fork(after_in_child=_running.clear)
