"""The public loader: checks its settings, and counts the epochs."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from podrun import _native
from podrun._numbers import whole_number
from podrun._training import notes
from podrun._training.epochs import Epochs
from podrun.torch._indexed import Indexed
from podrun.torch._reading import Settings
from podrun.torch._setup import init
from podrun.torch._streams import Streamed


class Loader(Epochs[Indexed | Streamed]):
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
        global_batch_size: int,
        micro_batch_size: int,
        shuffle: bool = False,
        sampler: Iterable[Any] | None = None,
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
    ) -> None:
        job = init()
        sizes = (
            whole_number("global_batch_size", global_batch_size),
            whole_number("micro_batch_size", micro_batch_size),
        )
        _, max_micro_batches = _native.DataOrder(sizes[0], *sizes, None).size(0)
        if seed is None:
            seed = job.broadcast_object(int(torch.randint(2**63 - 1, ())))
        settings = Settings(
            *sizes,
            max_micro_batches,
            seed=whole_number("seed", seed, least=0),
            drop_last=drop_last,
            collate=collate_fn or default_collate,
            workers={
                "num_workers": whole_number("num_workers", num_workers, least=0),
                "pin_memory": pin_memory,
                "prefetch_factor": prefetch_factor,
                "persistent_workers": persistent_workers,
                "timeout": timeout,
                "worker_init_fn": worker_init_fn,
                "multiprocessing_context": multiprocessing_context,
            },
        )
        shards = _shards(dataset)
        if shards and (shuffle or sampler is not None):
            raise ValueError("a stream has no indices to shuffle or sample; shuffle inside it")
        if sharded_by_instance and not shards:
            raise ValueError(
                "sharded_by_instance is for an IterableDataset; give every instance the whole of "
                "a data set that has indices"
            )

        def source(seed: int) -> Indexed | Streamed:
            seeded = replace(settings, seed=seed)
            if shards:
                return Streamed(job, shards, seeded, sharded_by_instance)
            return Indexed(job, dataset, seeded, shuffle, sampler)

        self.dataset = dataset
        """As it was given."""
        super().__init__(job, settings.seed, source)
        self._podrun_settings = {
            "data": self._source.summary,
            "global_batch_size": sizes[0],
            "micro_batch_size": sizes[1],
            "shuffle": shuffle,
            "drop_last": drop_last,
        }
        notes.agree(job, "a loader's settings", notes.listed(self._podrun_settings, seed=seed))
        notes.agree(
            job,
            "their data",
            f"checksum {self._source.checksum:08x}",
            "call torch.manual_seed, with one seed for all, before the data is made or split",
        )


def _shards(dataset: object) -> list[IterableDataset[Any]]:
    """Empty for a data set that has indices."""
    parts = dataset if isinstance(dataset, list | tuple) else [dataset]
    streams = [part for part in parts if isinstance(part, IterableDataset)]
    return streams if len(streams) == len(parts) else []
