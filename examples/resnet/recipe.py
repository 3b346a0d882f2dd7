"""The optimizers, and the learning rate over time."""

import argparse
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

END_RATE, POWER = 1e-4, 2
"""Of the polynomial decay, as MLPerf's rules fix them."""

SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "constant": lambda peak, done: peak,
    "cosine": lambda peak, done: peak * (1 + math.cos(math.pi * done)) / 2,
    "polynomial": lambda peak, done: END_RATE + (peak - END_RATE) * (1 - done) ** POWER,
}
SCHEDULES["stepped-cosine"] = SCHEDULES["cosine"]


def decay_epochs(options: argparse.Namespace) -> float:
    rest: float = max(options.num_epochs - options.warmup_epochs, 0)
    return rest if options.decay_epochs is None else float(options.decay_epochs)


def learning_rate(options: argparse.Namespace, step: int, steps_per_epoch: int) -> float:
    """It rises in a line during the warm-up. A stepped schedule then changes once in an epoch."""
    peak: float = options.learning_rate
    if step + 1 < options.warmup_epochs * steps_per_epoch:
        return peak * (step + 1) / float(options.warmup_epochs * steps_per_epoch)
    is_stepped = options.schedule.startswith("stepped")
    epochs = step // steps_per_epoch if is_stepped else step / steps_per_epoch
    done = max(epochs - options.warmup_epochs, 0) / max(decay_epochs(options), 1e-9)
    return SCHEDULES[options.schedule](peak, min(done, 1))


class Lars(torch.optim.Optimizer):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017), in MLPerf's form."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float, eta: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "eta": eta})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weights in (one for one in group["params"] if one.grad is not None):
                update = weights.grad.add(weights, alpha=group["weight_decay"])
                if group["is_scaled"]:
                    size, slope = weights.norm(), weights.grad.norm()
                    trust = group["eta"] * size / (slope + group["weight_decay"] * size)
                    update *= torch.where((size > 0) & (slope > 0), trust, 1)
                state = self.state[weights]
                velocity = state.setdefault("velocity", torch.zeros_like(weights))
                weights -= velocity.mul_(group["momentum"]).add_(update, alpha=group["lr"])


def optimizer(options: argparse.Namespace, model: nn.Module) -> torch.optim.Optimizer:
    """Batch norm's parameters and the biases have no decay, and LARS does not scale them."""
    kernels = [one for one in model.parameters() if one.dim() > 1]
    others = [one for one in model.parameters() if one.dim() <= 1]
    groups: list[dict[str, Any]] = [
        {"params": kernels, "weight_decay": options.weight_decay, "is_scaled": True},
        {"params": others, "weight_decay": 0.0, "is_scaled": False},
    ]
    if options.optimizer == "lars":
        return Lars(groups, options.momentum, options.lars_eta)
    return torch.optim.SGD(groups, momentum=options.momentum)
