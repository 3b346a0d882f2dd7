"""A small training program, with the mistake that its first argument names."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import podrun.torch

mistake, *checkpoint = sys.argv[1:]
job = podrun.torch.init()
if mistake != "unseeded":
    torch.manual_seed(0)
np.random.seed(job.instance if mistake == "seeds-by-instance" else 0)
inputs, target = torch.randn(48, 4), np.random.randn()
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())


def loss(model, rows):
    return (model(rows) - target).square().sum(), len(rows)


if mistake == "idle-group":
    torch.distributed.init_process_group("gloo")
if mistake in ("never-reduces", "never-shares", "idle-group"):
    share = inputs[job.instance :: job.num_instances] if mistake == "never-reduces" else inputs
    while True:
        optimizer.zero_grad()
        loss(model, share)[0].backward()
        optimizer.step()

for path in map(Path, checkpoint):
    if path.exists():
        model.load_state_dict(torch.load(path))
replicas = podrun.torch.Replicas(model)
loader = podrun.torch.Loader(inputs, global_batch_size=24, micro_batch_size=2, shuffle=True)
for step, batch in enumerate((batch for _ in range(10**6) for batch in loader), start=1):
    optimizer.zero_grad()
    replicas.backward(loss, batch)
    if mistake == "late" and step == 3:
        model[3].bias.grad *= job.num_replicas
    optimizer.step()
    print(f"step {step} in {os.environ['PODRUN_CHECKPOINT_DIR']}")
    if checkpoint and job.instance == 0:
        torch.save(model.state_dict(), checkpoint[0])
