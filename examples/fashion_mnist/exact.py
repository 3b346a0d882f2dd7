"""Trains a small convolutional network on Fashion-MNIST, to the same weights on any layout.

python exact.py
podrun run -n 3 -r 4 python exact.py
"""

import argparse
from pathlib import Path

import torch
from fashion_mnist import DEBIAN_FOLDER, load
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import podrun.torch


class Flipped(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        image, label = (tensor[index] for tensor in self.tensors)
        return image.flip(-1) if torch.rand(()) < 0.5 else image, label


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 7 * 7, 10)),
    )


def sums(model: nn.Module, micro_batch: list[Tensor]) -> tuple[dict[str, Tensor], int]:
    images, labels = micro_batch
    scores = model(images)
    loss = nn.functional.cross_entropy(scores, labels, reduction="sum")
    return {"loss": loss, "accuracy": (scores.argmax(1) == labels).sum()}, len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on Fashion-MNIST with podrun.torch.")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    job = podrun.torch.init()
    torch.manual_seed(options.seed)
    training = Flipped(*map(torch.from_numpy, load(options.data, "train")))
    test = map(torch.from_numpy, load(options.data, "t10k"))
    loader = podrun.torch.Loader(training, global_batch_size=256, micro_batch_size=32, shuffle=True)
    held_out = podrun.torch.Loader(
        TensorDataset(*test), global_batch_size=2000, micro_batch_size=250
    )
    model = network().to("cuda" if torch.cuda.is_available() else "cpu")
    replicas = podrun.torch.Replicas(model)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, options.epochs * len(loader))

    for epoch in range(options.epochs):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            replicas.backward(sums, batch)
            optimizer.step()
            scheduler.step()
        model.eval()
        accuracy = replicas.evaluate(sums, held_out)["accuracy"]
        if job.instance == 0:
            digest = podrun.torch.weights_hash(model)
            print(f"epoch={epoch + 1} accuracy={accuracy:.4f} weights={digest}")


if __name__ == "__main__":
    main()
