"""Refuses work that a loop does in each turn, and that is meant for each step."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import podrun

# Fewer numbers may point in one direction by chance.
_MIN_LEN = 6
_FIX = "the turns follow the layout, so do that only `if accelerator.sync_gradients`"


def check_rates(optimizers: list[Any], before: list[object] | None) -> list[object]:
    """Returns the learning rates. `before` are those of the step's turn before."""
    rates = [group.get("lr") for one in optimizers for group in one.param_groups]
    numbers: list[object] = [rate for rate in rates if not isinstance(rate, Tensor)]
    if before not in (None, numbers):
        raise podrun.Error(f"the loop changes the learning rate in the middle of a step; {_FIX}")
    return numbers


@contextmanager
def averages_checked(model: nn.Module, step: int) -> Iterator[None]:
    """Wraps a turn that is not its step's last. It is slow, so it looks in steps 4ⁿ only."""
    is_due = step.bit_count() == 1 and step.bit_length() % 2
    trained = (one for one in model.parameters() if one.requires_grad and one.ndim > 1)
    if not is_due or (weight := min(trained, key=Tensor.numel, default=None)) is None:
        yield
        return
    before = _alike(weight)
    yield
    after = _alike(weight)
    gone = [one for total, one in before.items() if total not in after]
    new = [one for total, one in after.items() if total not in before]
    if any(_is_average(old, one, _flat(weight)) for old in gone for one in new):
        raise podrun.Error(f"the loop updates an average of the weights in every turn; {_FIX}")


@torch.no_grad()
def _is_average(old: Tensor, new: Tensor, weight: Tensor) -> bool:
    """An average is close to the weight or moves straight towards it, unlike a gradient."""
    if max((old - weight).norm(), (new - weight).norm()) < weight.norm() / 4:
        return True
    moved, distance = new - old, weight - old
    return len(moved) >= _MIN_LEN and bool(torch.cosine_similarity(moved, distance, 0) > 0.9999)


@torch.no_grad()
def _alike(weight: Tensor) -> dict[float, Tensor]:
    """Returns copies of all tensors of its shape, by their sums."""
    gc.collect()
    tensors = [one for one in gc.get_objects() if type(one) in (Tensor, nn.Parameter)]
    dense = (one for one in tensors if one.layout == torch.strided and not one.is_nested)
    alike = (one for one in dense if one.shape == weight.shape and not one.is_meta)
    copies = (_flat(one) for one in alike if one.dtype == weight.dtype)
    return {float(one.double().sum()): one for one in copies}


def _flat(tensor: Tensor) -> Tensor:
    """With another shape, the copy is not found by the next search."""
    return tensor.detach().flatten().to("cpu", torch.float32, copy=True)
