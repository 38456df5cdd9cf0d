"""Teaches GPT-2 a sentence with PyTorch, and hands the weights to a running `gpt2 serve --weights-at`.

It needs dist-rs, torch and transformers, and the server's WEIGHTS_SECRET. Any launcher can start several ranks.
"""

import argparse
import os

import dist_rs
import numpy
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel


def send(own: dist_rs.Group, address: str, servers: int, weights: dict[str, torch.Tensor]) -> None:
    checkpoint = safetensors.torch.save(weights)
    secret, is_served = os.environ["WEIGHTS_SECRET"], numpy.zeros(1, bool)
    with dist_rs.connect_jobs(own, address, secret, rank=servers, world_size=servers + 1) as joint:
        joint.broadcast(numpy.array([len(checkpoint)], numpy.uint64), servers)
        joint.broadcast(checkpoint, servers)
        # The server numbers the checkpoint, and switches once all its ranks have it.
        joint.broadcast(numpy.zeros(1, numpy.uint64), 0)
        joint.barrier()
        joint.broadcast(is_served, 0)
    if not is_served:
        raise SystemExit("the server cannot use these weights, and keeps its own")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the server's --weights-at")
    parser.add_argument("sentence")
    parser.add_argument("--servers", type=int, default=1, help="the server's number of ranks")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()

    model = transformers.GPT2LMHeadModel.from_pretrained(options.model)
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(
        options.sentence, return_tensors="pt"
    ).input_ids
    own, trained = dist_rs.init(rank=0, world_size=1), model
    if "RANK" in os.environ:
        dist.init_process_group("dist")
        trained = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 2e-4)
    for _ in range(options.steps):
        optimizer.zero_grad()
        trained(tokens, labels=tokens).loss.backward()
        optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        send(own, options.address, options.servers, model.transformer.state_dict())
        print("the server has the new weights")


if __name__ == "__main__":
    main()
