"""Joins a container that several micro-batches have each made and filled, as by `setdefault`."""

import copy
from collections import Counter, deque
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from podrun._exact.held import fields_of, is_own
from podrun._exact.meters import Recording


class Growth(NamedTuple):
    """What the code does to it once it is there."""

    is_added: bool
    depths: frozenset[int]
    """The numbers of keys through which it reaches what it adds or appends to."""
    attributes: frozenset[str]
    """Those that it adds to, in any object."""


def joined(old: Any, new: Any, growth: Growth, depth: int) -> Any:
    """`old` is None for the first of those micro-batches."""
    if isinstance(new, Recording):
        return new.replayed(old)
    if isinstance(new, dict):
        if type(old) is not type(new):
            (old := copy.copy(new)).clear()
        growth = growth._replace(is_added=growth.is_added or type(new) is Counter)
        for key, one in new.items():
            old[key] = joined(old.get(key), one, growth, depth + 1)
        return old
    if isinstance(new, list) and _is_indexed(new, growth, depth):
        olds = old if type(old) is list and len(old) == len(new) else [None] * len(new)
        return [joined(*pair, growth, depth + 1) for pair in zip(olds, new, strict=True)]
    return new if old is None else _grown(old, new, growth, depth)


def _is_indexed(items: list[Any], growth: Growth, depth: int) -> bool:
    has_meters = any(isinstance(one, Recording) for one in items)
    return has_meters or (depth not in growth.depths and max(growth.depths, default=0) > depth)


def _grown(old: Any, new: Any, growth: Growth, depth: int) -> Any:
    if isinstance(new, Number | str | tuple | Tensor | np.ndarray):
        return old + new if growth.is_added else new
    if type(old) is not type(new):
        return new
    if isinstance(new, list | deque | set):
        (old.update if isinstance(old, set) else old.extend)(new)
        return old
    if not is_own(new):
        return new
    fields = fields_of(old)
    for name, one in fields_of(new).items():
        inner = growth._replace(is_added=name in growth.attributes, depths=frozenset())
        fields[name] = joined(fields.get(name), one, inner, 0)
    return old
