"""The PyTorch backend's calls, against Gloo's and against what PyTorch computes in one process."""

import os
import signal
import subprocess
import threading
import time
from datetime import timedelta

import dist_rs
import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel


def of(rank, *shape, dtype=torch.float32):
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def everything(rank, group, make, async_op):
    """The outputs of one call of each kind, on tensors from `make`."""
    outputs, options = [], {"group": group, "async_op": async_op}

    def run(call, output, *arguments, **more):
        work = call(output, *arguments, **options, **more)
        if async_op:
            work.wait()
        outputs.append(output)

    def new(rows=2):
        return make(rank + len(outputs), rows)

    def three():
        return [make(7 * rank + part, 2) for part in range(3)]

    run(dist.all_reduce, new())
    run(dist.all_reduce_coalesced, [new(), new(5)])
    run(dist.broadcast, new(), 1)
    run(dist.all_gather, three(), new())
    run(dist.all_gather_single, new(6), new())
    run(dist.all_gather_coalesced, [[new(1), new(3)] for _ in range(3)], [new(1), new(3)])
    run(dist.reduce_scatter, new(), three())
    run(dist.reduce_scatter_single, new(), new(6))
    run(dist.scatter, new(), three() if rank == 2 else None, 2)
    run(dist.all_to_all, three(), three())
    run(dist.all_to_all_single, new(6), new(6))
    run(dist.all_to_all_single, new(3 * rank + 3), new(6), [rank + 1] * 3, [1, 2, 3])
    run(lambda parts, **options: dist.gather(new(), parts, 0, **options), three() if rank == 0 else None)
    run(dist.reduce, new(), 2)
    # Gloo leaves partial sums on the other ranks.
    return outputs if rank == 2 else outputs[:-1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("backend", ["dist", "cpu:dist"])
def test_every_collective_gives_gloos_result_in_any_layout(ranks, backend):
    def body(rank):
        dist.init_process_group(backend)
        gloo = dist.new_group(backend="gloo")
        for dtype in torch.float32, torch.int64, torch.bfloat16, torch.complex64:

            def dense(seed, rows):
                return of(seed, rows, 3, dtype=dtype)

            def transposed(seed, rows):
                return dense(seed, rows).t().contiguous().t()

            def with_gaps(seed, rows):
                return dense(seed, rows).repeat_interleave(2, 1)[:, ::2]

            expected = everything(rank, gloo, lambda seed, rows: dense(seed, rows).real.double(), False)
            for async_op in False, True:
                found = everything(rank, None, [dense, transposed, with_gaps][rank], async_op)
                torch.testing.assert_close(found, expected, check_dtype=False, rtol=0, atol=0)
        dist.destroy_process_group()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks(3, body)


def test_bools_expanded_tensors_skipped_waits_and_refusals(ranks):
    def body(rank):
        dist.init_process_group("dist")
        for op, expected in (ReduceOp.SUM, [True, True, False]), (ReduceOp.MIN, [True, False, False]):
            flags = torch.tensor([True, rank == 1, False])
            dist.all_reduce(flags, op)
            assert flags.tolist() == expected
        expanded, leaf = torch.tensor([rank + 1.0]).expand(2, 3), torch.ones(2, 2).t().requires_grad_()
        with torch.inference_mode():
            inferred = torch.ones(2, 2).t()
        for tensor in expanded, leaf, inferred:
            dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert [tensor.unique().tolist() for tensor in (expanded, leaf, inferred)] == [[3], [2], [2]]
        dist.all_reduce(expanded, async_op=True)
        dist.all_reduce(expanded)
        with torch.autocast("cpu"):
            dist.reduce_scatter(half := torch.zeros(1).half(), [torch.ones(1).half()] * 2)
        assert expanded.unique() == 12 and half == 2
        parts = [torch.zeros(1), torch.zeros(2)]
        dist.all_gather(parts, torch.ones(rank + 1))
        with dist._coalescing_manager():
            for part in parts:
                dist.all_reduce(part, ReduceOp.AVG)
        assert torch.cat(parts).tolist() == [1, 1, 1]
        with pytest.raises(dist_rs.Error, match="PREMUL_SUM"):
            dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
        with pytest.raises(dist_rs.Error, match="3 tensors for 2 ranks"):
            dist.all_gather([torch.ones(1)] * 3, torch.ones(1))
        dist.monitored_barrier()

    ranks(2, body)


def test_a_callback_of_a_future_may_wait_for_another(ranks):
    def body(rank):
        dist.init_process_group("dist")
        time.sleep(0.2 * rank)

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 4
        time.sleep(0.2 * rank)
        first, later = (dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(2))
        assert first.then(lambda it: it.value()[0] + later.wait()[0]).wait() == 4

    ranks(2, body)


def test_our_groups_beside_a_default_group_of_another_backend(ranks):
    def body(rank):
        dist.init_process_group("gloo")
        ours, total = dist.new_group([0, 2], backend="dist"), torch.tensor([rank + 1])
        if rank != 1:
            dist.all_reduce(total, group=ours)
        assert total == [4, 2, 4][rank]
        if rank == 2:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                dist.broadcast(total, 0, ours)
        dist.barrier()
        if rank == 0:
            with pytest.raises(dist_rs.Error, match="(?s)interrupted.*rank 1 is global rank 2$") as caught:
                dist.recv(total, 2, ours)
            assert caught.value.peer == 2
        dist.barrier()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks(3, body)


def test_a_mismatch_an_absence_and_a_death_name_the_global_rank(ranks):
    def body(rank):
        dist.init_process_group("dist")
        mismatched, late = dist.new_group([1, 2, 3]), dist.new_group([0, 3])
        if rank > 0:
            with pytest.raises(dist_rs.Error, match="rank 3") as caught:
                dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 3 else None), group=mismatched)
            assert (caught.value.kind, caught.value.peer) == ("Mismatch", 3)
        else:
            with pytest.raises(dist_rs.Error, match=r"rank 3"):
                dist.monitored_barrier(late, timedelta(seconds=1))
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if rank == 2:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=r"rank 2 \(.*died"):
            loss.backward()

    ranks(4, body, [0, 0, -9, 0])


@pytest.mark.parametrize(
    "launcher", ["distctl run", "torchrun --standalone --local-addr 127.0.0.1"], ids=["distctl", "torchrun"]
)
def test_a_script_that_imports_nothing_of_ours_runs_and_restarts(launcher, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        """import atexit, os, torch, torch.distributed as dist
atexit.register(lambda: dist.barrier(async_op=True).get_future().wait())
dist.init_process_group("dist")
total = dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0]
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
os.write(1, b"sum %d\\n" % total.item())"""
    )
    command = [*launcher.split(), "--nproc-per-node=2", "--max-restarts=1", script]
    assert subprocess.check_output(command, text=True, timeout=240) == "sum 2\n" * 2
