"""What reading by index and reading a stream share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from podrun import _native
from podrun.torch import _randomness

_T = TypeVar("_T")


@dataclass(frozen=True)
class Settings:
    global_batch_size: int
    micro_batch_size: int
    max_micro_batches: int
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    workers: dict[str, Any]
    """Arguments for `DataLoader`."""

    def seed_loading(self, epoch: int, step: int, index: int) -> None:
        _randomness.seed_all(_native.seed(self.seed, "loading", (epoch, step, index)))

    def data_loader(self, items: Dataset[Any], **more: Any) -> DataLoader[Any]:
        """One that yields `items` as they are, and draws nothing from the global generator."""
        options = self.workers | more
        return DataLoader(
            items, batch_size=None, collate_fn=_unchanged, generator=torch.Generator(), **options
        )


def _unchanged(item: _T) -> _T:
    return item


class Relay:
    """A sampler whose content can change, as persistent workers need."""

    def __init__(self) -> None:
        self.content: Callable[[], Iterable[Any]] = tuple

    def __iter__(self) -> Iterator[Any]:
        return iter(self.content())
