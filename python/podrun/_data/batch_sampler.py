"""Reads a data set in the micro-batches that a batch sampler makes, as by a budget of tokens.

The order counts micro-batches where it otherwise counts samples. Their number may differ between
epochs, and from the sampler's length.
"""

from collections.abc import Sized
from itertools import chain
from typing import Any

import numpy as np

from podrun import _exchange, _native, _recovery
from podrun._data.indexed import Epoch, IndexedSource
from podrun._data.source import SourcePass
from podrun._training import generators


class BatchSampledSource(IndexedSource):
    """An epoch's `sampled` is all indices in a row, and the bounds of the micro-batches in it."""

    def steps_per_epoch(self) -> int | None:
        sampler = self._order.sampler
        return self._steps_in(len(sampler)) if isinstance(sampler, Sized) else None

    def read(self, epoch: int, first_step: int, origin: Any = None) -> SourcePass:
        begun = super().read(epoch, first_step, origin)
        begun.num_steps = self._steps_in(self._count_of(begun.origin))
        return begun

    def _count(self) -> int:
        return self._samples.count() if isinstance(self._samples.dataset, Sized) else 1 << 62

    def _count_of(self, sampled: Any) -> int:
        return len(sampled[1]) - 1

    def _sample(self, epoch: int) -> Any:
        seed = _native.seed(self._seed, "sampling", (epoch,))
        with self._objects.first_read(), generators.seeded(seed):
            lists = [np.asarray(one) for one in self._order.sampler]
        for one in lists:
            if one.ndim != 1 or one.dtype.kind not in "iu" or not len(one):
                raise ValueError(
                    f"the batch sampler gave {one.tolist()!r:.60}; each micro-batch must be a list "
                    "of whole numbers, with at least one"
                )
        if not lists:
            raise ValueError(
                "the batch sampler gave no micro-batch; it must start anew in each epoch"
            )
        indices = np.fromiter(chain.from_iterable(lists), "i8")
        # The sampler may have a generator of its own, which the seed does not reach.
        own = indices, np.cumsum([0, *map(len, lists)])
        first = _recovery.repeat(lambda: _exchange.broadcast(self._job, own))
        self._check_unsplit(indices, first[0])
        return first

    def _size(self, epoch: Epoch, step: int) -> tuple[int, int]:
        bounds, first = epoch.sampled[1], step * self._order.global_batch_size
        count = epoch.order.size(step)[0]
        return int(bounds[first + count] - bounds[first]), count

    def _samples_of(self, epoch: Epoch, step: int, indices: range) -> dict[int, list[Any]]:
        samples, bounds = epoch.sampled
        bounds = bounds[step * self._order.global_batch_size :]
        return {at: samples[bounds[at] : bounds[at + 1]].tolist() for at in indices}
