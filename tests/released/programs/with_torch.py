"""Trains up to step argv[2], with checkpoints in argv[1]. First prints what it has resumed."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import podrun.torch

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
loader = podrun.torch.Loader(
    torch.arange(120.0).view(40, 3), global_batch_size=8, micro_batch_size=4, shuffle=True
)
replicas, generator, own = podrun.torch.Replicas(model), np.random.default_rng(1), {}
state = {"model": model, "optimizer": optimizer, "loader": loader, "generator": generator}


def show():
    moments = [one["exp_avg"].flatten()[0].item() for one in optimizer.state.values()]
    print(checkpoints.step, podrun.torch.weights_hash(model), moments, loader.state_dict(), own)
    print(generator.bit_generator.state["state"], torch.get_rng_state().sum().item())


with podrun.Checkpoints(sys.argv[1], state | {"own": own}) as checkpoints:
    show()
    while checkpoints.step < int(sys.argv[2]):
        for batch in loader:
            optimizer.zero_grad()
            replicas.backward(lambda model, x: (model(x).square().sum(), len(x)), batch)
            optimizer.step()
            own["kinds"] = (
                None,
                True,
                2**70,
                float("inf"),
                "é",
                b"\0",
                Path("a"),
                [1],
                {2},
                {3: 4},
            )
            own["arrays"] = [np.arange(2, dtype="u1"), torch.ones(1, dtype=torch.bfloat16)]
            own["draws"] = [generator.integers(100).item(), torch.randint(100, ()).item()]
            checkpoints.after_step()
            if checkpoints.step == int(sys.argv[2]):
                break
    show()
