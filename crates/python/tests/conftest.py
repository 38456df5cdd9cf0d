"""Ranks are forked, so that PyTorch is imported once. Run these tests with no network but loopback."""

import multiprocessing
import os
import signal
import socket
import time
from pathlib import Path

import pytest

os.environ |= {
    "OMP_NUM_THREADS": "1",
    "DIST_TIMEOUT": "120",
    "DIST_TOKEN": "tests",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def rust_program():
    """The example `all_reduce`, which `cargo test` builds."""
    return str(Path(__file__).parents[3] / "target/debug/examples/all_reduce")


@pytest.fixture
def ranks(port):
    """Runs `body(rank)` on each rank, and requires these exit codes, by default all 0."""

    def be_rank(body, rank, size):
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        # A shell starts its background jobs with this signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        body(rank)

    def run(size, body, codes=None):
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=be_rank, args=(body, rank, size)) for rank in range(size)]
        deadline = time.monotonic() + 240
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        assert [process.exitcode for process in processes] == (codes or [0] * size)

    return run
