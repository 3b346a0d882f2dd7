"""Reads streams.

A *reader* goes through some of the shards, and fills the same micro-batches of every step. An
instance runs each reader that fills one of its own, and keeps only those. A reader that has run
dry leaves its micro-batches empty, and the epoch ends when all have.
"""

import hashlib
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import IterableDataset

import podrun
from podrun import _native
from podrun._bytes import as_bytes
from podrun._training import notes
from podrun._training.batch import Batch, MicroBatch, own_share
from podrun.torch import _randomness
from podrun.torch._reading import Settings


@dataclass(frozen=True)
class _Reader:
    shards: list[IterableDataset[Any]]
    micro_batches: range


class _Piece(NamedTuple):
    """What a reader found for one micro-batch."""

    micro_batch: int
    num_samples: int
    digest: bytes | None
    data: Any


class _Steps(IterableDataset[list[_Piece]]):
    """Runs some readers, in this process or in one worker."""

    def __init__(self, readers: list[_Reader], share: range, epoch: int, settings: Settings):
        self.readers, self.share, self.epoch, self.settings = readers, share, epoch, settings

    def __iter__(self) -> Iterator[list[_Piece]]:
        streams = [chain.from_iterable(reader.shards) for reader in self.readers]
        for step in count():
            pieces: list[_Piece] = []
            for reader, stream in zip(self.readers, streams, strict=True):
                pieces += self._read(stream, step, reader.micro_batches)
            if not pieces:
                return
            yield pieces

    def _read(self, stream: Iterator[Any], step: int, indices: range) -> Iterator[_Piece]:
        for index in indices:
            self.settings.seed_loading(self.epoch, step, index)
            samples = list(islice(stream, self.settings.micro_batch_size))
            if not samples:
                return
            is_own, is_checked = index in self.share, (step, index) == (0, indices.start)
            data = self.settings.collate(samples) if is_own or is_checked else None
            digest = _digest(data) if is_checked else None
            yield _Piece(index, len(samples), digest, data if is_own else None)


def _digest(data: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    # Hugging Face's batches keep their tensors in a `data` dictionary.
    for leaf in tree_leaves(data.data if hasattr(data, "keys") and hasattr(data, "data") else data):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            digest.update(as_bytes(leaf).numpy().data)
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
    return digest.digest()


class Streamed:
    checksum = 0
    """Streams are compared as they are read."""

    def __init__(
        self,
        job: podrun.Job,
        shards: list[IterableDataset[Any]],
        settings: Settings,
        is_sharded_by_instance: bool,
    ) -> None:
        if settings.workers["persistent_workers"]:
            raise ValueError("a stream's workers start anew in each epoch; drop persistent_workers")
        self._job, self._settings = job, settings
        self._share = own_share(job, settings.max_micro_batches)
        if is_sharded_by_instance:
            self._check_that_all_read()
            notes.note("the stream is sharded by instance, so the result depends on the layout")
            self._readers = [_Reader(shards, self._share)]
            self.summary = "a stream of its own"
        else:
            self._readers = [
                _Reader([shards[shard] for shard in own_shards], indices)
                for own_shards, indices in _native.readers(len(shards), settings.max_micro_batches)
                if max(indices.start, self._share.start) < min(indices.stop, self._share.stop)
            ]
            self.summary = f"a stream of {len(shards)} shards"
        if settings.workers["num_workers"] > len(self._readers) > 0:
            notes.note("a stream's shard has one worker at most; for more, give a list of shards")
        self._whole = shards[0] if len(shards) == 1 and not is_sharded_by_instance else None

    def _check_that_all_read(self) -> None:
        if self._settings.max_micro_batches < self._job.num_replicas:
            raise ValueError(
                f"a step has {self._settings.max_micro_batches} micro-batches for "
                f"{self._job.num_replicas} replicas, so an instance's stream might never be read; "
                "make the global batch larger, or the micro-batches smaller"
            )

    def steps_per_epoch(self) -> int | None:
        if not isinstance(self._whole, Sized):
            return None
        full, rest = divmod(len(self._whole), self._settings.global_batch_size)
        return full + (rest > 0 and not self._settings.drop_last)

    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]:
        settings, sources = self._settings, self._start(epoch)
        for step in count():
            with _randomness.preserved():
                pieces = [piece for source in sources for piece in next(source, [])]
            num_samples = self._count(pieces)
            if num_samples < (settings.global_batch_size if settings.drop_last else 1):
                return
            if step < first_step:
                continue
            own = {
                index: MicroBatch.at(settings.seed, epoch, step, index, data, size)
                for index, size, _, data in pieces
                if index in self._share
            }
            most = settings.max_micro_batches
            yield Batch(num_samples, epoch, step, most, most, own)

    def _start(self, epoch: int) -> list[Iterator[list[_Piece]]]:
        """Each worker is the only one of its `DataLoader`, so that no shard splits itself again."""
        for shard in chain.from_iterable(reader.shards for reader in self._readers):
            if hasattr(shard, "set_epoch"):
                shard.set_epoch(epoch)
        settings, workers = self._settings, self._settings.workers["num_workers"]
        loaders = min(max(workers, 1), len(self._readers))
        steps = [
            _Steps(self._readers[first::loaders], self._share, epoch, settings)
            for first in range(loaders)
        ]
        return [iter(settings.data_loader(one, num_workers=min(workers, 1))) for one in steps]

    def _count(self, pieces: list[_Piece]) -> int:
        """The step's samples. Instances that run the same reader must have read the same."""
        own = {piece.micro_batch: (piece.num_samples, piece.digest) for piece in pieces}
        read = {index: own.get(index) for one in self._readers for index in one.micro_batches}
        found: dict[int, tuple[int, bytes | None] | None] = {}
        for index, content in chain.from_iterable(
            map(dict.items, self._job.all_gather_object(read))
        ):
            if found.setdefault(index, content) != content:
                raise podrun.MismatchError(
                    "the instances read different samples from one stream; give all the same "
                    "stream, with no generator of its own that is unseeded, or if you have sharded "
                    "it yourself, pass sharded_by_instance=True"
                )
        return sum(content[0] for content in found.values() if content)
