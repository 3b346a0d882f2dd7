"""Keeps what a script's hooks change on instance 0 only, such as the best score so far.

If that instance dies, another one writes the checkpoint, which must still have those values.
"""

import math
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch

from podrun import _native, _recovery
from podrun._patches.torch import tree_leaves
from podrun._values.attributes import summarize
from podrun.torch._packing import packed, unpacked

# A larger value would slow every evaluation down.
_MAX_NUMBERS = 2**20
_ARRAYS = torch.Tensor, np.ndarray


class _Kept(NamedTuple):
    value: Any
    own_summary: str
    own_length: int


class FirstInstance:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[str, _Kept] = {}

    def follow(self, present: Mapping[str, Any]) -> None:
        """All instances call it, with their values."""

        def exchange() -> None:
            if _recovery.is_short() or (job := _native.members()).num_instances == 1:
                return
            own = {key: summarize(one) for key, one in present.items()}
            first, *others = job.all_gather_object(own)
            keys = [key for key in first if any(it.get(key) != first[key] for it in others)]
            sent = [key for key in keys * (job.instance == 0) if _is_small_data(present[key])]
            values = job.all_gather_object({key: packed(present[key]) for key in sent})[0]
            self._kept = {
                key: _Kept(one, own.get(key, ""), _length(present.get(key)))
                for key, one in values.items()
                if first[key] != own.get(key)
            }

        _recovery.repeat(exchange)

    def values(self, present: Mapping[str, Any]) -> dict[str, Any]:
        """Returns what instance 0 has in place of this one's values."""
        found = {}
        for key, (value, summary, length) in self._kept.items():
            if key not in present or summarize(present[key]) == summary:
                found[key] = unpacked(value, self._device)
            elif type(value) is list and _length(present[key]) > length:
                found[key] = unpacked(value, self._device) + present[key][length:]
        return found


def own_copy_of_weights(callbacks: Mapping[str, object], model: torch.nn.Module) -> str | None:
    """Names one that differs between the instances, such as an average. A collective call."""
    least = sum(one.numel() for one in model.parameters() if one.requires_grad) / 2
    own = {}
    for name, callback in callbacks.items():
        for key, value in vars(callback).items():
            held = tree_leaves(value)
            held += [
                it for one in held if isinstance(one, torch.nn.Module) for it in one.parameters()
            ]
            if sum(one.numel() for one in held if isinstance(one, torch.Tensor)) >= least:
                own[f"{name}.{key}"] = [
                    summarize(it) for it in held if isinstance(it, torch.Tensor)
                ]
    parts = _recovery.repeat(lambda: _native.members().all_gather_object(own))
    names = {name for one in parts for name in one}
    return min(
        (it for it in names if any(one.get(it) != own.get(it) for one in parts)), default=None
    )


def _length(value: object) -> int:
    return len(value) if type(value) is list else 0


def _is_small_data(value: object) -> bool:
    leaves = tree_leaves(value)
    is_data = all(isinstance(one, (Number, str, type(None), *_ARRAYS)) for one in leaves)
    sizes = (math.prod(one.shape) if isinstance(one, _ARRAYS) else 1 for one in leaves)
    return is_data and sum(sizes) <= _MAX_NUMBERS
