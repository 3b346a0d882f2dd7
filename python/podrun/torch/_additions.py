"""Tells a count of samples in a tensor or a float, and the sums beside it, from an average."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from podrun.torch._snapshot import Change, same_bits

LARGE = 1024
_MAX_ROUNDING = 0.01


def as_numbers(value: object) -> Tensor | None:
    if type(value) in (int, float):
        return torch.tensor(value, dtype=torch.int64 if type(value) is int else torch.float64)
    is_number = isinstance(value, Tensor) and value.dtype != torch.bool and not value.is_complex()
    return value if isinstance(value, Tensor) and is_number else None


def _term(old: object, new: object) -> tuple[Tensor, Tensor] | None:
    """Returns what has been added, and how far rounding may have moved that."""
    before, after = as_numbers(old), as_numbers(new)
    if before is None or after is None or before.shape != after.shape:
        return None
    unit = torch.finfo(after.dtype).eps if after.is_floating_point() else 0
    before, after = before.to(after.device, torch.float64), after.double()
    return after - before, 2 * unit * torch.maximum(before.abs(), after.abs())


def is_count(change: Change) -> bool:
    """The script may have scaled it between the steps, so only its growth is whole."""
    if (found := _term(change.old, change.new)) is None:
        return False
    term, rounding = found
    is_whole = (term - (whole := term.round())).abs() <= rounding.clamp(max=_MAX_ROUNDING)
    return bool((is_whole & (whole >= 0)).all() and whole.sum() > 1)


def only_adds(
    change: Change, state: list[Change], changes_from: Callable[[Any], Mapping[str, Any]]
) -> bool:
    """`changes_from` runs the micro-batch with that value, and returns the new values by name."""
    if (first := _term(change.old, change.new)) is None:
        return False

    def adds_the_same(start: Any) -> bool:
        found = changes_from(start)
        again = _term(start, found.get(change.name))
        others = (_is_same(one.new, found.get(one.name)) for one in state if one is not change)
        if again is None or not all(others):
            return False
        return bool(((again[0] - first[0]).abs() <= again[1] + first[1]).all())

    # An index into a queue must not get out of range, so the usual value comes first.
    if not adds_the_same(change.new):
        return False
    # A maximum that stands has added nothing, like a sum of zeros, but not from far below.
    if not first[0].any():
        far = LARGE * (int(torch.as_tensor(change.new).abs().nan_to_num(0, 0).max()) + 1)
        return adds_the_same(change.new + far) and adds_the_same(change.new - far)
    # A slow moving average shows only from far away.
    return not first[1].any() or adds_the_same(change.new + LARGE * first[0].abs().max().item())


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return same_bits(one, other)
    return repr(one) == repr(other)
