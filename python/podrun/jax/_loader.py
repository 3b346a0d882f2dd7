"""The public loader: tells the kinds of data apart, and checks its settings."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from podrun import _native
from podrun._checks import check_int
from podrun._data.indexed import Arrays, IndexedSource, Order, Stacked
from podrun._data.items import Batching, ItemStream, IterableItems
from podrun._data.loader import BaseLoader
from podrun._data.source import Source
from podrun._data.trees import Trees


def _is_row(node: object) -> bool:
    """A list of numbers counts as one array, and not as a tree of scalars."""
    return isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or _is_row(node[0]))


_TREES = Trees(functools.partial(jax.tree.map, is_leaf=_is_row))


class Loader(BaseLoader):
    """Yields global batches for `value_and_grad` and `mean`.

    The order and the random keys follow from the seed, the epoch and the step. An epoch has each
    sample once. All instances make it, and iterate it, alike.

    Args:
        dataset: An array, or a tuple or dictionary of arrays, whose first axis runs over the
            samples. Or a list or another object with `__getitem__` and `__len__`, that gives one
            sample. Or a stream: any other iterable, that gives whole global batches.
        micro_batch_size: Samples in one forward and backward pass.
        global_batch_size: Samples in a step, over all replicas. A stream has its own.
        shuffle: Whether each epoch has a new order.
        drop_last: Whether to leave out a last batch that is short.
    """

    _has_history = True

    def __init__(
        self,
        dataset: Any,
        *,
        micro_batch_size: int,
        global_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        job, size = _native.members(), check_int("micro_batch_size", micro_batch_size)
        is_arrays = isinstance(dataset, tuple | Mapping) or hasattr(dataset, "__array__")
        is_indexed = is_arrays or (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__"))
        if not (is_indexed or isinstance(dataset, Iterable)):
            raise TypeError(
                f"cannot load from a {type(dataset).__name__}; give arrays, an object with "
                "__getitem__ and __len__, or an iterable of batches"
            )
        if not is_indexed and (global_batch_size is not None or shuffle or drop_last):
            raise ValueError(
                "a stream gives whole global batches, in its own order; batch and shuffle inside "
                "it, and leave out global_batch_size, shuffle and drop_last"
            )

        def source(seed: int) -> Source:
            if not is_indexed:
                return ItemStream(job, seed, _TREES, IterableItems(job, dataset), Batching(size))
            if global_batch_size is None:
                raise TypeError("global_batch_size is missing; give the samples in one step")
            whole = check_int("global_batch_size", global_batch_size)
            source_data = _TREES.as_numpy(dataset) if is_arrays else dataset
            samples = (Arrays if is_arrays else Stacked)(source_data, _TREES)
            return IndexedSource(job, seed, samples, Order(whole, size, shuffle, drop_last))

        settings: dict[str, object] = {"global_batch_size": global_batch_size}
        settings |= {"micro_batch_size": size, "shuffle": shuffle, "drop_last": drop_last}
        super().__init__(job, check_int("seed", seed, least=0), source, settings)
        if is_indexed and not is_arrays:
            # Samples that cannot be stacked are refused here, where the mistake is.
            self._source.example()

    def _on_empty_pass(self) -> None:
        raise ValueError(
            "the stream gave no batch; a generator can be read only once, so for several "
            "epochs give an object whose __iter__ starts anew"
        )
