"""PyTorch's ways to divide a model, each against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def model_and_data(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5)).double()
    return model, torch.randn(8, 6).double(), torch.randn(8, 5).double()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        for inputs, targets in batches:
            optimizer.zero_grad()
            mse_loss(model(inputs), targets).backward()
            optimizer.step()
    return model


def whole(model):
    return [it.full_tensor() if isinstance(it, DTensor) else it for it in model.parameters()]


@pytest.mark.parametrize("way", ["ddp", "fsdp2", "tensor_parallel"])
def test_training_gives_the_weights_of_one_process(ranks, way):
    def body(rank):
        dist.init_process_group("dist")
        model, inputs, targets = model_and_data()
        expected, data = train(copy.deepcopy(model), [(inputs, targets)]), TensorDataset(inputs, targets)
        # Its workers are forked anew in each epoch.
        batches = DataLoader(
            data, 4, sampler=DistributedSampler(data), num_workers=2, multiprocessing_context="fork"
        )
        mesh = init_device_mesh("cpu", (2,))
        if way == "ddp":
            model = DistributedDataParallel(model, bucket_cap_mb=1e-4)
        elif way == "fsdp2":
            for part in model[0], model[2], model:
                fully_shard(part, mesh=mesh)
        else:
            parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
            batches = [(inputs, targets)]
        torch.testing.assert_close(whole(train(model, batches)), whole(expected))

    ranks(2, body)


def test_a_pipeline_gives_the_gradients_of_one_process(ranks):
    def body(rank):
        dist.init_process_group("dist")
        model, inputs, targets = model_and_data()
        expected, part = copy.deepcopy(model), [slice(2), slice(2, 3)][rank]
        mse_loss(expected(inputs), targets).backward()
        schedule = Schedule1F1B(PipelineStage(model[part], rank, 2, torch.device("cpu")), 4, mse_loss)
        schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
        torch.testing.assert_close(
            *([it.grad for it in each[part].parameters()] for each in (model, expected))
        )
        dist.barrier()

    ranks(2, body)


def test_a_checkpoint_of_shards_loads_into_others(ranks, tmp_path):
    def body(rank):
        dist.init_process_group("dist")
        saved, loaded = model_and_data(0)[0], model_and_data(1)[0]
        expected = whole(copy.deepcopy(saved))
        fully_shard(saved, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
        fully_shard(loaded, mesh=init_device_mesh("cpu", (4,)))
        checkpoint.async_save(saved.state_dict(), checkpoint_id=tmp_path).result()
        checkpoint.load(loaded.state_dict(), checkpoint_id=tmp_path)
        torch.testing.assert_close(whole(loaded), expected, rtol=0, atol=0)

    ranks(4, body)
