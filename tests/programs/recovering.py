"""Trains, and saves at the default interval. Usage: recovering.py [VARIANT]. See `deaths.py`."""

import hashlib
import os
import sys
import time

import deaths
import nccl_stand_in
import torch
from scenarios import DEVICE, SIZES, Images, Shard, conv_net, image_loss, in_own_loop

import podrun.torch

variant, job = [*sys.argv, ""][1], podrun.torch.init()
deaths.at("start", os.environ.get("TORCHELASTIC_RESTART_COUNT"))
if variant == "nccl":
    nccl_stand_in.install(job)
torch.manual_seed(1)
data, model = Images(), conv_net().to(DEVICE)
if variant == "stream":
    loader = podrun.torch.Loader(Shard(data, range(len(data))), **SIZES)
else:
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    loader = podrun.torch.Loader(data, **SIZES, shuffle=True, **workers)
checking = podrun.torch.Loader(data, **SIZES)
replicas = podrun.torch.Replicas(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
own = {"seen": [], "count": 0}
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader, "own": own}


def loss(model, micro_batch):
    deaths.at("backward" if model.training else "evaluation", checkpoints.step)
    total, count = image_loss(model, micro_batch)
    return total * factor, count


best = variant == "best" and podrun.Checkpoints("best", {"model": model})
every = {"every": 2} if variant == "saving" else {}
with podrun.Checkpoints("saved", state, **every) as checkpoints:
    for _ in range(loader.epoch, int(os.environ.get("EPOCHS", 3))):
        model.train()
        for batch in loader:
            factor = 1 + torch.rand(()).item() if variant == "draws" else 1
            optimizer.zero_grad()
            if variant == "own_loop":
                scaler = torch.GradScaler(enabled=False)
                own["seen"].append(in_own_loop(replicas, model, loss, batch, scaler))
            else:
                own["seen"].append(replicas.backward(loss, batch))
            optimizer.step()
            deaths.at("update", checkpoints.step)
            own["count"] += 1 + job.instance * (variant == "counts")
            if variant == "collective":
                job.barrier()
            time.sleep(deaths.PAUSE)
            checkpoints.after_step()
            print("step", checkpoints.step, "in process", os.getpid(), file=sys.stderr)
            deaths.await_replacements(checkpoints.step)
        model.eval()
        factor = 1
        own["seen"].append(replicas.evaluate(loss, checking))
        scheduler.step()
        if best and loader.epoch == 1:
            best.save()

if job.instance == 0:
    seen = hashlib.sha256(repr(own).encode()).hexdigest()[:16]
    print(checkpoints.step, seen, podrun.torch.weights_hash(model))
