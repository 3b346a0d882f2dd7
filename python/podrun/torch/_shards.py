"""Reads an `IterableDataset`, or a list of them: the shards of one stream.

A *reader* goes through some of the shards, and fills the same micro-batches of every step. An
instance runs each reader that fills one of its own, and keeps only those. An exhausted
reader leaves its micro-batches empty, and the epoch ends when all are exhausted.
"""

import copy
from collections.abc import Callable, Generator, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

import podrun
from podrun import _native, _recovery
from podrun._data import comparison
from podrun._data.indexed import Order
from podrun._data.source import SourcePass, position_key
from podrun._data.streams import CHANGED_SINCE_SAVE, UNREAD, ReadInfo, Stream
from podrun._data.user_objects import UserObjects
from podrun._training import consistency, generators, messages
from podrun._training.batch import Batch, local_range
from podrun.torch._workers import DataLoaderWorkers

_SHARDED_HINT = (
    "; or if you have sharded it yourself, drop that, or give podrun's own `Loader` "
    "sharded_by_instance=True"
)


@dataclass(frozen=True)
class _Reader:
    shards: dict[int, IterableDataset[Any]]
    micro_batches: range


class _Loaded(NamedTuple):
    """What a reader found for one micro-batch."""

    found: ReadInfo
    data: Any
    """With `drop_last`, a short micro-batch has its raw samples, to be collated with others."""


@dataclass(frozen=True, eq=False)
class _Steps(IterableDataset[dict[int, _Loaded]]):
    """Runs some readers, in this process or in one worker."""

    readers: list[_Reader]
    share: range
    seed: int
    epoch: int
    order: Order
    collate: Callable[[list[Any]], Any]
    numbered_steps: int

    def __iter__(self) -> Iterator[dict[int, _Loaded]]:
        streams = [chain.from_iterable(reader.shards.values()) for reader in self.readers]
        for step in count():
            loaded: dict[int, _Loaded] = {}
            for reader, stream in zip(self.readers, streams, strict=True):
                loaded.update(self._read(stream, step, reader.micro_batches))
            if not loaded:
                return
            yield loaded

    def _read(
        self, stream: Iterator[Any], step: int, indices: range
    ) -> Iterator[tuple[int, _Loaded]]:
        size = self.order.micro_batch_size
        for index in indices:
            key = position_key(self.numbered_steps, self.epoch, step, index)
            generators.seed_all(_native.seed(self.seed, "loading", key))
            samples = list(islice(stream, size))
            if not samples:
                return
            is_own = index in self.share
            is_checked = index == indices.start and consistency.is_due(step + 1)
            is_left_over = self.order.drop_last and len(samples) < size
            data = self.collate(samples) if (is_own or is_checked) and not is_left_over else samples
            found = ReadInfo(len(samples), comparison.digest(data) if is_checked else UNREAD)
            yield index, _Loaded(found, data if is_own else None)


