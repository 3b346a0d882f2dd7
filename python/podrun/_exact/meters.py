"""Follows objects such as an `AverageMeter`, whose `update` derives values from running sums.

Their changes cannot be added up, so every instance makes the calls of all micro-batches again.
"""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

Call = tuple[tuple[Any, ...], dict[str, Any]]
_STATE = (Number, str, type(None), Tensor, np.ndarray, list, deque)


def is_meter(one: object, sums: set[str]) -> bool:
    """`sums` are the attributes to which its class adds."""
    state = vars(one)
    has_sums = hasattr(type(one), "update") and not sums.isdisjoint(state)
    return has_sums and all(isinstance(value, _STATE) for value in state.values())


@contextmanager
def recorded(meter: Any, calls: list[Call]) -> Iterator[None]:
    """The meter works on a copy of its state, which is then dropped."""
    state, original = vars(meter), meter.update
    before = dict(state)

    def update(*given: Any, **options: Any) -> Any:
        if not calls:
            state.update(copied_state(meter))
        calls.append((given, options))
        return original(*given, **options)

    state["update"] = update
    try:
        yield
    finally:
        state.clear()
        state.update(before)


def copied_state(meter: object) -> dict[str, Any]:
    return {key: _copied(one) for key, one in vars(meter).items() if isinstance(one, _STATE)}


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
