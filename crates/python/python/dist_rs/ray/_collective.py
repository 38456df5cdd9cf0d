"""The backend "DIST" of ray.util.collective."""

import secrets
import time
from typing import Any

import numpy
import ray
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from .. import Error, Group, _native, init

NAME = "DIST"
# How long a rank waits for rank 0 to say where the group meets.
_PATIENCE = 1800


class _Notice:
    """Where a group meets. Unlike a key in Ray's store, it cannot outlast the rank 0 that made it."""

    def __init__(self, settings: dict[str, str]) -> None:
        self._settings = settings

    def read(self) -> dict[str, str]:
        return self._settings


def _connect(size: int, rank: int, name: str) -> Group:
    title, deadline = f"dist group {name}", time.monotonic() + _PATIENCE
    if rank == 0:
        host = ray.util.get_node_ip_address()
        method = f"tcp://{f'[{host}]' if ':' in host else host}:{_native.free_port(None)}"
        settings = {"init_method": method, "token": secrets.token_hex(16), "job_id": title, "backend": "cpu"}
        notice: Any = ray.remote(_Notice).options(name=title, num_cpus=0).remote(settings)
        try:
            return init(rank=0, world_size=size, **settings)
        finally:
            ray.kill(notice)
    while time.monotonic() < deadline:
        try:
            read: Any = ray.get(ray.get_actor(title).read.remote())
        except (ValueError, ray.exceptions.RayActorError):
            time.sleep(0.05)
        else:
            return init(rank=rank, world_size=size, **read)
    raise Error(f"rank 0 of group {name} did not join within {_PATIENCE} s", "Timeout", 0)


def _op(options: Any) -> Any:
    return options.reduceOp.name.lower()


class Backend(BaseGroup):
    """Ray passes each argument in a list of one."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        self._group = _connect(world_size, rank, group_name)

    @classmethod
    def backend(cls) -> str:
        return NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self._group.close()

    def barrier(self, options: Any = None) -> None:
        self._group.barrier()

    def allreduce(self, tensors: list[Any], options: Any = None) -> None:
        self._group.all_reduce(tensors[0], _op(options) if options else "sum")

    def reduce(self, tensors: list[Any], options: Any = None) -> None:
        self._group.reduce(tensors[0], options.root_rank, _op(options))

    def broadcast(self, tensors: list[Any], options: Any = None) -> None:
        self._group.broadcast(tensors[0], options.root_rank)

    def allgather(self, lists: list[list[Any]], tensors: list[Any], options: Any = None) -> None:
        whole = _stack([tensors[0]] * self.world_size)
        self._group.all_gather(whole[self.rank : self.rank + 1], whole)
        for part, values in zip(lists[0], whole, strict=True):
            part[...] = values

    def reducescatter(self, tensors: list[Any], lists: list[list[Any]], options: Any = None) -> None:
        self._group.reduce_scatter(_stack(lists[0]), tensors[0], _op(options))

    def send(self, tensors: list[Any], options: Any) -> None:
        self._group.send(tensors[0], options.dst_rank)

    def recv(self, tensors: list[Any], options: Any) -> None:
        self._group.recv(tensors[0], options.src_rank)


def _stack(parts: list[Any]) -> Any:
    if isinstance(parts[0], numpy.ndarray):
        return numpy.ascontiguousarray(numpy.stack(parts))
    import torch

    with torch.autocast("cpu", enabled=False):
        return torch.stack(parts).detach().contiguous()
