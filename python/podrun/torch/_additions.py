"""Tells a count of samples in a tensor or a float, and the sums beside it, from an average."""

import dis
import functools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from podrun.torch._reachable import parts_of
from podrun.torch._snapshot import Change, same_bits

LARGE = 1024
_MAX_ROUNDING = 0.01
_CONSTANTS, _BY_INDEX = ("LOAD_CONST", "LOAD_SMALL_INT"), ("index_add_", "scatter_add_")
_PASSED_OVER = ("SWAP", "EXTENDED_ARG")


def as_numbers(value: object) -> Tensor | None:
    if type(value) in (int, float) or isinstance(value, np.integer | np.floating):
        return torch.from_numpy(np.array(value))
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


@functools.lru_cache(4096)
def _counted_by_data(code: CodeType) -> set[str]:
    """Returns the names to which it adds other than a constant, or adds in a loop."""
    found = set()
    for part in parts_of(code):
        steps = [one for one in dis.get_instructions(part) if one.opname not in _PASSED_OVER]
        loops = [range(one.offset, one.argval) for one in steps if one.opname == "FOR_ITER"]
        for before, one, after in zip(steps, steps[1:], steps[2:], strict=False):
            if one.opname == "BINARY_OP" and one.argrepr in ("+", "+=") and "STORE" in after.opname:
                name, term = after.argval, before
            elif one.argval in ("add_", *_BY_INDEX):
                name, term = before.argval, after
            else:
                continue
            is_constant = term.opname in _CONSTANTS and one.argval not in _BY_INDEX
            if not is_constant or any(one.offset in loop for loop in loops):
                found.add(name)
    return found


def follows_data(change: Change, functions: Iterable[FunctionType]) -> bool:
    """Whether the code adds something of the samples to it. Values cannot tell that."""
    return any(change.key in _counted_by_data(one.__code__) for one in functions)


def whole_growth(change: Change) -> float:
    """Returns 0 for a fraction. The script may have scaled a count between the steps."""
    if (found := _term(change.old, change.new)) is None:
        return 0
    term, rounding = found
    is_whole = (term - (whole := term.round())).abs() <= rounding.clamp(max=_MAX_ROUNDING)
    return whole.sum().item() if (is_whole & (whole >= 0)).all() else 0


def is_count(change: Change, functions: Iterable[FunctionType]) -> bool:
    """Whether it may count samples, and not calls."""
    if (growth := whole_growth(change)) != 1:
        return growth > 1
    return torch.as_tensor(change.new).numel() > 1 or follows_data(change, functions)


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
