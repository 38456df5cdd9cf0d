import inspect
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time

import dist_rs
import numpy as np
import pytest
import torch

DTYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "c8", "c16", "?"]


def values(rank, count, dtype="i8"):
    numbers = np.random.default_rng(rank).integers(0, 3, count)
    return (numbers * (1 + 2j) if np.dtype(dtype).kind == "c" else numbers).astype(dtype)


def fails(kind, peer, words, call, *arguments, **options):
    with pytest.raises(dist_rs.Error, match=words) as caught:
        call(*arguments, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, error.peer) == (kind, peer)


def test_collectives_equal_numpys_on_arrays_and_tensors(ranks):
    def body(rank):
        world, uneven = dist_rs.init(), [1, 0, 5]
        for dtype in DTYPES:
            every = np.stack([values(other, 6, dtype) for other in range(3)])
            total, mine = every.sum(0, dtype=dtype), every[rank]
            # One rank's tensor meets the others' arrays.
            wrap = torch.from_numpy if rank == 1 else np.asarray

            def check(expected, call, start=None):
                array = np.zeros_like(expected) if start is None else start.copy()
                call(wrap(array))
                np.testing.assert_array_equal(array, expected)

            own = slice(sum(uneven[:rank]), sum(uneven[: rank + 1]))
            check(total, world.all_reduce, mine)
            check(total if rank == 2 else mine, lambda it: world.reduce(it, 2), mine)
            check(every[1], lambda it: world.broadcast(it, 1, async_op=True).wait(), mine)
            check(every, lambda it: world.all_gather(wrap(mine), it))
            check(every[0], lambda it: world.all_gather(every[0, own], it, uneven))
            check(total[2 * rank : 2 * rank + 2], lambda it: world.reduce_scatter(mine, it))
            check(total[own], lambda it: world.reduce_scatter(mine, it, counts=uneven))
            check(every if rank == 0 else np.zeros_like(every), lambda it: world.gather(mine, it, 0))
            check(mine, lambda it: world.scatter(every if rank == 1 else None, it, 1))
            check(every[:, 2 * rank : 2 * rank + 2].copy(), lambda it: world.all_to_all(mine, it))
            check(every[:, own].copy(), lambda it: world.all_to_all(mine, it, uneven, [uneven[rank]] * 3))
        for op, expected in {"min": 1, "max": 3, "product": 6, "avg": 2, "xor": 0}.items():
            scalar = np.array(rank + 1)
            world.all_reduce(scalar, op)
            assert scalar == expected
        halves = torch.full((5,), rank + 0.5, dtype=torch.bfloat16)
        world.all_reduce(halves)
        assert halves.tolist() == [4.5] * 5

    ranks(3, body)


def test_an_input_may_overlap_the_output(ranks):
    def body(rank):
        world, count = dist_rs.init(), 300_000
        every = np.stack([values(other, 2 * count) for other in range(2)])
        for at in rank, 1 - rank:
            whole = every[rank].reshape(2, count).copy()
            whole[at] = every[rank, :count]
            world.all_gather(whole[at], whole)
            np.testing.assert_array_equal(whole, every[:, :count])
        both = every[rank].copy()
        world.all_to_all(both, both)
        np.testing.assert_array_equal(both, every.reshape(2, 2, count)[:, rank].ravel())

    ranks(2, body)


def test_a_started_call_keeps_the_memory_that_its_tensor_lets_go(ranks):
    def body(rank):
        world, tensor = dist_rs.init(), torch.ones(1 << 24)
        time.sleep(0.2 * rank)
        work = world.all_reduce(tensor, async_op=True)
        if rank == 0:
            tensor.data = torch.zeros(1)
        work.wait()
        assert tensor.unique() == 2 * rank

    ranks(2, body)


