"""Feeds whose samples have indices. An instance loads only its own micro-batches."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import podrun
from podrun import _native
from podrun._training import alike, generators, notes
from podrun._training.batch import Batch
from podrun._training.feed import Feed, Trees

# So many samples, spread over the data, are compared between instances.
_SAMPLES_COMPARED = 16


@dataclass(frozen=True)
class Order:
    global_batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool = False


class Samples(Feed):
    """Of an object whose `__getitem__` gives one sample."""

    def __init__(self, job: podrun.Job, trees: Trees, seed: int, data: Any, order: Order) -> None:
        super().__init__(job, trees, seed)
        self._data, self._settings, size = data, order, order.global_batch_size
        count = self._count()
        self._order = _native.DataOrder(count, size, size, seed if order.shuffle else None)
        self._steps = count // size if order.drop_last else self._order.steps_per_epoch
        if self._steps == 0:
            raise ValueError(
                f"drop_last leaves nothing of {count} samples in batches of {size}; turn it off, "
                "or make the batch smaller"
            )
        self.summary = f"{count} samples"
        compared = self._load(list(range(0, count, -(-count // _SAMPLES_COMPARED))), (0, 0, 0))
        notes.agree(
            job,
            "their data",
            f"{self.summary} with the checksum {alike.checksum(trees.leaves(compared)):08x}",
            "give each instance the whole data, and seed all alike before it is made or split",
        )

    def steps_per_epoch(self) -> int:
        return self._steps

    def example(self) -> Any:
        size = min(self._settings.micro_batch_size, self._order.size(0)[0])
        return self._load(list(range(size)), (0, 0, 0))

    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        for step in range(first_step, self._steps):
            samples = self._order.samples(epoch, step, 0)
            take = functools.partial(self._take, samples, (epoch, step))
            yield self._cut((epoch, step), len(samples), self._settings.micro_batch_size, take)

    def _take(self, samples: list[int], position: tuple[int, int], part: slice) -> Any:
        return self._load(samples[part], (*position, part.start))

    def _count(self) -> int:
        return len(self._data)

    def _load(self, samples: list[int], position: tuple[int, int, int]) -> Any:
        with generators.keyed(self._loading_seed(*position)):
            loaded = [self._data[sample] for sample in samples]
        try:
            return self._trees.map(lambda *parts: np.stack(parts), *loaded)
        except ValueError as error:
            raise ValueError(
                "the samples differ in their shapes; pad them, or if the list holds whole arrays "
                "such as [inputs, labels], make it a tuple"
            ) from error


class Arrays(Samples):
    """Of nested NumPy arrays, whose first axis runs over the samples."""

    def _count(self) -> int:
        return self._trees.num_samples(self._data)

    def _load(self, samples: list[int], position: tuple[int, int, int]) -> Any:
        return self._trees.take(self._data, np.array(samples))
