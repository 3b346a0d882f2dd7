"""Reads a data set that has indices. An instance loads only its own micro-batches."""

import zlib
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, DistributedSampler, Subset, TensorDataset

import podrun
from podrun import _native
from podrun._bytes import as_bytes
from podrun._training.batch import Batch, MicroBatch, own_share
from podrun.torch import _randomness
from podrun.torch._reading import Relay, Settings


@dataclass(frozen=True)
class _Request:
    position: tuple[int, int, int]
    """Epoch, step and micro-batch."""
    samples: list[Any]


class _MicroBatches(Dataset[Any]):
    def __init__(self, dataset: Any, settings: Settings) -> None:
        self.dataset, self.settings = dataset, settings

    def __getitem__(self, request: _Request) -> tuple[Any, int]:
        self.settings.seed_loading(*request.position)
        if fetch_all := getattr(self.dataset, "__getitems__", None):
            samples = fetch_all(request.samples)
        else:
            samples = [self.dataset[sample] for sample in request.samples]
        return self.settings.collate(samples), len(request.samples)


def _checksum(data: object) -> int:
    """Of what shows without a call of the user's code: splits, and the first of tensors' rows."""
    parts: Iterable[object] = ()
    if isinstance(data, Subset):
        return zlib.crc32(np.asarray(data.indices).tobytes(), _checksum(data.dataset))
    if isinstance(data, Tensor):
        return zlib.crc32(as_bytes(data[0].to_dense()).numpy().data) if len(data) else 0
    if isinstance(data, ConcatDataset):
        parts = data.datasets
    elif isinstance(data, TensorDataset):
        parts = data.tensors
    return zlib.crc32(repr([*map(_checksum, parts)]).encode())


class Indexed:
    def __init__(
        self,
        job: podrun.Job,
        dataset: Any,
        settings: Settings,
        shuffle: bool,
        sampler: Iterable[Any] | None,
    ) -> None:
        counted = dataset if sampler is None else sampler
        if not (hasattr(dataset, "__getitem__") and isinstance(counted, Sized)):
            raise TypeError(
                f"cannot load from a {type(dataset).__name__}; give a data set with __getitem__ "
                "and __len__ (a sampler needs __len__ too), or an IterableDataset"
            )
        if isinstance(sampler, DistributedSampler):
            raise ValueError("the loader shares out the samples; remove the DistributedSampler")
        if shuffle and sampler is not None:
            raise ValueError("`shuffle` and `sampler` both set the order; give one of them")
        self._job, self._settings, self._sampler = job, settings, sampler
        self._num_samples = len(counted)
        self._order = _native.DataOrder(
            self._num_samples,
            settings.global_batch_size,
            settings.micro_batch_size,
            settings.seed if shuffle else None,
        )
        if self.steps_per_epoch() == 0:
            raise ValueError(
                f"drop_last leaves nothing of {self._num_samples} samples in batches of "
                f"{settings.global_batch_size}; turn it off, or make the batch smaller"
            )
        self._requests = Relay()
        self._loader = settings.data_loader(
            _MicroBatches(dataset, settings), sampler=self._requests
        )
        self.checksum = _checksum(dataset)
        self.summary = f"{self._num_samples} samples"

    def steps_per_epoch(self) -> int:
        if self._settings.drop_last:
            return self._num_samples // self._settings.global_batch_size
        return self._order.steps_per_epoch

    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        settings, sampled = self._settings, self._sample(epoch)
        self._requests.content = lambda: self._requests_of(epoch, first_step, sampled)
        loaded = iter(self._loader)
        most = self._order.size(0)[1]
        for step in range(first_step, self.steps_per_epoch()):
            num_samples, num_micro_batches = self._order.size(step)
            with _randomness.preserved():
                own = {
                    index: MicroBatch.at(settings.seed, epoch, step, index, *next(loaded))
                    for index in own_share(self._job, num_micro_batches)
                }
            yield Batch(num_samples, epoch, step, num_micro_batches, most, own)

    def _sample(self, epoch: int) -> list[Any] | None:
        if self._sampler is None:
            return None
        with _randomness.preserved():
            _randomness.seed_all(_native.seed(self._settings.seed, "sampling", (epoch,)))
            sampled = list(self._sampler)
        if len(sampled) != self._num_samples:
            raise ValueError(
                f"the sampler gave {len(sampled)} indices, and its length was {self._num_samples}"
            )
        # It may have a generator of its own, which the seed does not reach.
        return self._job.broadcast_object(sampled)

    def _requests_of(
        self, epoch: int, first_step: int, sampled: list[Any] | None
    ) -> Iterator[_Request]:
        for step in range(first_step, self.steps_per_epoch()):
            for index in own_share(self._job, self._order.size(step)[1]):
                places = self._order.samples(epoch, step, index)
                samples = places if sampled is None else [sampled[place] for place in places]
                yield _Request((epoch, step, index), samples)
