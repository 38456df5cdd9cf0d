"""Contiguous stand-ins for tensors that a call cannot use where they lie."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .. import Error
from .. import Work as Call

# Whoever finds a call's results copied must find them whole.
_copying = threading.RLock()


def source(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.data.resolve_conj().resolve_neg().contiguous()


def joined(tensors: Sequence[Tensor]) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return source(torch.cat([tensor.data.reshape(-1) for tensor in tensors]))


def counts(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def uneven_counts(tensors: Sequence[Tensor]) -> list[int] | None:
    """None if all are equal, so that the call matches one on a single tensor."""
    return sizes if len(set(sizes := counts(tensors))) > 1 else None


class Outputs:
    """The copies that give a call's results to the caller's tensors."""

    __slots__ = ("copies",)

    def __init__(self) -> None:
        self.copies: list[tuple[Tensor, Tensor]] = []

    def target(self, tensor: Tensor) -> Tensor:
        """It starts with the tensor's values."""
        staged = source(tensor)
        if staged is not tensor:
            self.copies.append((tensor, staged))
        return staged

    def parts(self, tensors: Sequence[Tensor], whole: Tensor | None = None) -> Tensor:
        """One buffer whose consecutive parts go to the tensors."""
        sizes = counts(tensors)
        if whole is None:
            whole = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
        self.copies += zip(tensors, whole.split(sizes))
        return whole

    def copy(self) -> None:
        if not self.copies:
            return
        # As under Gloo, autograd sees no write, and inference tensors can be written.
        with _copying, torch.inference_mode():
            for tensor, staged in self.copies:
                target, values = tensor.data, staged.view(tensor.shape)
                # An expanded dimension has one element, and PyTorch refuses to write it twice.
                for dimension, stride in enumerate(target.stride()):
                    if stride == 0 and target.size(dimension) > 1:
                        target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
                target.copy_(values)
            self.copies.clear()


class Staged(deque[tuple[list[Call], Outputs]]):
    """Started collectives that have results to copy. A program may wait only for a later one."""

    def copy_ended(self) -> None:
        with _copying:
            while self and all(call.is_done() for call in self[0][0]):
                _copy(*self.popleft())

    def copy_those_for(self, arguments: Sequence[object]) -> None:
        """Waits for those that would write a tensor among a new call's `arguments` too late."""
        self.copy_ended()
        used = list(_spans(arguments))
        for calls, outputs in list(self):
            written = _spans([tensor for tensor, _ in outputs.copies])
            if any(max(it.start, to.start) < min(it.stop, to.stop) for it in written for to in used):
                _copy(calls, outputs)


def _copy(calls: list[Call], outputs: Outputs) -> None:
    # Its own wait raises that.
    with suppress(Error):
        for call in calls:
            call.wait()
        outputs.copy()


def _spans(items: Sequence[object]) -> Iterator[range]:
    """The addresses of each tensor, in lists of any depth."""
    for item in items:
        if isinstance(item, list):
            yield from _spans(item)
        elif isinstance(item, Tensor) and not item.is_sparse and item.numel():
            last = sum((size - 1) * stride for size, stride in zip(item.shape, item.stride()))
            yield range(item.data_ptr(), item.data_ptr() + (last + 1) * item.element_size())
