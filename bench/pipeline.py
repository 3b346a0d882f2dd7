"""Times a model cut into two stages on two devices, beside the uncut model on one.

It needs the podrun package with torchvision, and two free cores. The rows take turns.
"""

import argparse
import statistics
import subprocess
import sys
import time

import torch
from replicas import loss, summary
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet50
from torchvision.models.resnet import BasicBlock

import podrun.torch

MICRO_BATCHES = 16
# The cut, the size of a micro-batch, and that of an image.
MODELS = {"4 equal blocks": ("2", 32, 32), "ResNet-50": ("layer2.3", 4, 96)}


def build(name: str) -> nn.Module:
    if name == "ResNet-50":
        return resnet50(num_classes=10)  # type: ignore[no-any-return]
    blocks = (BasicBlock(16, 16) for _ in range(4))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    return nn.Sequential(nn.Conv2d(3, 16, 1), *blocks, *head)


def measure(name: str, steps: int) -> None:
    """Prints the images per second of training and of validation, and the weights' hash."""
    job, (cut, micro_size, image_size) = podrun.torch.init(), MODELS[name]
    torch.manual_seed(0)
    size = micro_size * MICRO_BATCHES
    data = TensorDataset(torch.randn(size, 3, image_size, image_size), torch.randint(10, (size,)))
    (batch,) = podrun.torch.Loader(data, global_batch_size=size, micro_batch_size=micro_size)
    model = build(name)
    replicas = podrun.torch.Replicas(model, cut_after=[cut] * (job.devices_per_replica - 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    training, validation = [], []
    for _ in range(1 + steps):
        start = time.perf_counter()
        model.train()
        optimizer.zero_grad()
        replicas.backward(loss, batch)
        optimizer.step()
        training.append((middle := time.perf_counter()) - start)
        model.eval()
        replicas.evaluate(loss, [batch])
        validation.append(time.perf_counter() - middle)
    speeds = (size / statistics.median(times[1:]) for times in (training, validation))
    print(*speeds, podrun.torch.weights_hash(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--measure", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.steps)

    def run(name: str, devices: int) -> list[str]:
        launcher = ["podrun", "run", "--no-tags", f"--devices-per-replica={devices}"]
        program = [sys.executable, __file__, f"--steps={options.steps}", f"--measure={name}"]
        return subprocess.check_output(launcher + program, text=True).split()

    print("| model | work | one stage | two stages | ratio |\n|---|---|--:|--:|--:|")
    for name in MODELS:
        rounds = [(run(name, 1), run(name, 2)) for _ in range(options.rounds)]
        if len({run[2] for pair in rounds for run in pair}) > 1:
            sys.exit(f"{name}: the weights differ")
        for column, work in enumerate(("training", "validation")):
            one, two = ([float(pair[side][column]) for pair in rounds] for side in (0, 1))
            ratios = [cut / uncut for uncut, cut in zip(one, two, strict=True)]
            speeds = f"{statistics.median(one):.0f} | {statistics.median(two):.0f}"
            print(f"| {name} | {work} | {speeds} | {summary(ratios, 2)} |")


if __name__ == "__main__":
    main()
