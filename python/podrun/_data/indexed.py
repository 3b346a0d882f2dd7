"""Reads a data set that has indices. An instance loads only its own micro-batches."""

import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

import podrun
from podrun import _exchange, _native, _recovery
from podrun._data import comparison
from podrun._data.source import Source, SourcePass, position_key
from podrun._data.trees import Trees
from podrun._data.user_objects import UserObjects
from podrun._data.workers import Workers
from podrun._training import consistency, generators, messages
from podrun._training.batch import Batch, MicroBatch, local_range
from podrun._values import checksums, encoding

# The first comparison of the instances' data stops at this many micro-batches, or seconds.
_FIRST_COMPARED = 32
_FIRST_SECONDS = 0.1
# Samplers that only shuffle in their own ways may still differ in the few samples that they drop.
_MAX_MISSING = 0.25


@dataclass(frozen=True)
class Order:
    global_batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool = False
    sampler: Any = None


@dataclass(frozen=True)
class _Request:
    seed: int
    samples: list[Any]


@dataclass(frozen=True)
class _DigestRequest:
    """Asks for the digests of as many of `requests` as there is time for."""

    requests: list[_Request]


@dataclass(frozen=True)
class _RereadRequest:
    request: _Request


class Samples:
    """A data set, and how its samples make a micro-batch. A worker gets a copy."""

    is_in_memory = False
    """Whether `checksum` covers all of it, and loading runs none of the user's code."""
    is_seeded_by_sample = True
    """Whether a micro-batch is seeded by its first sample's offset, and not by its own index."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self.dataset, self.collate = dataset, collate

    def count(self) -> int:
        return len(self.dataset)

    def checksum(self) -> int:
        """Returns a checksum of the data that can be read without the user's code."""
        return 0

    def take(self, samples: list[Any]) -> Any:
        fetch_all = getattr(self.dataset, "__getitems__", None)
        loaded = fetch_all(samples) if fetch_all else [self.dataset[sample] for sample in samples]
        return self.collate(loaded) if self.collate else loaded

    def __getitem__(self, request: _Request | _DigestRequest | _RereadRequest) -> Any:
        if isinstance(request, _RereadRequest):
            return comparison.reread(lambda: self[request.request])
        if isinstance(request, _DigestRequest):
            found, end = [], time.monotonic() + _FIRST_SECONDS
            for one in request.requests:
                found.append(comparison.digests(self[one]))
                if time.monotonic() > end:
                    break
            return found
        if not self.is_in_memory:
            generators.seed_all(request.seed)
        return self.take(request.samples)


class Stacked(Samples):
    """A data set whose `__getitem__` gives one sample, made of nested NumPy arrays."""

    def __init__(self, dataset: Any, trees: Trees) -> None:
        super().__init__(dataset, None)
        self._trees = trees

    def take(self, samples: list[Any]) -> Any:
        loaded = [self.dataset[sample] for sample in samples]
        try:
            return self._trees.map(lambda *parts: np.stack(parts), *loaded)
        except ValueError as error:
            raise ValueError(
                "the samples differ in their shapes; pad them, or if the list holds whole arrays "
                "such as [inputs, labels], make it a tuple"
            ) from error


class Arrays(Stacked):
    """A data set of nested NumPy arrays, whose first axis runs over the samples."""

    is_in_memory = True

    def count(self) -> int:
        return self._trees.num_samples(self.dataset)

    def checksum(self) -> int:
        return comparison.digest([*map(checksums.of_rows, self._trees.leaves(self.dataset))])

    def take(self, samples: list[Any]) -> Any:
        return self._trees.take(self.dataset, np.array(samples))


@dataclass(frozen=True)
class Epoch:
    number: int
    order: _native.DataOrder
    num_steps: int
    sampled: Any
    """The sampler's indices, if there is one."""


