"""Trains with DistributedDataParallel, saves when told to stop, and resumes from there.

gpuyard run --nodes 2 --gpus 2 --preemptible --grace 60s -- torchrun ddp.py {{output}}/saved.pt

The output folder follows the job. The ranks talk through NCCL on GPUs, and gloo without.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

checkpoint, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 600
told_to_stop = []
signal.signal(signal.SIGTERM, lambda *_: told_to_stop.append(True))

cuda = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu")
dist.init_process_group("nccl" if cuda else "gloo")
first = dist.get_rank() == 0

layer, start = torch.nn.Linear(8, 1).to(device), 0
if os.path.exists(checkpoint):
    saved = torch.load(checkpoint, map_location=device)
    layer.load_state_dict(saved["weights"])
    start = saved["step"]
model = DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
if first:
    print(f"{dist.get_world_size()} ranks, from step {start}", flush=True)

for step in range(start + 1, steps + 1):
    x = torch.randn(64, 8, device=device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.02)  # stands in for a real model's step

    # Each rank gets the signal at a different moment, so the ranks must agree on when to stop.
    stopping = torch.tensor(float(bool(told_to_stop)), device=device)
    dist.all_reduce(stopping)
    if first and (stopping or step % 100 == 0 or step == steps):
        torch.save({"weights": layer.state_dict(), "step": step}, f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
        print(f"saved step {step}, loss {loss.item():.2g}", flush=True)
    if stopping:
        dist.barrier()
        sys.exit(143)

dist.destroy_process_group()