def test_messages_subgroups_and_a_mapping(ranks):
    def body(rank):
        mapping = dist_rs.Mapping(4, pp=2, attn_tp=2)
        with dist_rs.init() as world, world.subgroup("tp", mapping.place(rank).group("attn.tp")) as pair:
            assert pair.members == mapping.groups("attn.tp")[rank // 2] == [rank // 2 * 2, rank // 2 * 2 + 1]
            assert world.split("odd", rank % 2, -rank).members == [rank % 2 + 2, rank % 2]
            assert mapping.place(rank).share("attn.tp", 5) == [range(3), range(3, 5)][rank % 2]
            room = bytearray(8)
            work = pair.recv_any(room, 7, async_op=True)
            fails("Timeout", None, "goes on", work.wait, 0.01)
            pair.barrier()
            pair.send(b"from %d" % rank, 1 - pair.rank, 7)
            assert (work.wait(), room[:6]) == ((1 - pair.rank, 6), b"from %d" % (rank ^ 1))
        fails("InvalidArgument", None, "closed", pair.barrier)
        fails("InvalidArgument", None, "attn_tp", dist_rs.Mapping, 4, atn_tp=2)

    ranks(4, body)


def test_unfit_arrays_are_refused_and_the_group_goes_on(ranks):
    def body(rank):
        world, read_only = dist_rs.init(), np.ones(2)
        read_only.flags.writeable = False
        freed = torch.ones(64)[8:]
        freed.untyped_storage().resize_(0)
        for words, array in [
            ("contiguous", np.ones((2, 3)).T),
            ("contiguous", torch.ones(1).expand(3)),
            ("read-only", read_only),
            ("byte order", np.ones(2, ">f4")),
            ("no numbers", np.array([None])),
            ("aligned", np.frombuffer(bytearray(9), "f4", 2, 1)),
            ("zeros and ones", np.full(2, 7, "u1").view("?")),
            ("resolve_conj", torch.ones(2, dtype=torch.cfloat).conj()),
            ("resolve_neg", torch.ones(1, dtype=torch.cfloat).conj().imag),
            ("cannot use the array", torch.ones(2, device="meta")),
            ("cannot use the array", torch.ones(2).to_sparse()),
            ("freed", freed),
            ("NumPy array", [1.0]),
        ]:
            fails("InvalidArgument", None, words, world.all_reduce, array)
        fails("InvalidArgument", None, "complex", world.all_reduce, np.ones(1, "c8"), "max")
        world.barrier()
        # Rank 1's next call must not pair with rank 0's last.
        if rank == 1:
            fails("InvalidArgument", None, "read-only", world.all_reduce, read_only)
        with pytest.raises(dist_rs.Error) as caught:
            world.all_reduce(np.ones(2))
        assert caught.value.kind == "Mismatch"

    ranks(2, body)


def test_a_mismatch_and_a_death_name_the_rank(ranks):
    def body(rank):
        world = dist_rs.init()
        bucket = world.subgroup("buckets", [0, 1, 2])
        fails("Mismatch", 2, "rank 2", bucket.all_reduce, np.ones(4), label=rank // 2)
        world.barrier()
        if rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        fails("PeerLost", 1, "rank 1", world.barrier)

    ranks(3, body, [0, -9, 0])


def test_a_wait_lets_threads_run_and_ctrl_c_ends_it(ranks):
    def body(rank):
        world = dist_rs.init()
        other = world.subgroup("other", [0, 1])
        if rank == 1:
            other.barrier()
            world.send(np.ones(1), 0)
            return fails("Aborted", 0, "interrupted", world.recv, np.ones(1), 0)

        def interrupt(call, *arguments):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                call(*arguments)

        received = np.zeros(1)
        interrupt(world.recv, np.ones(1), 1)
        work = world.recv(received, 1, async_op=True)
        interrupt(work.wait)
        interrupt(world.subgroup, "never", [0, 1])
        other.barrier()
        work.wait()
        assert received == 1
        interrupt(world.barrier)

    ranks(2, body)


def test_two_threads_in_one_groups_collectives_end_it(ranks):
    def body(rank):
        world, kinds = dist_rs.init(), []

        def call():
            with pytest.raises(dist_rs.Error, match="two threads of rank 0") as caught:
                world.barrier() if rank == 0 else world.recv(np.ones(1), 0)
            kinds.append(caught.value.kind)

        threads = [threading.Thread(target=call) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert kinds == ["Mismatch"] * 2

    ranks(2, body)


def test_status_shows_pythons_lines(ranks):
    def body(rank):
        world = dist_rs.init()
        line = inspect.currentframe().f_lineno + 9
        for _ in range(100 * rank):
            asked = subprocess.check_output(["distctl", "status", "--json", str(os.getpid())])
            if waits := json.loads(asked)["ranks"][0]["waits"]:
                assert waits[0]["site"] == f"{__file__}:{line}"
                break
        else:
            assert rank == 0
        # This is that line.
        world.barrier()

    ranks(2, body)


def test_python_and_rust_ranks_are_one_group_under_the_wheels_distctl(rust_program, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        f"""import os, sys
if os.environ["RANK"] == "1":
    os.execv({rust_program!r}, ["all_reduce"])
import array, dist_rs
total = array.array("Q", [1] * 1024)
dist_rs.init().all_reduce(total)
print("python", total[0], "torch" in sys.modules or "numpy" in sys.modules)"""
    )
    lines = sorted(subprocess.check_output(["distctl", "run", "-n", "2", script], text=True).splitlines())
    assert lines[0] == "python 3 False" and lines[1].startswith("rank 1/2: sum 3")


def test_the_wheels_distctl_starts_itself_again_and_passes_on_a_status():
    bench = "distctl bench -n 2 --ops all_reduce --sizes 8 --seconds 0.01 --json"
    assert json.loads(subprocess.check_output(bench.split()))["ranks"] == 2
    assert subprocess.call(["distctl", "run", "-n", "auto", sys.executable, "-c", "exit(7)"]) == 7
