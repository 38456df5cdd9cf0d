"""On a real cluster of two nodes. This file comes last, since Ray's threads do not survive a fork."""

import os
import subprocess
import time
from pathlib import Path

import dist_rs
import dist_rs.ray
import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util import collective


@pytest.fixture(scope="module", autouse=True)
def cluster():
    # The GPUs are only numbers that Ray deals out.
    node = {"num_cpus": 2, "num_gpus": 2, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    with ray.init(cluster.address):
        yield cluster
    cluster.shutdown()


def comes_true(check):
    deadline = time.monotonic() + 60
    while not check() and time.monotonic() < deadline:
        time.sleep(0.1)
    return check()


def assert_nothing_is_left(folder):
    pids = [file.name for file in folder.iterdir()]

    def is_gone(pid):
        status = Path("/proc", pid, "stat")
        return not status.exists() or ") Z " in status.read_text()

    assert pids and comes_true(lambda: all(map(is_gone, pids)))
    assert comes_true(lambda: ray.available_resources().get("CPU") == 4)


def test_a_function_runs_on_both_nodes_with_its_devices():
    def add(step):
        world = dist_rs.init()
        total = np.array([step * world.rank])
        world.all_reduce(total)
        devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return int(total[0]), int(os.environ["GROUP_RANK"]), world.local_rank, sorted(devices)

    expected = [(60, rank // 2, rank % 2, ["0", "1"]) for rank in range(4)]
    assert dist_rs.ray.run(add, 4, args=[10], gpus=1) == expected


def test_the_first_failure_is_raised_and_nothing_is_left(tmp_path):
    def fail(folder):
        world = dist_rs.init()
        for pid in os.getpid(), subprocess.Popen(["sleep", "300"], start_new_session=True).pid:
            (folder / str(pid)).touch()
        world.barrier()
        if world.rank == 2:
            raise KeyError("no such layer")
        world.barrier() if world.rank else time.sleep(300)

    with pytest.raises(dist_rs.Error, match="no such layer") as caught:
        dist_rs.ray.run(fail, 3, args=[tmp_path])
    assert caught.value.peer == 2 and isinstance(caught.value.__cause__, KeyError)
    assert_nothing_is_left(tmp_path)
    with pytest.raises(dist_rs.Error, match="no room for 5 ranks"):
        dist_rs.ray.run(["true"], 5, placement_timeout=0.5)


def test_the_command_runs_a_rust_program_and_its_death_ends_the_ranks(cluster, rust_program, tmp_path):
    command = ["dist-ray", "--address", cluster.address, "-n", "3"]
    record = f'"$0" > {tmp_path}/$RANK'
    subprocess.run([*command, "sh", "-c", record, rust_program], check=True, timeout=240)
    for rank in range(3):
        output = tmp_path / str(rank)
        assert output.read_text().startswith(f"rank {rank}/3: sum 6, node ")
        output.unlink()
    driver = subprocess.Popen([*command, "sh", "-c", f"sleep 300 & cd {tmp_path}; touch $$ $!; wait"])
    assert comes_true(lambda: len(list(tmp_path.iterdir())) == 6)
    driver.kill()
    driver.wait()
    assert_nothing_is_left(tmp_path)


def test_running_actors_form_a_group():
    @ray.remote(num_cpus=1)
    class Worker:
        def work(self):
            rank = collective.get_rank("ours")
            total, greatest, first, part, message = (np.full(2, rank + 1.0) for _ in range(5))
            every = [np.zeros(2) for _ in range(3)]
            collective.allreduce(total, "ours")
            collective.reduce(greatest, 0, "ours", collective.types.ReduceOp.MAX)
            collective.broadcast(first, 0, "ours")
            collective.allgather(every, part, "ours")
            collective.reducescatter(part, every, "ours")
            collective.send(message, (rank + 1) % 3, "ours")
            collective.recv(message, (rank - 1) % 3, "ours")
            collective.barrier("ours")
            collective.destroy_collective_group("ours")
            return [it[1] for it in (total, greatest, first, part, message, *every)]

    workers = [Worker.remote() for _ in range(3)]
    for _ in range(2):
        dist_rs.ray.create_group(workers, "ours")
        assert ray.get([worker.work.remote() for worker in workers]) == [
            [6, 3, 1, 3, 3, 1, 2, 3],
            [6, 2, 1, 6, 1, 1, 2, 3],
            [6, 3, 1, 9, 2, 1, 2, 3],
        ]