class IndexedSource(Source):
    can_reload = True

    def __init__(
        self,
        job: podrun.Job,
        seed: int,
        samples: Samples,
        order: Order,
        workers: Workers | None = None,
    ) -> None:
        super().__init__(job, seed)
        self._samples, self._order, self._workers = samples, order, workers or Workers()
        roots = {
            "dataset": samples.dataset,
            "collate_fn": samples.collate,
            "sampler": order.sampler,
        }
        self._objects = UserObjects({} if samples.is_in_memory else roots)
        self._comparison = comparison.Comparison(job)
        self._num_passes = self._num_steps = 0
        self._group = _recovery.state.number
        count = self._count()
        self._steps_in(count)
        self.summary = f"{count} samples"
        if job.num_instances > 1:
            own = f"{self.summary} with the checksum {samples.checksum():08x}"
            consistency.check_equal(job, "their data", own, comparison.SAME_DATA)

    def steps_per_epoch(self) -> int | None:
        return self._steps_in(self._count())

    def checksum(self) -> int:
        return self._samples.checksum()

    def example(self) -> Any:
        size = min(self._order.micro_batch_size, self._order.global_batch_size, self._count())
        request = _Request(self._loading_seed(0, 0, 0), list(range(size)))
        return self._workers.load_one(self._samples, request)

    def state(self) -> dict[str, Any]:
        return self._objects.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._objects.restore(state)
        self._workers.restart()

    def read(self, epoch: int, first_step: int, origin: Any = None) -> SourcePass:
        order = self._order
        self._follow_group()
        # If a resume has the epoch's indices, the sampler has had its `set_epoch` already.
        targets = [self._samples.dataset, order.sampler if origin is None else None]
        if self._objects.begin_pass(epoch, targets):
            self._workers.restart()
        sampled = self._sample(epoch) if origin is None and order.sampler is not None else origin
        count, size = self._count_of(sampled), order.global_batch_size
        shuffled = _native.DataOrder(count, size, size, self._seed if order.shuffle else None)
        plan = Epoch(epoch, shuffled, self._steps_in(count), sampled)
        self._follow_group()
        compared = self._compared_steps(range(first_step, plan.num_steps))
        is_savable = isinstance(sampled, np.ndarray) or encoding.is_savable(sampled)
        origin = sampled if is_savable else None
        return SourcePass(self._batches(plan, first_step, compared), origin)

    def _follow_group(self) -> None:
        """A replacement knows nothing of earlier comparisons, so all begin them anew."""
        if self._group != _recovery.state.number:
            self._group, self._comparison = _recovery.state.number, comparison.Comparison(self._job)
            self._num_passes = self._num_steps = 0

    def _count_of(self, sampled: Any) -> int:
        return self._count() if sampled is None else len(sampled)

    def _count(self) -> int:
        return self._samples.count() if self._order.sampler is None else len(self._order.sampler)

    def _steps_in(self, count: int) -> int:
        size = self._order.global_batch_size
        steps = _native.DataOrder(count, size, size, None).steps_per_epoch
        if self._order.drop_last and count < size:
            raise ValueError(
                f"drop_last leaves nothing of {count} samples in batches of {size}; turn it off, "
                "or make the batch smaller"
            )
        return count // size if self._order.drop_last else steps

    def _sample(self, epoch: int) -> Any:
        seed, length = _native.seed(self._seed, "sampling", (epoch,)), self._count()
        with self._objects.first_read(), generators.seeded(seed):
            sampled = list(self._order.sampler)
        if len(sampled) != length:
            raise ValueError(
                f"the sampler gave {len(sampled)} indices, and its length was {length}"
            )
        are_numbers = all(isinstance(index, int | np.integer) for index in sampled)
        own = np.array(sampled, "i8") if are_numbers else sampled
        # The sampler may have a generator of its own, which the seed does not reach.
        send = _exchange.broadcast if are_numbers else podrun.Job.broadcast_object
        first = _recovery.repeat(lambda: send(self._job, own))
        self._check_unsplit(own, first)
        return first

    def _check_unsplit(self, own: Any, first: Any) -> None:
        """Only the indices of instance 0 are used, so those of other ranks would be left out."""
        if self._num_passes or self._job.num_instances == 1:
            return
        if not isinstance(own, np.ndarray):
            own, first = ([*map(comparison.digest, one)] for one in (own, first))
        num_missing = np.isin(own, first, invert=True).sum()
        if consistency.any_true(self._job, bool(num_missing > _MAX_MISSING * len(own))):
            raise podrun.MismatchError(
                "the instances' samplers give different samples, as if split by rank; podrun "
                "shares them out itself, so let the sampler give those of the whole job on every "
                "instance, and seed its generator alike"
            )

    def _compared_steps(self, steps: range) -> dict[int, int]:
        """Maps each step before which the instances compare data to a count of micro-batches."""
        self._num_passes += 1
        before, self._num_steps = self._num_steps, self._num_steps + len(steps)
        if self._samples.is_in_memory or not steps:
            return {}
        if self._job.num_instances == 1:
            if self._objects.has_generator(("dataset", "collate_fn")):
                messages.not_repeatable(comparison.OWN_GENERATOR)
            return {}
        due = {step: 1 for at, step in enumerate(steps, before + 1) if consistency.is_due(at)}
        if self._num_passes.bit_count() == 1:
            due[steps[0]] = 1 if before else _FIRST_COMPARED
        return due

    def _batches(
        self, epoch: Epoch, first_step: int, compared: dict[int, int]
    ) -> Generator[Batch, None, None]:
        steps, most = range(first_step, epoch.num_steps), self._size(epoch, 0)[1]
        # Workers load ahead, and the group may change before their batches are taken.
        shares = ((step, self._share(epoch, step), _recovery.state.number) for step in steps)
        asked, taken = itertools.tee(shares)
        requests = (
            one for step, share, _ in asked for one in self._requests(epoch, step, share, compared)
        )
        results, first_group = self._workers.load(self._samples, requests), self._group
        with self._objects.open_pass(), closing(results) as loaded:
            for step, share, group in taken:
                num_samples, count = self._size(epoch, step)
                first = self._objects.first_read() if step == first_step else nullcontext()
                with first, self._keeping():
                    own = self._taken(epoch, step, share, loaded)
                    found = next(loaded) if step in compared else None
                batch = self._batch((epoch.number, step), num_samples, count, own, most)
                batch._group, batch._reload = group, functools.partial(self._reload, epoch, step)
                if found is not None and first_group == _recovery.state.number:
                    probes = self._probes(epoch, step, compared[step])
                    again = functools.partial(self._reread, probes)
                    batch._check = functools.partial(self._comparison.check, found, again)
                yield batch

    def _share(self, epoch: Epoch, step: int) -> range:
        return local_range(self._job, self._size(epoch, step)[1])

    def _keeping(self) -> AbstractContextManager[None]:
        is_plain = self._samples.is_in_memory
        return nullcontext() if is_plain else self._workers.preserving_generators()

    def _taken(
        self, epoch: Epoch, step: int, share: range, loaded: Iterator[Any]
    ) -> dict[int, tuple[Any, ...]]:
        local = self._samples_of(epoch, step, share)
        return {at: (next(loaded), len(one), one) for at, one in local.items()}

    def _reload(self, epoch: Epoch, step: int) -> dict[int, MicroBatch]:
        share = self._share(epoch, step)
        results = self._workers.load(self._samples, self._of_step(epoch, step, share))
        with closing(results) as loaded, self._keeping():
            own = self._taken(epoch, step, share, loaded)
        return self._micro_batches((epoch.number, step), own)

    def _size(self, epoch: Epoch, step: int) -> tuple[int, int]:
        """Returns how many samples and micro-batches a step has. The last may be short."""
        num_samples = epoch.order.size(step)[0]
        return num_samples, -(-num_samples // self._order.micro_batch_size)

    def _requests(
        self, epoch: Epoch, step: int, share: range, compared: dict[int, int]
    ) -> Iterator[Any]:
        yield from self._of_step(epoch, step, share)
        if step in compared:
            yield _DigestRequest(self._probes(epoch, step, compared[step]))

    def _of_step(self, epoch: Epoch, step: int, indices: range) -> Iterator[_Request]:
        size = self._order.micro_batch_size
        for index, samples in self._samples_of(epoch, step, indices).items():
            place = index * size if self._samples.is_seeded_by_sample else index
            key = position_key(self.numbered_steps, epoch.number, step, place)
            yield _Request(self._loading_seed(*key), samples)

    def _samples_of(self, epoch: Epoch, step: int, indices: range) -> dict[int, list[Any]]:
        """Returns the samples of each of these micro-batches."""
        size = self._order.micro_batch_size
        of_step = epoch.order.samples(epoch.number, step, 0) if indices else []
        places = {index: of_step[index * size : (index + 1) * size] for index in indices}
        if isinstance(epoch.sampled, np.ndarray):
            return {index: epoch.sampled[one].tolist() for index, one in places.items()}
        if epoch.sampled is not None:
            return {index: [epoch.sampled[at] for at in one] for index, one in places.items()}
        return places

    def _probes(self, epoch: Epoch, step: int, count: int) -> list[_Request]:
        """Picks micro-batches from all over the epoch, since the data may be sorted."""
        per_step = self._size(epoch, 0)[1]
        total = (epoch.num_steps - 1) * per_step + self._size(epoch, epoch.num_steps - 1)[1]
        seed = _native.seed(self._seed, "sampling", (epoch.number, step))
        size = min(count, total)
        chosen = _native.DataOrder(total, size, size, seed).samples(0, 0, 0)
        places = [divmod(number, per_step) for number in chosen]
        return [next(self._of_step(epoch, at, range(index, index + 1))) for at, index in places]

    def _reread(self, probes: list[_Request], place: int) -> Any:
        return self._workers.load_one(self._samples, _RereadRequest(probes[place]))
