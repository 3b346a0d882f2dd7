"""What the scripts for Transformers, Lightning and Accelerate share.

Each runs the scenarios that its arguments name, and prints a line of JSON for each. `FORM` says
whose classes it takes: the framework's, or with "named" podrun's.
"""

import hashlib
import json
import os
import signal
import sys
import time

import deaths
import torch
from torch import nn

IS_NAMED = os.environ.get("FORM") == "named"
GLOBAL_BATCH = 20
NAMED = {"global_batch_size": GLOBAL_BATCH} if IS_NAMED else {}
INSTANCE = int(os.environ.get("RANK", 0))
if "PODRUN_SHARD" in os.environ:
    import podrun.torch

    # These models' layers would be too small to be sharded.
    podrun.torch._gradient_hooks._MIN_LEN = 100


def digest(*values):
    found = hashlib.sha256()
    for value in values:
        tensors = value.state_dict().values() if isinstance(value, nn.Module) else [value]
        for one in tensors:
            is_tensor = isinstance(one, torch.Tensor)
            found.update(repr(one.double().tolist() if is_tensor else one).encode())
    return found.hexdigest()[:16]


def flat(model):
    return torch.cat([one.detach().flatten() for one in model.parameters()])


def net(is_random=True):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(128), nn.Dropout(0.2)] if is_random else []
    return nn.Sequential(nn.Linear(128, 128), *middle, nn.Tanh(), nn.Linear(128, 3))


class Points(torch.utils.data.Dataset):
    """With 46, the last step has a full micro-batch and a short one."""

    def __init__(self, count=46, noise=0.1):
        self.points = torch.randn(count, 128, generator=torch.Generator().manual_seed(count))
        self.noise = noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        point = self.points[index]
        return point + self.noise * torch.randn(128), point[:3].argmax()


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[at] for at in range(len(self.samples)))


def count_samples(*loaders):
    """Reads a trainer's loaders, or makes them first, from a file that never gathers."""
    made = (one() if callable(one) else one for one in loaders)
    return [sum(len(batch["input_ids"]) for batch in one) for one in made]


def interrupt(step):
    """`STOP_AT` asks for a save at that step. See `deaths.py` too."""
    if step == int(os.environ.get("STOP_AT", -1)) and INSTANCE == 0:
        os.kill(os.getpid(), signal.SIGUSR1)
    deaths.at("step", step)
    time.sleep(deaths.PAUSE)
    deaths.await_replacements(step)


def main(scenarios):
    for name in sys.argv[1:]:
        try:
            result = scenarios[name]()
        except (RuntimeError, ValueError) as error:
            if not name.startswith("refused"):
                raise
            result = str(error)
        print(f"\nresult {json.dumps([name, result])}", flush=True)
