"""Times `dist_rs`, and our PyTorch backend beside Gloo, on two ranks. It needs the installed package.

Run it with no network but loopback. The two backends take turns, and a ratio is the median over rounds.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import dist_rs
import numpy
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

ROUNDS, SECONDS = 9, 0.1
SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]


def microseconds(world: dist_rs.Group, call: Callable[[], object]) -> float:
    """The slower rank's mean, over about SECONDS of calls."""

    def time_of(calls: int) -> float:
        world.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        spent = numpy.array([time.perf_counter() - began])
        world.all_reduce(spent, "max")
        return spent[0] / calls

    return time_of(max(int(SECONDS / time_of(2)), 2)) * 1e6


def compare(world: dist_rs.Group, name: str, calls: list[Callable[[], object]]) -> None:
    rounds = [[microseconds(world, call) for call in calls] for _ in range(ROUNDS)]
    ours, gloo = (statistics.median(times) for times in zip(*rounds))
    ratio = statistics.median(gloo / ours for ours, gloo in rounds)
    if world.rank == 0:
        print(f"{name:28} dist {ours:9.1f} us   gloo {gloo:9.1f} us   ratio {ratio:5.2f}", flush=True)


def training_step(group: dist.ProcessGroup) -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    model = DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4), process_group=group)
    optimizer, batch = torch.optim.SGD(model.parameters(), 1e-3), torch.randn(2, 32, 256)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def be_rank() -> None:
    world = dist_rs.init()
    for name, array in ("NumPy", numpy.zeros(2, "f4")), ("tensor", torch.zeros(2)):
        times = [microseconds(world, partial(world.all_reduce, array)) for _ in range(ROUNDS)]
        if world.rank == 0:
            print(f"8 B through dist_rs, {name:7} {statistics.median(times):5.2f} us", flush=True)
    dist.init_process_group("dist")
    groups = [dist.new_group(backend=backend) for backend in ("dist", "gloo")]
    for size in SIZES:
        tensor = torch.zeros(size // 4)
        compare(
            world, f"all_reduce of {size} B", [partial(dist.all_reduce, tensor, group=it) for it in groups]
        )
    compare(world, "DDP step, 3.2 M weights", [training_step(group) for group in groups])
    dist.destroy_process_group()


def main() -> None:
    if "RANK" in os.environ:
        return be_rank()
    rust = subprocess.check_output(
        ["distctl", "bench", "-n", "2", "--ops", "all_reduce", "--sizes", "8", "--json"]
    )
    print(f"8 B from Rust                {json.loads(rust)['median_us']:5.2f} us", flush=True)
    command = ["chrt", "-b", "0", "distctl", "run", "-n", "2", sys.executable, __file__]
    subprocess.run(command, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


if __name__ == "__main__":
    main()
