"""Time torch.distributed's Gloo collectives between local processes.

    python gloo_collectives.py --ranks 2 [--ops all_reduce,barrier] [--sizes 8,1024]
                               [--seconds 0.2] [--pin | --hosts PID,PID]

Prints one JSON line per op and size: {"op","bytes","ranks","median_us"}. The ops, the meaning
of `bytes`, the timing method and the check are those of mpi_collectives.c (see its header);
all_reduce_bf16 is all_reduce on bfloat16. Times include the Python call. Linux only.
"""

import argparse
import ctypes
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

OPS = ["all_reduce", "all_reduce_bf16", "all_gather", "reduce_scatter", "broadcast",
       "all_to_all", "barrier", "ping_pong", "reduce"]
SPLIT_OPS = {"all_gather", "reduce_scatter", "all_to_all"}
SIZES = [8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
BATCH_SECONDS, MIN_BATCHES, MAX_BATCHES = 0.005, 5, 101

# Newer releases renamed these two.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Case:
    """The buffers of one op at one size. `call(i)` runs the op's i-th call."""

    def __init__(self, op: str, size: int) -> None:
        self.op, self.rank, self.ranks = op, dist.get_rank(), dist.get_world_size()
        dtype = torch.bfloat16 if op == "all_reduce_bf16" else torch.float32
        parts = self.ranks if op in SPLIT_OPS else 1
        self.part = part = max(1, size // dtype.itemsize // parts)
        count = part * parts
        self.bytes = 0 if op == "barrier" else count * dtype.itemsize
        # Small integers, so that sums are exact in any order (in bfloat16: up to 16 ranks).
        self.base = torch.arange(1, 8, dtype=dtype).repeat(count // 7 + 1)[:count]
        self.src = src = self.base + self.rank
        self.dst = dst = torch.zeros_like(src)
        src_part, dst_part = src[:part], dst[:part]
        self.iteration = 0
        calls: dict[str, Callable[[int], object]] = {
            "all_reduce": lambda i: dist.all_reduce(src),
            "all_reduce_bf16": lambda i: dist.all_reduce(src),
            "all_gather": lambda i: all_gather(dst, src_part),
            "reduce_scatter": lambda i: reduce_scatter(dst_part, src),
            "broadcast": lambda i: dist.broadcast(src, i % self.ranks),
            "reduce": lambda i: dist.reduce(src, i % self.ranks),
            "all_to_all": lambda i: dist.all_to_all_single(dst, src),
            "barrier": lambda i: dist.barrier(),
            "ping_pong": self.ping_pong,
        }
        self.call = calls[op]

    def ping_pong(self, _: int) -> None:
        if self.rank == 0:
            dist.send(self.src, 1)
            dist.recv(self.src, 1)
        elif self.rank == 1:
            dist.recv(self.src, 0)
            dist.send(self.src, 0)

    def batch(self, calls: int) -> float:
        """Seconds the slowest rank needs for `calls` calls. Every rank gets the same value."""
        dist.barrier()
        start = time.perf_counter()
        for i in range(self.iteration, self.iteration + calls):
            self.call(i)
        elapsed = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
        self.iteration += calls
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return float(elapsed.item())

    def verify(self) -> None:
        torch.add(self.base, self.rank, out=self.src)
        self.dst.zero_()
        self.call(0)
        op, base, n, part = self.op, self.base, self.ranks, self.part
        mine = base[self.rank * part:(self.rank + 1) * part]
        if op in ("all_reduce", "all_reduce_bf16") or (op == "reduce" and self.rank == 0):
            ok = self.src.equal(base * n + n * (n - 1) // 2)
        elif op == "all_gather":
            ok = self.dst.equal(torch.cat([base[:part] + r for r in range(n)]))
        elif op == "reduce_scatter":
            ok = self.dst[:part].equal(mine * n + n * (n - 1) // 2)
        elif op == "all_to_all":
            ok = self.dst.equal(torch.cat([mine + r for r in range(n)]))
        elif op == "broadcast" or (op == "ping_pong" and self.rank < 2):
            ok = self.src.equal(base)
        else:
            ok = True
        if not ok:
            raise RuntimeError(f"wrong result: {op}, {self.bytes} bytes")


def measure(op: str, size: int, seconds: float) -> None:
    case = Case(op, size)
    case.batch(1)
    calls = 1
    while case.batch(calls) < BATCH_SECONDS:
        calls *= 2
    samples: list[float] = []
    while len(samples) < MIN_BATCHES or (len(samples) < MAX_BATCHES and sum(samples) < seconds):
        samples.append(case.batch(calls))
    case.verify()
    micros = statistics.median(samples) / calls / (2 if op == "ping_pong" else 1) * 1e6
    if case.rank == 0:
        line = {"op": op, "bytes": case.bytes, "ranks": case.ranks, "median_us": round(micros, 3)}
        print(json.dumps(line), flush=True)


def enter_host(pid: str) -> None:
    """Takes the network namespace and the CPUs of that process."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the network of process {pid}")
    os.sched_setaffinity(0, os.sched_getaffinity(int(pid)))


def worker(rank: int, args: argparse.Namespace, directory: str) -> None:
    if args.hosts:
        enter_host(args.hosts[rank * len(args.hosts) // args.ranks])
    if args.pin:
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpus[rank % len(cpus)]})
    dist.init_process_group("gloo", f"file://{directory}/store", timedelta(seconds=60),
                            world_size=args.ranks, rank=rank)
    for op in args.ops:
        for size in [0] if op == "barrier" else args.sizes:
            measure(op, size, args.seconds)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--ops", type=lambda s: s.split(","), default=OPS)
    parser.add_argument("--sizes", type=lambda s: [int(x) for x in s.split(",")], default=SIZES)
    parser.add_argument("--seconds", type=float, default=0.2, help="per op and size")
    parser.add_argument("--pin", action="store_true", help="pin each rank to one CPU, round robin")
    parser.add_argument("--hosts", type=lambda s: s.split(","),
                        help="a process of each host, to spread the ranks over in blocks")
    args = parser.parse_args()
    if args.ranks < 2 or not set(args.ops) <= set(OPS):
        parser.error(f"needs at least 2 ranks, and ops among {','.join(OPS)}")
    with tempfile.TemporaryDirectory() as directory:
        mp.start_processes(worker, (args, directory), args.ranks, start_method="fork")


if __name__ == "__main__":
    main()
