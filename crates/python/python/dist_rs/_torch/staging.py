"""Contiguous stand-ins for tensors that a call cannot use where they lie."""

from collections.abc import Sequence

import torch
from torch import Tensor


def source(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.data.resolve_conj().resolve_neg().contiguous()


def joined(tensors: Sequence[Tensor]) -> Tensor:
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
        # As under Gloo, autograd sees no write, and inference tensors can be written.
        with torch.inference_mode():
            for tensor, staged in self.copies:
                target, values = tensor.data, staged.view(tensor.shape)
                # An expanded dimension has one element, and PyTorch refuses to write it twice.
                for dimension, stride in enumerate(target.stride()):
                    if stride == 0 and target.size(dimension) > 1:
                        target, values = target.narrow(dimension, 0, 1), values.narrow(dimension, 0, 1)
                target.copy_(values)
        self.copies.clear()
