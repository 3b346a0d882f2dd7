"""Trains at the level of --shard, and saves in every step. Usage: sharded.py STEPS DISKS [SEED]

The instances share out DISKS folders, as hosts with disks of their own would. With
`COPY_EVERY`, it keeps peer copies, and saves seldom. See `deaths.py`.
"""

import os
import sys

import deaths
import torch
from torch import nn

import podrun.torch

steps, disks, *seed = map(int, sys.argv[1:])
job = podrun.torch.init()
os.makedirs(disk := f"disk{job.instance % disks}", exist_ok=True)
os.chdir(disk)
torch.manual_seed(sum(seed))
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(99, 300), nn.Dropout(0.1), nn.Linear(300, 300), nn.Tanh())
model[0].weight.requires_grad_(False)
replicas, optimizer = podrun.torch.Replicas(model), torch.optim.AdamW(model.parameters())
loader = podrun.torch.Loader(torch.randn(steps * 10, 99), global_batch_size=10, micro_batch_size=2)
state = {"model": model, "optimizer": optimizer, "loader": loader}
copy_every = int(os.environ.get("COPY_EVERY", 0))
often = {"every": 7, "peer_copy_every": copy_every} if copy_every else {"every": 1}

with podrun.Checkpoints("saved", state, keep=2, **often) as checkpoints:
    pids = job.all_gather_object(os.getpid())
    if job.instance == 0:
        print(*pids)
    for _, batch in zip(range(checkpoints.step, steps), loader, strict=False):
        optimizer.zero_grad()
        replicas.backward(lambda model, rows: (model(rows).square().sum(), len(rows)), batch)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        deaths.at("update", checkpoints.step)
        checkpoints.after_step()
if job.instance == 0:
    print(podrun.torch.weights_hash(model))
