"""A micro-batch's changes to a script's state: which values are sent, and how they are applied."""

import heapq
import math
from collections import deque
from itertools import zip_longest
from numbers import Number
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from podrun._exact import made
from podrun._exact.held import is_own
from podrun._exact.recorders import replay
from podrun._patches.torch import tree_leaves
from podrun._values import kinds
from podrun.torch._updates import extreme

# Larger tensors that a micro-batch assigns are taken for its scratch space, but for the first.
_MAX_NUMEL = 4096
Kind: TypeAlias = Literal[
    "extend",
    "push",
    "join",
    "add",
    "count",
    "set",
    "write",
    "refill",
    "max",
    "min",
    "update",
    "call",
    "make",
    "first",
    "lazy",
    "delete",
    "draw",
]


class Change(NamedTuple):
    path: tuple[Any, ...]
    """The owner's name, its attribute, and the keys below that."""
    kind: Kind
    value: Any


def apply(entries: Any, key: Any, kind: Kind, value: Any) -> None:
    is_there = isinstance(entries, list | tuple) or key in entries
    if kind == "extend" and is_there:
        (entries[key].write if isinstance(value, str) else entries[key].extend)(value)
    elif kind == "push":
        for item in value:
            heapq.heappush(entries[key], item)
    elif kind == "make":
        entries[key] = made.joined(entries[key] if is_there else None, *value)
    elif kind == "join":
        entries[key].difference_update(value[1])
        entries[key].update(value[0])
    elif kind == "delete":
        entries.pop(key, None)
    elif kind == "call":
        # A script may have made the object on one instance only.
        if is_there and entries[key] is not None:
            replay(entries[key], value)
    elif kind == "count":
        default, new = value
        entries[key] = entries.get(key, default) + (new - default)
    elif kind == "write":
        places, items = value
        with torch.no_grad():
            entries[key][places] = items
    elif kind in ("max", "min"):
        entries[key] = extreme([entries[key], value], 1 if kind == "max" else -1)
    elif kind == "refill":
        entries[key][:] = value
    else:
        entries[key] = entries[key] + value if kind == "add" and is_there else value


def is_moved(old: object, new: object) -> bool:
    """As by `self.table = self.table.to(device)`."""
    return all(
        first is second
        or (
            isinstance(first, Tensor)
            and isinstance(second, Tensor)
            and (
                (first.device, first.dtype) != (second.device, second.dtype) or first.equal(second)
            )
        )
        for first, second in zip_longest(tree_leaves(old), tree_leaves(new))
    )


def is_real_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and value.is_floating_point()
    return isinstance(value, float)


def is_made(value: object) -> bool:
    """Whether it may be a collection of results, and is no layer, file or library's object."""
    is_container = isinstance(value, dict | list | set | deque)
    return is_container or is_data(value) or (is_own(value) and not isinstance(value, nn.Module))


def is_data(value: object) -> bool:
    """A key that is no text may be an `id`."""
    if kinds.is_table(value):
        return True
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return False
    leaves = [one for one in tree_leaves(value) if one is not None]
    return bool(leaves) and all(isinstance(it, Number | str | Tensor | np.ndarray) for it in leaves)


def is_plain(value: object, is_first: bool, max_numel: int = _MAX_NUMEL) -> bool:
    """A tensor with a graph is scratch space at any size."""
    arrays = [one for one in tree_leaves(value) if isinstance(one, Tensor | np.ndarray)]
    is_small = is_first or sum(math.prod(one.shape) for one in arrays) <= max_numel
    has_graph = any(getattr(one, "requires_grad", False) for one in arrays)
    return is_small and not has_graph and is_data(value)
