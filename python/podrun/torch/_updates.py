"""Combines the micro-batches' changes to one piece of state, in the order of their numbers.

A count of samples gets the sum of its changes, a running maximum the largest value, and other real
numbers their mean. Of anything else, or each element of it, the last value stays.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from podrun._patches.torch import tree_map_only
from podrun.torch._reachable import Reachable
from podrun.torch._snapshot import MISSING, Change, InPlaceWrite, as_tensor, overwrite, same_bits


class Update(NamedTuple):
    """One micro-batch's new value, on the CPU."""

    prefix: str
    """The prefix of its `Scope`."""
    key: Any
    value: Any
    indices: Tensor | None = None
    """If only some elements were written in place: their flat indices."""
    is_in_place: bool = False
    is_indexed: bool = False
    """Whether the write was by index, so that an unchanged zero was skipped, not recomputed."""
    is_buffer: bool = False
    is_count: bool = False
    extreme: int = 0
    """1 for a running maximum, and -1 for a minimum."""

    @classmethod
    def of(cls, change: Change, reachable: Reachable, is_indexed: bool) -> "Update":
        value = tree_map_only(Tensor, lambda one: one.detach().to("cpu", copy=True), change.new)
        prefix, key = change.scope.prefix, change.key
        if not isinstance(change, InPlaceWrite):
            owner = reachable.modules.get(prefix[:-1])
            return cls(prefix, key, value, is_buffer=owner is not None and key in owner._buffers)
        if (is_indexed or is_real(value)) and value.shape == change.old.shape:
            indices = (value != change.old.cpu()).flatten().nonzero().flatten()
            if len(indices) < value.numel():
                return cls(prefix, key, value.flatten()[indices], indices, True, is_indexed)
        return cls(prefix, key, value, None, True, is_indexed)

    def equals(self, other: "Update") -> bool:
        pairs = zip(self[2:4], other[2:4], strict=True)
        return self[4:] == other[4:] and all(
            same_bits(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b
            for a, b in pairs
        )


def is_real(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)


def apply(
    reachable: Reachable, by_micro_batch: Mapping[int, Mapping[str, Update]], device: torch.device
) -> None:
    by_name: dict[str, list[Update]] = defaultdict(list)
    for index in sorted(by_micro_batch):
        for name, update in by_micro_batch[index].items():
            by_name[name].append(update)
    # A table and the length that it was computed for must come from one micro-batch.
    with_key = {updates[0].prefix for updates in by_name.values() if _is_key(updates)}
    scopes = defaultdict(list)
    for scope in reachable.scopes:
        scopes[scope.prefix].append(scope.entries)
    for name, updates in by_name.items():
        last = updates[-1]
        prefix, key = last.prefix, last.key
        if not (candidates := scopes.get(prefix)):
            raise RuntimeError(
                f"the function changes {name}, which this instance does not have; build the same "
                "model and function on all instances"
            )
        entries = next((one for one in candidates if key in one), None)
        old = MISSING if entries is None else as_tensor(entries[key])
        if entries is None and last.is_buffer:
            # Another instance has registered it, and only the buffer's value has travelled.
            entries = candidates[1]
        takes_last = prefix in with_key and not (last.is_in_place or last.extreme)
        value = last.value if takes_last else _combined(old, updates)
        if last.is_in_place and isinstance(old, Tensor):
            overwrite(old, value)
        else:
            target_device = old.device if isinstance(old, Tensor) else device
            target = candidates[0] if entries is None else entries
            target[key] = tree_map_only(Tensor, methodcaller("to", target_device), value)


def _is_key(updates: list[Update]) -> bool:
    values = [update.value for update in updates]
    are_whole = all(type(one.value) is int and not (one.is_count or one.extreme) for one in updates)
    return are_whole and len(set(values)) > 1


def _combined(old: Any, updates: list[Update]) -> Any:
    values = [update.value for update in updates]
    if (sign := updates[0].extreme) or any(update.is_count for update in updates):
        start = old.cpu() if isinstance(old, Tensor) else old
        wholes = [_whole(start, update) for update in updates]
        return extreme(wholes, sign) if sign else start + sum(one - start for one in wholes)
    if updates[-1].is_indexed and not is_real(values[-1]):
        return functools.reduce(_whole, updates, old.cpu())
    if not all(map(is_real, values)) or len({*map(type, values)}) > 1:
        return values[-1]
    if isinstance(values[0], float):
        return values[0] if len(set(values)) == 1 else math.fsum(values) / len(values)
    if any(update.indices is not None for update in updates):
        return _mean_of_parts(old.detach().cpu(), updates)
    if len({(one.shape, one.dtype) for one in values}) > 1:
        return values[-1]
    return _mean(values)


def _whole(old: Any, update: Update) -> Any:
    if update.indices is None:
        return update.value
    return old.flatten().index_put((update.indices,), update.value).view(old.shape)


def extreme(values: list[Any], sign: int) -> Any:
    """Returns their maximum for a positive sign, and otherwise their minimum, for each element."""
    if not any(getattr(one, "ndim", 0) for one in values):
        return (max if sign > 0 else min)(values)
    library: Any = torch if isinstance(values[-1], Tensor) else np
    arrays = map(library.asarray, values)
    return functools.reduce(library.maximum if sign > 0 else library.minimum, arrays)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _mean(values: list[Tensor]) -> Tensor:
    """Returns the mean. Where all agree, such as on an infinity, that value stays as it is."""
    total, is_agreed = _wide(values[0]).clone(), torch.ones_like(values[0], dtype=torch.bool)
    for value in values[1:]:
        total += value
        is_agreed &= value == values[0]
    return torch.where(is_agreed, values[0], (total / len(values)).to(values[0].dtype))


def _mean_of_parts(old: Tensor, updates: Iterable[Update]) -> Tensor:
    """Each element's mean over the micro-batches that wrote it, as for the rows of a table."""
    flat, updates = old.flatten(), list(updates)
    everywhere = torch.arange(len(flat)) if any(one.indices is None for one in updates) else None
    parts = [everywhere if one.indices is None else one.indices for one in updates]
    indices, positions = torch.cat(parts).unique(return_inverse=True)  # type: ignore[arg-type]
    values = _wide(torch.cat([one.value.flatten() for one in updates]))
    total = values.new_zeros(len(indices)).index_add_(0, positions, values)
    writers = positions.bincount(minlength=len(indices))
    # A moving average of zeros writes a zero, which looks like no write.
    if not any(update.is_indexed for update in updates):
        writers[flat[indices] == 0] = len(updates)
    return flat.index_put((indices,), (total / writers).to(old.dtype)).view(old.shape)
