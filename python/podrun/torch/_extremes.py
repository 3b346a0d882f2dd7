"""Tells a running maximum or minimum from an average, by starting it from far above and below."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from podrun.torch._additions import LARGE, as_numbers
from podrun.torch._snapshot import MISSING, Change, InPlaceWrite
from podrun.torch._updates import is_real

Probe: TypeAlias = Callable[[Mapping[Change, Any]], Mapping[str, Any] | None]
"""It runs the micro-batch from those values, and returns the new ones by name, or None."""


def signs_of(changes: list[Change], state: list[Change], run_from: Probe) -> dict[str, int]:
    """Returns 1 for each maximum among `changes`, and -1 for each minimum."""

    def probe(starts: Mapping[Change, Any]) -> Mapping[str, Any] | None:
        """A first call may only set the state up, so this is a second one."""
        return run_from({one: starts.get(one, one.new) for one in state})

    changes = [one for one in changes if not _may_be_key(one, state)]
    found = {}
    for sign in (1, -1):
        beyond = {one: _beyond(one.new, sign) for one in changes if _has_moved(one, sign)}
        # One call rules out all moving averages, of which quantization has hundreds.
        together = (probe(beyond) if len(beyond) > 1 else None) or {}
        for change, far in beyond.items():
            if _has_come_back(far, together.get(change.name), sign):
                continue
            if (after := probe({change: far})) is None or not _stays(far, after.get(change.name)):
                continue
            # A value that is set only once stays on both sides.
            far = _beyond(change.new, -sign)
            if _has_come_back(far, (probe({change: far}) or {}).get(change.name), -sign):
                found[change.name] = sign
    return found


def _may_be_key(change: Change, state: list[Change]) -> bool:
    """A length must stay with the table that was computed for it."""
    beside = (one for one in state if one.scope.prefix == change.scope.prefix)
    assigned = (as_numbers(one.new) for one in beside if not isinstance(one, InPlaceWrite))
    return type(change.new) is int and any(one is None or one.ndim for one in assigned)


def _has_moved(change: Change, sign: int) -> bool:
    old, new = as_numbers(change.old), as_numbers(change.new)
    if new is None or not new.numel():
        return False
    if old is None or old.shape != new.shape:
        is_first = change.old is None or change.old is MISSING or old is not None
        return is_first and new.ndim <= 1
    old = old.to(new.device)
    return bool((new >= old if sign > 0 else new <= old).all())


def _beyond(value: Any, sign: int) -> Any:
    """A whole number may be an index, so it moves by no more than a step would move it."""
    if not is_real(value):
        return value + sign
    far = sign * LARGE * (torch.as_tensor(value).abs().nan_to_num(0, 0).max().item() + 1)
    return torch.ones_like(value) * far if isinstance(value, Tensor) else far


def _pair(start: object, end: object) -> tuple[Tensor, Tensor] | None:
    first, second = as_numbers(start), as_numbers(end)
    if first is None or second is None or first.shape != second.shape:
        return None
    return first.to(second.device), second


def _stays(start: object, end: object) -> bool:
    pair = _pair(start, end)
    return end is None or (pair is not None and bool((pair[0] == pair[1]).all()))


def _has_come_back(start: object, end: object, sign: int) -> bool:
    if (pair := _pair(start, end)) is None:
        return False
    return bool((pair[1] < pair[0] if sign > 0 else pair[1] > pair[0]).any())
