"""Feeds on a stream of batches, such as a `tf.data.Dataset`. Each batch of it is an *item*."""

import copy
import functools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, Protocol

import numpy as np

import podrun
from podrun import _native
from podrun._training import alike, generators, notes
from podrun._training.batch import Batch, own_share
from podrun._training.feed import Feed, Trees

_END = object()
_DIFFERENT = (
    "the instances read different batches from one data set; seed it before it is made, its own "
    "generators too, and read it alike on all of them"
)


class Items(Protocol):
    @property
    def length(self) -> int | None: ...

    def read(self, seed: int, is_needed: Callable[[int], bool]) -> Generator[Any, None, None]:
        """One pass, whose random draws follow from `seed`. An item not needed may be None."""


class Iterated:
    """The items of any iterable."""

    def __init__(self, job: podrun.Job, data: Any) -> None:
        self._data = data
        self.length = len(self._data) if is_sized(data) else None
        if is_tf_dataset(data):
            from podrun._training import tensorflow

            tensorflow.make_deterministic(job)

    def read(self, seed: int, is_needed: Callable[[int], bool]) -> Generator[Any, None, None]:
        # It reads ahead on threads, which the seeding would race with.
        if is_tf_dataset(self._data):
            yield from self._data
            return
        with generators.keyed(seed):
            items = iter(self._data)
        for place in count():
            with generators.keyed(_native.seed(seed, "loading", (place,))):
                item = next(items, _END)
            if item is _END:
                return
            yield item


def is_tf_dataset(data: object) -> bool:
    return hasattr(data, "element_spec") and hasattr(data, "cardinality")


def is_sized(data: Any) -> bool:
    return bool(data.cardinality() >= 0) if is_tf_dataset(data) else hasattr(data, "__len__")


@dataclass(frozen=True)
class Steps:
    """An item is a global batch that is cut, or else one of a step's micro-batches."""

    micro_batch_size: int | None = None
    micro_batches_per_step: int | None = None
    is_sharded_by_instance: bool = False
    mismatch_hint: str = ""


class Stream(Feed):
    """All instances read all of it, and each keeps its own micro-batches; unless it is sharded."""

    summary = "a stream"

    def __init__(self, job: podrun.Job, trees: Trees, seed: int, items: Items, steps: Steps):
        super().__init__(job, trees, seed)
        self._items, self._steps = items, steps
        self._items_per_step = steps.micro_batches_per_step or 1
        if steps.is_sharded_by_instance:
            if self._items_per_step < job.num_replicas:
                raise ValueError(
                    f"a step has {self._items_per_step} micro-batches for {job.num_replicas} "
                    "replicas, so an instance's data might never be read; give it more of them"
                )
            notes.note("the data is sharded by instance, so the result depends on the layout")
            self._items_per_step = len(own_share(job, self._items_per_step))
        self._passes: list[list[int]] = []
        """For each so far: its epoch, and the steps that have been asked of it."""
        self._open: Iterator[list[Any]] | None = None
        """The last of them, if the next `batches` may go on with it."""
        self._reader: Generator[Any, None, None] | None = None
        self._last_item: Any = None
        self._steps_to_skip = 0
        self._steps_compared = 0

    def steps_per_epoch(self) -> int | None:
        length = None if self._steps.is_sharded_by_instance else self._items.length
        return None if length is None else -(-length // self._items_per_step)

    def example(self) -> Any:
        steps = self._pass(0, 0)
        first = next(steps)
        self._open = chain([first], steps)
        if not first:
            raise ValueError("the data set is empty; a generator can be read only once")
        self._trees.num_samples(first[0])
        return self._trees.take(first[0], slice(self._steps.micro_batch_size))

    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        steps = self._pass(epoch, first_step)
        for step in count(first_step):
            if not (batch := self._batch_of((epoch, step), self._next(steps))):
                return
            yield batch

    def history(self) -> Any:
        return {"passes": copy.deepcopy(self._passes), "last": self._last_checksum()}

    def replay(self, history: Any) -> None:
        """All of it is read again: its order and its draws may depend on all that came before."""
        steps = None
        for epoch, num_steps in history["passes"]:
            steps = self._pass(epoch, num_steps)
        self._open = steps or self._open
        if self._last_checksum() not in (history["last"], None) and history["last"] is not None:
            notes.warn(
                "the data set did not give the batches that it gave before the checkpoint, so "
                "the bits will differ from those of an unbroken run; seed it before it is made"
            )

    def close(self) -> None:
        if self._reader:
            self._reader.close()

    def _last_checksum(self) -> int | None:
        is_known = self._last_item is not None and not self._steps.is_sharded_by_instance
        return alike.checksum(self._trees.leaves(self._last_item)) if is_known else None

    def _pass(self, epoch: int, first_step: int) -> Iterator[list[Any]]:
        steps, self._open = self._open, None
        self._steps_to_skip = first_step
        if not (steps and self._passes[-1][0] == epoch and self._passes[-1][1] <= first_step):
            self._passes.append([epoch, 0])
            self.close()
            self._reader = self._items.read(self._loading_seed(epoch), self._is_needed)
            steps = self._grouped(self._reader)
        while self._passes[-1][1] < first_step:
            self._next(steps)
        return steps

    def _grouped(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        while True:
            yield [self._trees.as_numpy(item) for item in islice(items, self._items_per_step)]

    def _next(self, steps: Iterator[list[Any]]) -> list[Any]:
        items = next(steps)
        self._passes[-1][1] += 1
        self._last_item = items[0] if items else None
        return items

    def _is_needed(self, place: int) -> bool:
        step, index = divmod(place, self._items_per_step)
        if step < self._steps_to_skip:
            # A resume compares the last.
            return (step + 1, index) == (self._steps_to_skip, 0)
        if self._steps.is_sharded_by_instance or (index == 0 and alike.is_due(step + 1)):
            return True
        left = (self._items.length or 2**63) - step * self._items_per_step
        is_cut = self._steps.micro_batch_size is not None
        return is_cut or index in own_share(self._job, min(left, self._items_per_step))

    def _batch_of(self, position: tuple[int, int], items: list[Any]) -> Batch | None:
        trees, is_sharded = self._trees, self._steps.is_sharded_by_instance
        if size := self._steps.micro_batch_size:
            num_samples = trees.num_samples(items[0]) if items else 0
            self._compare(position[1], items, num_samples)
            if not items:
                return None
            return self._cut(position, num_samples, size, functools.partial(trees.take, items[0]))
        if is_sharded:
            total = self._steps.micro_batches_per_step or 1
            own = dict(zip(own_share(self._job, total), items, strict=False))
        else:
            total = len(items)
            self._compare(position[1], items, total)
            own = {index: items[index] for index in own_share(self._job, total)}
        counts = np.array([len(own), sum(map(trees.num_samples, own.values()))], "i8")
        num_filled, num_samples = self._job.all_reduce(counts).tolist()
        return self._batch(position, num_samples, total, own) if num_filled else None

    def _compare(self, step: int, items: list[Any], size: int) -> None:
        if self._job.num_instances == 1:
            return
        is_due = bool(items) and alike.is_due(step + 1)
        checksum = alike.checksum(self._trees.leaves(items[0])) if is_due else 0
        sizes, checksums = np.ptp(self._job.all_gather(np.array([size, checksum])), axis=0)
        if sizes or (checksums and not self._steps_compared):
            raise podrun.MismatchError(_DIFFERENT + self._steps.mismatch_hint)
        # The instances still train as one, and hours of that may lie behind them.
        if checksums:
            notes.warn(f"the result depends on the layout, since {_DIFFERENT}")
        self._steps_compared += 1
