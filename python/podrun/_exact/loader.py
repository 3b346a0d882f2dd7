"""Reads a script's own `DataLoader` in global batches, whatever the layout."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

import podrun
from podrun import _exchange, _native, _recovery
from podrun._data.position import Position
from podrun._exact.loop_code import loops_over
from podrun._exact.script_code import (
    class_of,
    depends_on_its_calls,
    is_of_script,
    may_change,
    updates_of,
)
from podrun._patches.cpython import module_of
from podrun._training import messages
from podrun._training.batch import Batch
from podrun._values.attributes import summarize
from podrun._values.encoding import attributes_of
from podrun.torch._loader import Loader
from podrun.torch._reachable import is_of_program

_PASSED_ON = (
    "num_workers",
    "prefetch_factor",
    "timeout",
    "multiprocessing_context",
    "worker_init_fn",
)
_first_seeds: dict[int, int] = {}
"""The script's seed for each that podrun has given a sampler's generator, which may be reused."""


def is_keyed(value: object) -> bool:
    """Whether it is a sampler's generator, which needs no saving."""
    return type(value) is torch.Generator and value.initial_seed() in _first_seeds


def check_usable(loader: object, owner: str) -> DataLoader[Any]:
    if not isinstance(loader, DataLoader):
        raise podrun.Error(
            f"{owner} has a {type(loader).__name__} for its data, which podrun cannot share out "
            "exactly; give a torch.utils.data.DataLoader"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise podrun.Error(
            f"{type(loader).__name__} has an __iter__ of its own, which podrun would pass by; "
            "move that work into the data set or into collate_fn"
        )
    return loader


def batch_size(loader: DataLoader[Any]) -> int | None:
    """That of a loader which does no batching is 1: each item of its data set is a micro-batch."""
    if loader.batch_sampler is None:
        return 1
    size = getattr(loader.batch_sampler, "batch_size", None)
    return size if isinstance(size, int) else None


def is_shuffled(loader: DataLoader[Any]) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else _inner(loader.batch_sampler)
    return not isinstance(sampler, SequentialSampler)


def sampler_state(loader: DataLoader[Any]) -> list[str]:
    """Summarizes the attributes of the script's own samplers."""
    samplers = loader.sampler, loader.batch_sampler, _inner(loader.batch_sampler)
    own = (one for one in samplers if is_of_script(type(one)))
    return [summarize(value) for one in own for value in attributes_of(one).values()]


def seed_of_script(number: int = 0) -> int:
    """Follows `torch.manual_seed`, and draws nothing. `number` tells a script's loaders apart."""
    seed = _recovery.repeat(lambda: _exchange.broadcast(_native.members(), torch.initial_seed()))
    return _native.seed(seed, "sampling", (number,)) >> 1


class StockLoader(Loader):
    """A step has `count` batches of `loader`."""

    def __init__(self, loader: DataLoader[Any], count: int, seed: int) -> None:
        is_stream = isinstance(loader.dataset, IterableDataset)
        options = {name: getattr(loader, name) for name in _PASSED_ON}
        options["persistent_workers"] = loader.persistent_workers and not is_stream
        options["pin_memory"] = loader.pin_memory and torch.cuda.is_available()
        collate: Any = loader.collate_fn
        collator = getattr(collate, "data_collator", collate)
        readers = type(collator).__call__, getattr(loader.dataset, "__getitem__", None)
        if any(map(depends_on_its_calls, readers)):
            messages.not_repeatable(
                "the data set or its collator counts its calls, of which each instance makes only "
                "its share, so the bits may follow the layout; let a callback set the step there"
            )
        elif is_of_script(kind := class_of(collator)) and (sums := updates_of(kind).added):
            messages.warn(
                f"the collator adds to `{min(sums)}`, which covers only what its own process has "
                "read, also ahead; count in the training's step, where podrun joins the sums"
            )
        collate = _Unbatched(collate) if loader.batch_sampler is None else collate
        self.original, self.count, self.seed = loader, count, seed
        options |= _order(loader, count)
        super().__init__(loader.dataset, seed=seed, collate_fn=_keyed(collate), **options)
        self._has_listeners, self._batch_sampler = False, options.get("batch_sampler")
        sampler = options.get("sampler", options.get("batch_sampler"))
        found = (getattr(one, "generator", None) for one in (sampler, _inner(sampler)))
        seeds = {one: one.initial_seed() for one in found if type(one) is torch.Generator}
        self._generators = {one: _first_seeds.get(seed, seed) for one, seed in seeds.items()}

    def steps(self) -> int | None:
        return self._source.steps_per_epoch()

    def num_filled(self, batch: Batch) -> int:
        """A stream's last step ends in micro-batches that are empty."""
        if isinstance(self.dataset, IterableDataset):
            return -(-batch.num_samples // (batch_size(self.original) or 1))
        return batch._num_micro_batches

    def drawn_order(self) -> dict[int, Any]:
        """By its epoch, what a sampler of the script's has given, which it would not give again."""
        samplers: Any = map(type, (self.original.sampler, self.original.batch_sampler))
        passes = self._position.waiting[-1:] if any(map(may_change, samplers)) else []
        drawn = {one.epoch: one.source_pass.origin for one in passes if one.source_pass}
        return drawn or self._origins

    def take_order(self, drawn: dict[int, Any]) -> None:
        self._origins = {epoch: one for epoch, one in drawn.items() if one is not None}

    def key_by_number(self) -> None:
        """Keys random draws by a batch's number in the epoch, so that `count` does not matter."""
        self._source.numbered_steps = self.count

    def draw_epochs_before(self, epoch: int) -> None:
        """For a resume that has no saved state of a sampler which counts its passes, or draws."""
        for earlier in range(epoch):
            before = sampler_state(self.original)
            self._source.read(earlier, 0)
            if sampler_state(self.original) == before:
                return

    def read(self, epoch: int, first_step: int = 0) -> Iterator[Batch]:
        # Otherwise an epoch's order would depend on where the run was resumed.
        for generator, seed in self._generators.items():
            generator.manual_seed(_native.seed(seed, "sampling", (epoch,)))
            _first_seeds[generator.initial_seed()] = seed
        # The frameworks also tell the sampler inside a batch sampler.
        if hasattr(inner := _inner(self._batch_sampler), "set_epoch"):
            inner.set_epoch(epoch)
        self._position = Position()
        self._position.go_to((epoch, first_step))
        return iter(self)


class StandIn:
    """Takes a loader's place, and has its public attributes, such as `dataset`."""

    original: Any

    def __getattr__(self, name: str) -> Any:
        # A framework would take a loader with a state for one that it must save and restore.
        if name.startswith("_") or name.endswith("state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __len__(self) -> int:
        return num_batches(self.original)

    def __bool__(self) -> bool:
        return True


class LoopsOwn(StandIn, ABC):
    """Gives the framework's loop its `steps`. The script's own code gets all of the loader."""

    _LOOP_MODULES = (".combined_loader", ".data_connector", "transformers.trainer")

    @abstractmethod
    def steps(self) -> Iterator[Any]: ...

    def length_for_loop(self) -> int:
        return num_batches(self.original)

    def __len__(self) -> int:
        """A function of the script's that reads the loader itself gets what it would count."""
        caller = sys._getframe(1)
        if is_of_program(module_of(caller)) and loops_over(caller, self):
            return len(self.for_script(caller))
        return self.length_for_loop()

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        is_loop = module_of(caller).endswith(self._LOOP_MODULES)
        return self.steps() if is_loop else iter(self.for_script(caller))

    def for_script(self, caller: FrameType) -> Any:
        return self.original


def num_batches(loader: DataLoader[Any]) -> int:
    """The batches of `loader` on one process."""
    order = _order(loader, 1)
    counted = order.get("batch_sampler", order.get("sampler", loader.dataset))
    if not isinstance(counted, Sized):
        raise TypeError("the length of this stream is not known")
    whole, rest = divmod(len(counted), order.get("micro_batch_size", 1))
    return int(whole) + bool(rest and not order.get("drop_last"))


def _inner(sampler: object) -> Any:
    return getattr(sampler, "sampler", None)


def _order(loader: DataLoader[Any], count: int) -> dict[str, Any]:
    """Returns the arguments of `Loader` that give the sizes and the order."""
    batches = loader.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        return {"batch_sampler": batches, "micro_batches_per_step": count}
    sampler: Any
    size, sampler = (
        (1, loader.sampler) if batches is None else (batches.batch_size, batches.sampler)
    )
    drops_last = batches is not None and batches.drop_last
    order: dict[str, Any] = {"global_batch_size": size * count, "micro_batch_size": size}
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        return order | {"drop_last": drops_last}
    if type(sampler) is DistributedSampler:
        sampler = (RandomSampler if sampler.shuffle else SequentialSampler)(dataset)
    if drops_last:
        # One process would drop a short micro-batch, and not a short step.
        return {"batch_sampler": BatchSampler(sampler, size, True), "micro_batches_per_step": count}
    if getattr(sampler, "data_source", None) is dataset:
        if type(sampler) is SequentialSampler:
            return order
        is_plain = type(sampler) is RandomSampler and not (sampler.replacement or sampler.generator)
        if is_plain and len(sampler) == len(sampler.data_source):
            return order | {"shuffle": True}
    return order | {"sampler": sampler}


@dataclass(frozen=True)
class _Unbatched:
    convert: Callable[[Any], Any]

    def __call__(self, samples: list[Any]) -> Any:
        return self.convert(samples[0])


def _keyed(collate: Any) -> Any:
    collator = getattr(collate, "data_collator", collate)
    has_own = hasattr(collator, "create_rng") and collator.seed is not None
    return _KeyedCollator(collate, collator) if has_own else collate


class _KeyedCollator:
    """Transformers' collators draw from a generator of their own once they have a seed."""

    __slots__ = ("_collate", "_collator")

    def __init__(self, collate: Any, collator: Any) -> None:
        self._collate, self._collator = collate, collator

    def __call__(self, samples: list[Any]) -> Any:
        collator = self._collator
        collator.create_rng()
        key = int(torch.randint(2**62, ()))
        collator.generator = collator.get_generator(_native.seed(key, "loading", (collator.seed,)))
        return self._collate(samples)
