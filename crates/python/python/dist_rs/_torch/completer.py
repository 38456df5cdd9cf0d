"""Threads that complete futures, since PyTorch runs their callbacks on whoever does."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from .. import Error

# A callback that takes longer may be waiting for a later future.
_TURN_SECONDS = 1
_EXIT_SECONDS = 10
_threads: set["_Thread"] = set()
_is_exiting = threading.Event()

Action = Callable[[], object]


def must_not_wait() -> bool:
    """Whether a task that this thread adds might never be run, or not while it waits."""
    return _is_exiting.is_set() or isinstance(threading.current_thread(), _Thread)


class Completer:
    """It keeps the order of its tasks, because their callbacks may make collectives."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[Action, Action] | None] = queue.SimpleQueue()
        self.taking = threading.Lock()
        self.last_has_ended = threading.Event()
        self.last_has_ended.set()
        self.idle: set[_Thread] = set()
        _Thread(self)

    def add(self, wait: Action, complete: Action) -> None:
        self.tasks.put((wait, complete))

    def stop(self) -> None:
        self.tasks.put(None)


class _Thread(threading.Thread):
    """While one runs a callback, another waits for the next task."""

    def __init__(self, completer: Completer) -> None:
        super().__init__(name="dist-completer", daemon=True)
        self._completer, self.in_torch = completer, threading.Lock()
        _threads.add(self)
        completer.idle.add(self)
        self.start()

    def run(self) -> None:
        shared = self._completer
        while True:
            shared.idle.add(self)
            with shared.taking:
                if not (task := shared.tasks.get()):
                    break
                with suppress(Error):
                    task[0]()
                shared.last_has_ended.wait(_TURN_SECONDS)
                has_ended = shared.last_has_ended = threading.Event()
                shared.idle.discard(self)
                if not shared.idle and not _is_exiting.is_set():
                    _Thread(shared)
            with self.in_torch:
                task[1]()
                del task
            has_ended.set()
        shared.stop()
        _threads.discard(self)


@atexit.register
def _keep_out_of_torch() -> None:
    """A daemon thread that is in PyTorch's C++ when Python shuts down aborts the process."""
    _is_exiting.set()
    for thread in list(_threads):
        thread.in_torch.acquire(timeout=_EXIT_SECONDS)


os.register_at_fork(after_in_child=_threads.clear)
