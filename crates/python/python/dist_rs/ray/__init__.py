"""Ranks that Ray starts, and groups of actors that it has started."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray

from ._job import run

__all__ = ["create_group", "register", "run"]


def register() -> None:
    """Makes "DIST" a backend of ray.util.collective in this process."""
    # Not at the top: that module imports PyTorch, which would delay each rank of `run` by seconds.
    from ray.util.collective.backend_registry import register_collective_backend

    from ._collective import NAME, Backend

    # That is how Ray says that it has been done.
    with suppress(ValueError):
        register_collective_backend(NAME, Backend)


def create_group(actors: Sequence[Any], name: str = "default") -> None:
    """Makes running actors the ranks of a group, in this order, with no change to their class."""

    def join(_actor: object, rank: int, size: int) -> None:
        from ray.util.collective import init_collective_group

        register()
        init_collective_group(size, rank, "DIST", name)  # type: ignore[arg-type]

    ray.get([actor.__ray_call__.remote(join, rank, len(actors)) for rank, actor in enumerate(actors)])
