"""Keeps a micro-batch's data for another call of a function that may change it in place."""

import copy
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from podrun._training.batch import MicroBatch


def copied(data: Any, shared: list[Tensor] | None = None) -> Any:
    """Copies containers and tensors. With `shared`, tensors are appended to that instead."""
    if isinstance(data, Tensor):
        if shared is None:
            return data.clone()
        shared.append(data)
    elif isinstance(data, np.ndarray) and shared is None:
        return data.copy("K")
    elif type(data) in (list, tuple):
        return type(data)([copied(one, shared) for one in data])
    elif isinstance(data, tuple) and hasattr(data, "_make"):
        return data._make(copied(one, shared) for one in data)
    elif isinstance(data, MutableMapping):
        new = copy.copy(data)
        for key, value in data.items():
            new[key] = copied(value, shared)
        return new
    return data


class InputCopies:
    """Keeps a step's inputs for a retry. The tensors are copied only if a retry is likely."""

    def __init__(self, micro_batches: dict[int, MicroBatch], is_likely: bool) -> None:
        self._shared: list[Tensor] = []
        shared = None if is_likely else self._shared
        self._kept = [(one, copied(one.data, shared)) for one in micro_batches.values()]
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        return sum(one._version for one in self._shared if not one.is_inference())

    def micro_batches(self, cause: str) -> dict[int, MicroBatch]:
        if self._count_writes() != self._writes:
            raise NotImplementedError(
                f"this step must be computed again, because {cause} for the first time, but the "
                "function has changed its micro-batch in place; let it work on a clone"
            )
        return {one.index: replace(one, data=copied(data)) for one, data in self._kept}
