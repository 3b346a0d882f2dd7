"""Measures peak memory and throughput at several available memory proportions.

It needs the podrun package with torchvision. Each row is a job of one replica, under a limit.
"""

import argparse
import functools
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from replicas import loss
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchvision.models import resnet50, resnext50_32x4d
from torchvision.models.resnet import Bottleneck

import podrun.torch

PROPORTIONS = ["0.1", "0.25", "0.5", "0.9"]
PEER = "torch.utils.checkpoint"
# The rows, the size of a micro-batch, and the limit in MiB.
WORK = {
    "ResNet-50, training": ([*PROPORTIONS, PEER], 16, 3584),
    "ResNeXt-50, inference": (PROPORTIONS, 64, 2048),
}


def resident_mib(field: str) -> int:
    found = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[0]) >> 10


def measure(work: str, row: str, image_size: int) -> None:
    podrun.torch.init()
    torch.manual_seed(0)
    size, is_training = WORK[work][1], "training" in work
    model = (resnet50() if is_training else resnext50_32x4d()).train(is_training)
    model.to(memory_format=torch.channels_last)
    for block in model.modules():
        if row == PEER and isinstance(block, Bottleneck):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    proportion = None if row == PEER else float(row)
    replicas = podrun.torch.Replicas(model, available_memory_proportion=proportion)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(size: int, image_size: int) -> float:
        images = torch.randn(size, 3, image_size, image_size)
        data = TensorDataset(images, torch.randint(1000, (size,)))
        (batch,) = podrun.torch.Loader(data, global_batch_size=size, micro_batch_size=size)
        start = time.perf_counter()
        if is_training:
            optimizer.zero_grad()
            replicas.backward(loss, batch)
            optimizer.step()
        else:
            replicas.evaluate(loss, [batch])
        return size / (time.perf_counter() - start)

    step(2, 32)
    without_activations = resident_mib("VmHWM")
    speed = max(step(size, image_size) for _ in range(2))
    peak, weights = resident_mib("VmHWM"), podrun.torch.weights_hash(model)
    allowed = f"{proportion * WORK[work][2]:.0f}" if proportion else ""
    figures = f"{allowed} | {peak - without_activations} | {peak} | {speed:.2f}"
    print(f"| {work} | {row} | {figures} | {weights[:8] * is_training} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        work, row = options.measure
        return measure(work, row, options.image_size)
    print(
        "| work | proportion | allowed MiB | added MiB | peak MiB | images per second | weights |"
    )
    print("|---|---|--:|--:|--:|--:|---|", flush=True)
    for work, (rows, _, limit) in WORK.items():
        for row in rows:
            launcher = ["podrun", "run", "--no-tags", f"--memory-limit={limit}MiB", sys.executable]
            program = [__file__, f"--image-size={options.image_size}", "--measure", work, row]
            subprocess.run(launcher + program, check=True)


if __name__ == "__main__":
    main()
