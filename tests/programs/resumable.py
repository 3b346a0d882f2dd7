"""Trains with checkpoints. Usage: resumable.py DIRECTORY indexed|stream [SIGNAL STEP]"""

import hashlib
import os
import signal
import sys

import torch
from scenarios import DEVICE, NUM_SAMPLES, SIZES, Images, Shard, conv_net, image_loss

import podrun.torch

directory, kind, *fault = sys.argv[1:]
job = podrun.torch.init()
torch.manual_seed(1)
data, model = Images(), conv_net().to(DEVICE)
if kind == "stream":
    loader = podrun.torch.Loader(
        [Shard(data, range(first, NUM_SAMPLES, 2)) for first in (0, 1)], **SIZES
    )
else:
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = podrun.torch.Loader(data, **SIZES, shuffle=True, **workers)
replicas = podrun.torch.Replicas(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
own = {"losses": [], "draws": []}
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader, "own": own}

with podrun.Checkpoints(directory, state, every=1) as checkpoints:
    for _ in range(loader.epoch, 4):
        for batch in loader:
            optimizer.zero_grad()
            own["losses"].append(replicas.backward(image_loss, batch))
            own["draws"].append(torch.rand((), device=DEVICE).item())
            optimizer.step()
            if fault[1:] == [str(checkpoints.step + 1)] and job.instance == job.num_instances - 1:
                os.killpg(0, getattr(signal, fault[0]))
            checkpoints.after_step()
        scheduler.step()

digest = hashlib.sha256(repr(own).encode())
for tensor in model.state_dict().values():
    digest.update(tensor.cpu().numpy().tobytes())
if job.instance == 0:
    print(len(own["losses"]), digest.hexdigest())