class Shards(Stream):
    def __init__(
        self,
        job: podrun.Job,
        seed: int,
        shards: list[IterableDataset[Any]],
        order: Order,
        collate: Callable[[list[Any]], Any],
        workers: DataLoaderWorkers,
        is_sharded_by_instance: bool,
    ) -> None:
        super().__init__(job, seed)
        if workers.are_persistent:
            raise ValueError("a stream's workers start anew in each epoch; drop persistent_workers")
        self._order, self._collate, self._workers = order, collate, workers
        self._slots = -(-order.global_batch_size // order.micro_batch_size)
        self._share = share = local_range(job, self._slots)
        if is_sharded_by_instance:
            self._check_own_streams(self._slots)
            readers = [_Reader(dict(enumerate(shards)), share)]
            self.summary = "a stream of its own"
        else:
            readers = [
                _Reader({number: shards[number] for number in numbers}, indices)
                for numbers, indices in _native.readers(len(shards), self._slots)
            ]
            self.summary = f"a stream of {len(shards)} shards"
        self._readers = [one for one in readers if set(one.micro_batches) & set(share)]
        later = [one for one in readers if one.micro_batches.start >= share.stop]
        others = [one for one in later + readers if all(one is not own for own in self._readers)]
        self._other_reader = others[0] if others and self._readers else None
        """Another instance's reader, whose first samples this one reads once, to compare."""
        if workers.count > len(self._readers) > 0:
            messages.note(
                "a stream's shard has one worker at most; for more, give a list of shards"
            )
        self._whole = shards[0] if len(shards) == 1 and not is_sharded_by_instance else None
        self._is_sharded_by_instance, self._is_compared = is_sharded_by_instance, False
        roots = {f"dataset[{number}]": shard for number, shard in enumerate(shards)}
        self._objects = UserObjects(roots | {"collate_fn": collate})
        self._shards = shards
        self._own_state: dict[str, Any] = {}

    def steps_per_epoch(self) -> int | None:
        if not isinstance(self._whole, Sized):
            return None
        full, rest = divmod(len(self._whole), self._order.global_batch_size)
        return full + (rest > 0 and not self._order.drop_last)

    def prepare_state(self) -> None:
        """Gathers the shards' state, such as a count of passes, which only their readers know."""
        if not self._is_sharded_by_instance:
            own = tuple(f"dataset[{at}]" for reader in self._readers for at in reader.shards)
            states = self._job.all_gather_object(self._objects.own_state(own))
            self._own_state = {key: value for one in reversed(states) for key, value in one.items()}
            if self._own_state and _recovery.state.purpose != "whole":
                _recovery.end("the dead instance's shards had a state of their own")

    def state(self) -> dict[str, Any]:
        state = self._objects.state(is_replayed=True)
        values = self._own_state | state.get("values", {})
        return state | {"values": values} if values else state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._objects.restore(state)

    def read(self, epoch: int, first_step: int, origin: Any = None) -> SourcePass:
        if origin is not None:
            self._objects.assign(copy.deepcopy(origin["state"]))
        self._objects.begin_pass(epoch, self._shards)
        if origin is None:
            self.prepare_state()
            origin = {"state": self._own_state, "digests": None}
            self._own_state = {}
        return SourcePass(self._batches(epoch, first_step, origin), origin)

    def _batches(self, epoch: int, first_step: int, origin: Any) -> Generator[Batch, None, None]:
        with self._objects.open_pass():
            rounds = self._rounds(epoch, origin)
            steps = self._whole_steps(rounds, epoch) if self._order.drop_last else rounds
            for step, (sizes, own) in islice(enumerate(steps), first_step, None):
                content = {index: (data, sizes[index]) for index, data in own.items()}
                yield self._batch((epoch, step), sum(sizes), self._slots, content)

    def _rounds(self, epoch: int, origin: Any) -> Iterator[tuple[list[int], dict[int, Any]]]:
        """Yields, for each round of reads, all micro-batches' sizes and this instance's data."""
        # Each worker is the only one of its `DataLoader`, so that no shard splits itself again.
        loaders = min(max(self._workers.count, 1), len(self._readers))
        sources = [self._start(self._readers[first::loaders], epoch) for first in range(loaders)]
        indices = [index for reader in self._readers for index in reader.micro_batches]
        for step in count():
            with self._workers.preserving_generators():
                loaded = {at: one for source in sources for at, one in next(source, {}).items()}
            own = {at: loaded[at].found if at in loaded else ReadInfo(0) for at in indices}
            found = self._merge_reads(own, self._slots, _SHARDED_HINT)
            if step == 0:
                self._compare_start(found, epoch, origin)
            if not any(one.num_samples > 0 for one in found):
                return
            data = {at: one.data for at, one in loaded.items() if at in self._share}
            yield [one.num_samples for one in found], data

    def _start(self, readers: list[_Reader], epoch: int) -> Iterator[dict[int, _Loaded]]:
        steps = _Steps(
            readers, self._share, self._seed, epoch, self._order, self._collate, self.numbered_steps
        )
        return iter(self._workers.data_loader(steps, num_workers=min(self._workers.count, 1)))

    def _compare_start(self, found: list[ReadInfo], epoch: int, origin: Any) -> None:
        """Compares the first samples with those before a resume, and with another instance's."""
        digests = [one.digest for one in found]
        if origin["digests"] not in (None, digests) and not self._is_sharded_by_instance:
            messages.not_repeatable(CHANGED_SINCE_SAVE)
        origin["digests"] = digests
        if self._is_compared or self._job.num_instances == 1:
            return
        self._is_compared, read = True, {}
        if self._other_reader:
            index = self._other_reader.micro_batches.start
            first = self._first_of(self._other_reader, epoch)
            if first not in (None, found[index]):
                if first == self._first_of(self._other_reader, epoch):
                    read = {index: first}
                else:
                    messages.not_repeatable(comparison.OWN_GENERATOR)
        self._merge_reads(dict(enumerate(found)) | read, self._slots, _SHARDED_HINT)

    def _first_of(self, reader: _Reader, epoch: int) -> ReadInfo | None:
        index = reader.micro_batches.start
        # A host may have only the files of its own shards.
        with suppress(OSError), self._workers.preserving_generators():
            loaded = next(self._start([_Reader(reader.shards, range(index, index + 1))], epoch), {})
            return loaded[index].found if loaded else ReadInfo(0)
        return None

    def _whole_steps(
        self, rounds: Iterator[tuple[list[int], dict[int, Any]]], epoch: int
    ) -> Iterator[tuple[list[int], dict[int, Any]]]:
        """Once a reader is exhausted, the instances pool the others' samples and share them out."""
        size, whole = self._order.micro_batch_size, [self._order.micro_batch_size] * self._slots
        pool: list[Any] = []
        samples: list[Any] = []
        for number, (sizes, own) in enumerate(rounds):
            if sizes == whole:
                yield sizes, own
                continue
            parts = self._job.all_gather_object(own)
            read = {at: one for part in parts for at, one in part.items()}
            for index, data in sorted(read.items()):
                samples += data if sizes[index] < size else []
                if sizes[index] == size:
                    pool.append(data)
                elif len(samples) >= size:
                    with generators.seeded(self._loading_seed(epoch, number, index, 1)):
                        pool.append(self._collate(samples[:size]))
                    del samples[:size]
            while len(pool) >= self._slots:
                yield whole, {index: pool[index] for index in self._share}
                del pool[: self._slots]
