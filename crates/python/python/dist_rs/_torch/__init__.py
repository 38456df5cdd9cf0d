"""The backend "dist" of torch.distributed, which finds it by an entry point."""

import os
import weakref
from typing import Any

import torch.distributed as dist

from .. import Group, init
from .backend import Backend
from .work import Context

# The default group's backend, if it is ours.
_default: "weakref.ref[Backend] | None" = None


def register() -> None:
    dist.Backend.register_backend("dist", _create, extended_api=True, devices=["cpu"])


def _create(options: Any, _backend_options: object) -> Backend:
    global _default
    ranks, timeout = options.global_ranks_in_group, options.timeout.total_seconds()
    default = _default() if _default and ranks else None
    if default and default.is_open:
        # It shares the default group's connections, and its errors name global ranks.
        group = default.group.with_timeout(timeout).subgroup(f"pg{options.group_id:.12}", ranks)
        context = Context(ranks, is_renumbered=False)
    else:
        group = _connect(options, timeout)
        context = Context(ranks or group.members, is_renumbered=bool(ranks) and ranks != group.members)
    backend = Backend(group, context, options.group_id, options.timeout)
    if not ranks:
        _default = weakref.ref(backend)
    return backend


def _connect(options: Any, timeout: float) -> Group:
    gloos_interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    return init(
        rank=options.group_rank,
        world_size=options.group_size,
        store=options.store,
        backend="cpu",
        timeout=min(max(timeout, 1), 1e8),
        advertise_addr=os.environ.get("DIST_ADVERTISE_ADDR") or gloos_interface or None,
    )
