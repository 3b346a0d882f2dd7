"""A loop that counts steps. Usage: counted_steps.py [SEED]. See `deaths.py`.

It draws above `next`, and has a teacher that is not in the state and that each instance makes in
its own way. Spectral norm keeps an attribute that the first forward pass changes.
"""

import os
import sys

import deaths
import torch
from torch import nn

import podrun.torch

job = podrun.torch.init()
is_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
torch.manual_seed(job.instance + 100 * is_restarted)
teacher = nn.Linear(4, 1).requires_grad_(False)
torch.manual_seed(0)
data = torch.randn(120, 4)
model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 8)), nn.Linear(8, 1))
torch.manual_seed(int([*sys.argv, 0][1]))
loader = podrun.torch.Loader(data, global_batch_size=24, micro_batch_size=4, shuffle=True)
replicas = podrun.torch.Replicas(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def forever():
    while True:
        yield from loader


def loss(model, x):
    return (model(x * factor) - teacher(x)).square().sum(), len(x)


batches, state = forever(), {"model": model, "optimizer": optimizer, "data": loader}
with podrun.Checkpoints("saved", state) as checkpoints:
    for step in range(checkpoints.step, 16):
        factor = torch.rand(()).item()
        batch = next(batches)
        optimizer.zero_grad()
        replicas.backward(loss, batch)
        optimizer.step()
        deaths.at("update", step)
        checkpoints.after_step()
        deaths.await_replacements(step)

if job.instance == 0:
    print(podrun.torch.weights_hash(model))
