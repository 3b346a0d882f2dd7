"""The public loader: tells the kinds of data apart, and checks its settings."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

from podrun import _exchange, _native, _recovery
from podrun._checks import check_int
from podrun._data import comparison
from podrun._data.batch_sampler import BatchSampledSource
from podrun._data.indexed import IndexedSource, Order, Samples
from podrun._data.loader import BaseLoader
from podrun._data.source import Source
from podrun._values import checksums, kinds
from podrun.torch._setup import members
from podrun.torch._shards import Shards
from podrun.torch._snapshot import is_dense
from podrun.torch._workers import DataLoaderWorkers


class Loader(BaseLoader):
    """Takes the place of a `DataLoader`, and yields global batches for `Replicas`.

    The order, and every random draw while a micro-batch is loaded, follow from the seed, the epoch
    and the step. An epoch has each sample once. All instances make it, and iterate it, alike.

    Args:
        dataset: A data set with indices, an `IterableDataset`, or a list of those: the shards of
            one stream, of which an instance reads only some.
        global_batch_size: Samples in a step, over all replicas.
        micro_batch_size: Samples in one forward and backward pass.
        shuffle: Whether each epoch has a new order.
        sampler: Gives each epoch's indices for the whole job, in place of `shuffle`.
        batch_sampler: Gives each micro-batch's indices, for the whole job, in place of the sizes
            and the order.
        micro_batches_per_step: How many of those make a step, over all replicas.
        seed: By default it is drawn from the global generator of instance 0.
        drop_last: Whether to leave out a last batch that is short.
        sharded_by_instance: Whether `dataset` is a stream that differs on each instance. The
            result then depends on the layout.

    The other arguments are those of `DataLoader`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch_size: int | None = None,
        micro_batch_size: int | None = None,
        shuffle: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        micro_batches_per_step: int | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        sharded_by_instance: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        batch_size: None = None,
    ) -> None:
        if batch_size is not None:
            raise TypeError(
                "a Loader has two sizes in place of batch_size; give micro_batch_size, which is "
                "the batch of one device, and global_batch_size, which is that times the devices "
                "times the steps of gradient accumulation"
            )
        job = members()
        settings: dict[str, object]
        if batch_sampler is not None:
            given = (global_batch_size, micro_batch_size, sampler, shuffle or None)
            if any(one is not None for one in given) or micro_batches_per_step is None:
                raise TypeError(
                    "a batch_sampler sets the micro-batches' sizes and order; give it with "
                    "micro_batches_per_step, and without the sizes, `shuffle` and `sampler`"
                )
            sizes = check_int("micro_batches_per_step", micro_batches_per_step), 1
            settings, sampler = {"micro_batches_per_step": sizes[0]}, batch_sampler
        elif (
            micro_batches_per_step is not None
            or global_batch_size is None
            or micro_batch_size is None
        ):
            raise TypeError(
                "give global_batch_size and micro_batch_size, or else a batch_sampler and "
                "micro_batches_per_step"
            )
        else:
            global_size = check_int("global_batch_size", global_batch_size)
            sizes = global_size, check_int("micro_batch_size", micro_batch_size)
            settings = {"global_batch_size": sizes[0], "micro_batch_size": sizes[1]}
        # This constructor checks the sizes.
        _native.DataOrder(sizes[0], *sizes, None)
        if seed is None:
            drawn = int(torch.randint(2**63 - 1, ()))
            seed = _recovery.repeat(lambda: _exchange.broadcast(job, drawn))
        order, collate = Order(*sizes, shuffle, drop_last, sampler), collate_fn or default_collate
        workers = DataLoaderWorkers(
            num_workers=check_int("num_workers", num_workers, least=0),
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        shards = _shards(dataset)
        if shards and (shuffle or sampler is not None):
            raise ValueError("a stream has no indices to shuffle or sample; shuffle inside it")
        if sharded_by_instance and not shards:
            raise ValueError(
                "sharded_by_instance is for an IterableDataset; give every instance the whole of "
                "a data set that has indices"
            )
        if not shards:
            _check_indexed(dataset, order, batch_sampler is not None)

        def source(seed: int) -> Source:
            if shards:
                return Shards(job, seed, shards, order, collate, workers, sharded_by_instance)
            kind = IndexedSource if batch_sampler is None else BatchSampledSource
            return kind(job, seed, _Samples(dataset, collate), order, workers)

        self.dataset = dataset
        """As it was given."""
        settings |= {"shuffle": shuffle, "drop_last": drop_last}
        super().__init__(job, check_int("seed", seed, least=0), source, settings)


class _Samples(Samples):
    is_seeded_by_sample = False

    def checksum(self) -> int:
        return _checksum(self.dataset)

    def take(self, samples: list[Any]) -> Any:
        """One gather for each tensor gives what the usual collation would, and sooner."""
        is_usual = type(self.dataset) is TensorDataset and self.collate is default_collate
        is_usual = is_usual and all(map(_is_plain, self.dataset.tensors))
        if not (is_usual and all(type(one) is int and one >= 0 for one in samples)):
            return super().take(samples)
        rows = torch.tensor(samples, device="cpu")
        return [one.index_select(0, rows) for one in self.dataset.tensors]


def _is_plain(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous()


def _checksum(data: object) -> int:
    """Checksums the indices of splits, and the arrays that hold the samples."""
    parts: Iterable[object] = ()
    if kinds.is_array(data):
        return checksums.of_rows(data)
    if isinstance(data, Subset):
        parts = np.asarray(data.indices), data.dataset
    elif isinstance(data, ConcatDataset):
        parts = data.datasets
    elif isinstance(data, TensorDataset):
        parts = data.tensors
    return comparison.digest([*map(_checksum, parts)])


def _check_indexed(dataset: object, order: Order, is_batched: bool) -> None:
    counted = dataset if order.sampler is None else order.sampler
    if not (hasattr(dataset, "__getitem__") and (is_batched or isinstance(counted, Sized))):
        raise TypeError(
            f"cannot load from a {type(dataset).__name__}; give a data set with __getitem__ "
            "and __len__ (a sampler needs __len__ too), or an IterableDataset"
        )
    if isinstance(
        getattr(order.sampler, "sampler", None) if is_batched else order.sampler, DistributedSampler
    ):
        raise ValueError("the loader shares out the samples; remove the DistributedSampler")
    if order.shuffle and order.sampler is not None:
        raise ValueError("`shuffle` and `sampler` both set the order; give one of them")


def _shards(dataset: object) -> list[IterableDataset[Any]]:
    """Returns the shards of a stream, or nothing for a data set that has indices."""
    parts = dataset if isinstance(dataset, list | tuple) else [dataset]
    streams = [part for part in parts if isinstance(part, IterableDataset)]
    return streams if len(streams) == len(parts) else []
