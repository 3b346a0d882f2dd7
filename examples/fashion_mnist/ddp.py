"""Trains a small convolutional network on Fashion-MNIST with DistributedDataParallel on Gloo.

It is an ordinary torchrun script, and knows nothing of podrun. Either of these runs it:

    podrun run -n 2 python ddp.py
    torchrun --nproc-per-node 2 ddp.py
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from fashion_mnist import DEBIAN_FOLDER, load
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Each process takes a share of the images."""
    share = slice(dist.get_rank(), None, dist.get_world_size())
    with torch.no_grad():
        correct = (model(images[share]).argmax(1) == labels[share]).sum()
    dist.all_reduce(correct)
    return int(correct) / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on Fashion-MNIST with DDP.")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    training = TensorDataset(*map(torch.from_numpy, load(options.data, "train")))
    test = [*map(torch.from_numpy, load(options.data, "t10k"))]

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    sampler: DistributedSampler[tuple[Tensor, ...]] = DistributedSampler(training)
    loader = DataLoader(training, batch_size=64, sampler=sampler)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            torch.autograd.backward(nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
        score = accuracy(model.module, *test)
        if dist.get_rank() == 0:
            print(f"epoch={epoch + 1} accuracy={score:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
