"""Times training steps in one job: exact training and DDP take turns, step by step.

Each has its own copy of the model, the same samples, and SGD with momentum. All have podrun's
settings of threads and of the allocator. Instance 0 prints JSON: milliseconds, or peak MiB.
"""

import argparse
import copy
import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import podrun.torch

sys.path.insert(0, str(Path(__file__).parents[3] / "examples/resnet"))

# DDP lays its buckets out anew in its second step.
WARM_UP_STEPS = 3
DDP = {
    "Gloo": ("gloo", 25),
    "Gloo, small buckets": ("gloo", 2),
    "back end": ("podrun", 25),
}


def model_and_sample(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """With the shape of a micro-batch."""
    if name == "dense":
        layers = [
            one for _ in range(24) for one in (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.ReLU())
        ]
        return nn.Sequential(*layers, nn.Linear(1024, 10)), (8, 1024)
    from models import MODELS

    shape = {"resnet8": (32, 3, 32, 32), "resnet50": (2, 3, 224, 224)}[name]
    return MODELS[name](10 if name == "resnet8" else 1000), shape


def loss(model: nn.Module, micro_batch: list[Tensor]) -> tuple[Tensor, int]:
    inputs, labels = micro_batch
    return nn.functional.cross_entropy(model(inputs), labels, reduction="sum"), len(labels)


def exact_backward(
    model: nn.Module, data: TensorDataset, size: int, count: int
) -> Callable[[], object]:
    replicas = podrun.torch.Replicas(model)
    batches = iter(podrun.torch.Loader(data, global_batch_size=size * count, micro_batch_size=size))
    return lambda: replicas.backward(loss, next(batches))


def ddp_backward(
    model: nn.Module, data: TensorDataset, size: int, count: int, name: str
) -> Callable[[], object]:
    job, (backend, bucket_mib) = podrun.init(), DDP[name]
    wrapped = nn.parallel.DistributedDataParallel(
        model,
        process_group=dist.new_group(backend=backend),
        bucket_cap_mb=bucket_mib,
        gradient_as_bucket_view=True,
        forward_sync_buffers=False,
    )
    share = count // job.num_instances
    own = np.arange(len(data)).reshape(-1, job.num_instances, share, size)[:, job.instance]
    micro_batches = iter(DataLoader(data, batch_sampler=own.reshape(-1, size).tolist()))

    def backward() -> None:
        for left in reversed(range(share)):
            with wrapped.no_sync() if left else nullcontext():
                (loss(wrapped, next(micro_batches))[0] / (share * size)).backward()

    return backward


def check_gradients(models: dict[str, nn.Module]) -> None:
    flat = {
        name: torch.cat([one.grad.flatten() for one in model.parameters() if one.grad is not None])
        for name, model in models.items()
    }
    first = next(iter(flat.values()))
    for name, gradients in flat.items():
        if not (gradients - first).norm() < 1e-4 * first.norm():
            sys.exit(f"the gradients of {name} are not those of the others")


def kib(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"{name}:")[1].split()[0])


def peak_mib() -> float:
    """This process's own at its peak, and its share of what instances share. Not its files."""
    own = kib("status", "VmHWM") - kib("status", "RssFile") - kib("status", "RssShmem")
    return (own + kib("smaps_rollup", "Pss_Shmem")) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet8", "resnet50", "dense"])
    parser.add_argument("micro_batches", type=int, help="in a step, on all instances together")
    parser.add_argument("steps", type=int)
    parser.add_argument("contenders", nargs="+", choices=["podrun", *DDP])
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    job, count, steps = podrun.torch.init(), options.micro_batches, WARM_UP_STEPS + options.steps
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, (size, *sample) = model_and_sample(options.model)
    inputs = torch.randn(count * size, *sample).repeat(steps, *[1] * len(sample))
    data = TensorDataset(inputs, torch.randint(10, [len(inputs)]))
    models = {name: copy.deepcopy(model) for name in options.contenders[1:]}
    models[options.contenders[0]] = model
    sides = {
        name: (
            ddp_backward(one, data, size, count, name)
            if name in DDP
            else exact_backward(one, data, size, count),
            torch.optim.SGD(one.parameters(), 1e-4, momentum=0.9),
        )
        for name, one in models.items()
    }
    millis = np.zeros((len(sides), steps))
    for step in range(steps):
        for place, (backward, optimizer) in enumerate(sides.values()):
            job.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            backward()
            optimizer.step()
            millis[place, step] = (time.perf_counter() - start) * 1000
        if step == 0 and len(models) > 1:
            check_gradients(models)
    results = job.all_reduce(millis, "max")[:, WARM_UP_STEPS:]
    if options.memory:
        results = job.all_reduce(np.array([[peak_mib()]]))
    if job.instance == 0:
        gradients_mib = sum(one.nbytes for one in model.parameters()) / 2**20
        print(
            json.dumps(
                {
                    "values": dict(zip(sides, results.tolist(), strict=True)),
                    "gradients_mib": gradients_mib,
                }
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
