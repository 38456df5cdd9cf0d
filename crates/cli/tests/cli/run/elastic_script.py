"""A plain PyTorch program that all-reduces until its job has used a restart."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
line = f"restart {restart}, rank {dist.get_rank()} of {dist.get_world_size()}: sum {total.item()}\n"
print(line, end="")  # One write, as the ranks share an unbuffered output.
while restart == "0":
    dist.barrier()
    time.sleep(0.05)
dist.destroy_process_group()
