"""A job in a placement group: Ray chooses the nodes and devices, and our launcher runs on each."""

import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .. import Error, _native

_DEVICE_LISTS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class _Slot:
    """An actor that holds one rank's resources. The first of each node launches all that are there."""

    def locate(self, port_range: str | None) -> dict[str, Any]:
        return {
            "node": ray.get_runtime_context().get_node_id(),
            "master": (ray.util.get_node_ip_address(), _native.free_port(port_range)),
            "devices": {name: os.environ[name] for name in _DEVICE_LISTS if os.environ.get(name)},
        }

    def launch(
        self,
        target: bytes | list[str],
        ranks: int,
        node: tuple[int, int],
        master: tuple[str, int],
        variables: dict[str, str],
    ) -> tuple[Error | None, list[bytes]]:
        with ExitStack() as stack:
            outcome, call, *results = [
                stack.enter_context(tempfile.TemporaryFile()) for _ in range(ranks + 2)
            ]
            files = [file.fileno() for file in (call, *results)]
            if isinstance(target, bytes):
                call.write(target)
                call.flush()
                target = [sys.executable, "-m", "dist_rs.ray._rank", *map(str, files)]
                variables = {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
            pipe = os.pipe()
            for end in pipe:
                stack.callback(os.close, end)
            arguments = str(pipe[0]), str(outcome.fileno()), json.dumps([target, ranks, node, master])
            status = subprocess.call(
                [sys.executable, "-m", "dist_rs._node", *arguments],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                pass_fds=[pipe[0], outcome.fileno(), *files],
            )
            if status:
                return Error(f"the launcher of node {node[0]} ended with status {status}", "PeerLost"), []
            for file in outcome, *results:
                file.seek(0)
            return pickle.load(outcome), [result.read() for result in results]


def run(
    target: Callable[..., Any] | Sequence[str],
    ranks: int,
    *,
    args: Sequence[Any] = (),
    cpus: float = 1,
    gpus: int = 0,
    strategy: str = "PACK",
    env: Mapping[str, str] | None = None,
    placement_timeout: float = 1800,
) -> list[Any]:
    """Runs a command, or `target(*args)`, as each rank of a job, with `cpus` and `gpus` for each.

    Returns each rank's value, which is None for a command. The first failure is raised as an `Error`
    with that rank as its `peer` and the function's exception as its cause. Nothing is left running.
    """
    if isinstance(target, str) or ranks < 1:
        raise Error("give a function or a list of words, and at least one rank", "InvalidArgument")
    work = (
        cloudpickle.dumps((target, args)) if callable(target) else [*map(os.fspath, target), *map(str, args)]
    )
    variables = {"DIST_TOKEN": secrets.token_hex(16), **(env or {})}
    with ExitStack() as stack:
        group = ray.util.placement_group([{"CPU": cpus, "GPU": gpus}] * ranks, strategy=strategy)
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(placement_timeout):
            wanted = f"{ranks} ranks of {cpus} CPUs and {gpus} GPUs ({strategy})"
            raise Error(
                f"Ray found no room for {wanted} within {placement_timeout} s; see `ray status`", "Timeout"
            )
        slots: list[Any] = []
        for index in range(ranks):
            place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
            slots.append(
                ray.remote(_Slot).options(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=place).remote()
            )
            stack.callback(ray.kill, slots[-1])
        results = _collect(_start(slots, work, variables))
    return [cloudpickle.loads(result) if result else None for result in results]


def _start(slots: list[Any], work: bytes | list[str], variables: dict[str, str]) -> dict[Any, range]:
    """Returns each node's call, with its ranks."""
    nodes: dict[str, list[tuple[Any, dict[str, Any]]]] = {}
    places = ray.get([slot.locate.remote(variables.get("DIST_PORT_RANGE")) for slot in slots])
    for slot, place in zip(slots, places):
        nodes.setdefault(place["node"], []).append((slot, place))
    calls, first = {}, 0
    for index, here in enumerate(nodes.values()):
        # Each rank sees all of the job's GPUs on its node, as NCCL needs, and its local rank chooses.
        devices = {
            name: ",".join(place["devices"][name] for _, place in here) for name in here[0][1]["devices"]
        }
        call = here[0][0].launch.remote(
            work, len(here), (index, len(nodes)), places[0]["master"], devices | variables
        )
        calls[call] = range(first, first + len(here))
        first += len(here)
    return calls


def _collect(calls: dict[Any, range]) -> list[bytes]:
    results: dict[int, bytes] = {}
    failure, running = None, list(calls)
    # After a failure only the node of its rank, or one that was lost, has more to say.
    while running:
        ended, running = ray.wait(running, timeout=60 if failure else None)
        if not ended:
            break
        ranks = calls[ended[0]]
        try:
            error, values = ray.get(ended[0])
        except ray.exceptions.RayActorError as cause:
            message = f"Ray lost the node of ranks {ranks[0]} to {ranks[-1]}"
            raise Error(message, "PeerLost", ranks[0]) from cause
        results.update(zip(ranks, values))
        failure = failure or error
        if failure and failure.peer in results:
            break
    if failure:
        with suppress(Exception):
            failure.__cause__ = cloudpickle.loads(results[failure.peer])
        raise failure
    return [results[rank] for rank in range(len(results))]
