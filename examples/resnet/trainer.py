"""The model on its devices: one training step, and one validation."""

import argparse
import copy
from typing import Any

import models
import recipe
import torch
from data import DATA_SETS, Samples, Synthetic
from torch import Tensor, nn

import podrun.torch

# ImageNet's, for values from 0 to 255. Batch norm makes up for other data's.
MEAN, DEVIATION = (123.68, 116.78, 103.94), (58.40, 57.12, 57.38)


def say(text: str) -> None:
    if podrun.init().instance == 0:
        print(text, flush=True)


class Origin:
    """The first part of a checkpoint, which tells whether the rest fits these flags."""

    def __init__(self, options: argparse.Namespace, names: tuple[str, ...]) -> None:
        self.flags = {name: getattr(options, name) for name in names}

    def state_dict(self) -> dict[str, Any]:
        return self.flags

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in (name for name in self.flags if saved[name] != self.flags[name]):
            change = f"the checkpoint has --{name.replace('_', '-')} {saved[name]}"
            if name in ("model", "optimizer"):
                raise podrun.CheckpointError(f"{change}; give that, or another directory")
            say(f"warning: {change}" + (", which still orders the data" if name == "seed" else ""))


class Trainer:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.num_classes = options, DATA_SETS[options.dataset].num_classes
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.half = (
            podrun.torch.half_precision(self.device) if options.precision == "mixed" else None
        )
        torch.manual_seed(options.seed)
        model = models.build(options.model, self.num_classes, options.bn_momentum, options.compile)
        self.model = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.replicas = self.validators = self._replicas(options.pipeline_cuts)
        if options.pipeline_cuts and not options.pipeline_validation_model:
            self.validators = self._replicas(cuts=[])
        self.optimizer = recipe.optimizer(options, self.model)
        # A checkpoint brings its own, and the flags win.
        groups = self.optimizer.param_groups
        self.settings = [{key: one[key] for key in one if key != "params"} for one in groups]
        self.scaler = torch.GradScaler(self.device, enabled=self.half is torch.float16)
        lacks_half = options.precision == "mixed" and not self.half
        why = ", since this processor has no half precision" if lacks_half else ""
        say(f"devices taken: {self.device}, computing in {self.half or torch.float32}{why}")
        if options.compile:
            self._compile()

    def step(self, batch: podrun.torch.Batch, rate: float) -> dict[str, float]:
        self.model.train()
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=True):
            group.update(settings, lr=rate)
        self.optimizer.zero_grad()
        means = self.replicas.backward(self._sums, batch, scaler=self.scaler)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return means

    def validate(self, loader: podrun.torch.Loader) -> dict[str, float]:
        self.model.eval()
        return self.validators.evaluate(self._sums, loader)

    def _replicas(self, cuts: list[str]) -> podrun.torch.Replicas[nn.Module]:
        share = self.options.available_memory_proportion
        return podrun.torch.Replicas(self.model, cut_after=cuts, available_memory_proportion=share)

    def _sums(self, model: nn.Module, micro_batch: list[Tensor]) -> tuple[dict[str, Tensor], int]:
        images, labels = micro_batch
        mean, deviation = torch.tensor([MEAN, DEVIATION], device=images.device).view(2, 3, 1, 1)
        images = (images.contiguous(memory_format=torch.channels_last) - mean) / deviation
        with torch.autocast(self.device, self.half, enabled=self.half is not None):
            scores = model(images).float()
        smoothing = self.options.label_smoothing if model.training else 0
        loss = nn.functional.cross_entropy(
            scores, labels, reduction="sum", label_smoothing=smoothing
        )
        name = "train_accuracy" if model.training else "accuracy"
        return {"loss": loss, name: (scores.argmax(1) == labels).sum()}, len(labels)

    def _compile(self) -> None:
        """On made-up data, so that MLPerf's clock need not run yet."""
        options, weights = self.options, copy.deepcopy(self.model.state_dict())
        size = options.micro_batch_size * options.num_replicas
        images = Synthetic(size, options.image_size, self.num_classes)
        batches = loader(options, images, global_batch_size=size)
        if options.training:
            self.replicas.backward(self._sums, next(iter(batches)))
        if options.validation:
            self.validate(batches)
        self.model.load_state_dict(weights)


def loader(options: argparse.Namespace, data: Samples, **more: Any) -> podrun.torch.Loader:
    names = ("global_batch_size", "micro_batch_size", "seed", "num_workers")
    return podrun.torch.Loader(data, **{name: getattr(options, name) for name in names} | more)
