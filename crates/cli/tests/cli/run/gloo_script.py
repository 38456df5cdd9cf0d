"""A plain PyTorch program. Given an argument, rank 1 dies in the first attempt."""

import os
import sys

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if len(sys.argv) > 1 and attempt == "0" and dist.get_rank() == 1:
    os._exit(1)
dist.barrier()
# One write, as the ranks share an unbuffered output.
print(f"attempt {attempt}, rank {dist.get_rank()}: sum {total.item()}\n", end="")
dist.destroy_process_group()
