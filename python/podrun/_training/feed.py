"""Batches of NumPy arrays, for Keras and JAX: what all kinds of data share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import podrun
from podrun import _native
from podrun._training.batch import Batch, MicroBatch, own_share
from podrun._training.epochs import Epochs


@dataclass(frozen=True)
class Trees:
    """Nested arrays, as the framework understands them."""

    map: Callable[..., Any]
    """Like `jax.tree.map`: None is no leaf."""

    def leaves(self, tree: Any) -> list[Any]:
        found: list[Any] = []
        self.map(found.append, tree)
        return found

    def as_numpy(self, tree: Any) -> Any:
        return self.map(_as_numpy, tree)

    def num_samples(self, tree: Any) -> int:
        shapes = [leaf.shape for leaf in self.leaves(tree)]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0] == ():
            raise ValueError(
                f"the data's arrays have the shapes {shapes[:8]}; the first axis of each must run "
                "over the same samples, so batch a data set before you give it"
            )
        return int(shapes[0][0])

    def take(self, tree: Any, samples: Any) -> Any:
        return self.map(lambda leaf: leaf[samples], tree)


def _as_numpy(leaf: Any) -> Any:
    kind = type(leaf)
    if any(word in f"{kind.__module__}.{kind.__name__}".lower() for word in ("sparse", "ragged")):
        raise TypeError(f"the data holds a {kind.__name__}; give dense arrays, padded if need be")
    return np.asarray(leaf)


class Feed(ABC):
    """An epoch is one pass over the data."""

    summary: str

    def __init__(self, job: podrun.Job, trees: Trees, seed: int) -> None:
        self._job, self._trees, self._seed = job, trees, seed

    @abstractmethod
    def steps_per_epoch(self) -> int | None: ...

    @abstractmethod
    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]: ...

    @abstractmethod
    def example(self) -> Any:
        """The first micro-batch, also on an instance that gets none. Only before `batches`."""

    def history(self) -> Any:
        """What `replay` needs."""
        return None

    def replay(self, history: Any) -> None:  # noqa: B027 - only streams have a past
        """Brings the data to where it was when `history` was taken."""

    def close(self) -> None:  # noqa: B027 - only streams hold anything
        """Ends the pass that is open, with its workers."""

    def _cut(
        self, position: tuple[int, int], num_samples: int, size: int, take: Callable[[slice], Any]
    ) -> Batch:
        """Cuts a global batch into micro-batches of `size`. The last may be short."""
        count = -(-num_samples // size)
        own = {at: take(slice(at * size, (at + 1) * size)) for at in own_share(self._job, count)}
        return self._batch(position, num_samples, count, own)

    def _batch(
        self, position: tuple[int, int], num_samples: int, count: int, own: dict[int, Any]
    ) -> Batch:
        micro_batches = {
            index: MicroBatch.at(self._seed, *position, index, data) for index, data in own.items()
        }
        return Batch(num_samples, *position, count, count, micro_batches)

    def _loading_seed(self, *position: int) -> int:
        return _native.seed(self._seed, "loading", position)


class FeedEpochs(Epochs[Feed]):
    def state_dict(self) -> dict[str, Any]:
        """The position in the data. It holds for any layout."""
        return super().state_dict() | {"history": self._source.history()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration the rest of that epoch. A stream is read up to there again."""
        super().load_state_dict(state)
        self._source.replay(state["history"])
