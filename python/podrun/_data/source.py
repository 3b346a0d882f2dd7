"""Where a loader's batches come from: a data set with indices, or a stream."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import podrun
from podrun import _native, _recovery
from podrun._training.batch import NO_RELOAD, Batch, MicroBatch


@dataclass(eq=False)
class SourcePass:
    """One pass over a source."""

    batches: Generator[Batch, None, None]
    origin: Any = None
    """What the pass started from, if a resume needs that to make it again."""
    num_steps: int | None = None
    """The steps of its epoch, where epochs differ in length."""


def position_key(numbered_steps: int, epoch: int, step: int, index: int) -> tuple[int, int, int]:
    return (epoch, 0, step * numbered_steps + index) if numbered_steps else (epoch, step, index)


class Source(ABC):
    summary: str
    can_reload = False
    """Whether any instance can load any micro-batch."""
    numbered_steps = 0
    """If this gives the micro-batches in a step, their seeds follow their number in the epoch."""

    def __init__(self, job: podrun.Job, seed: int) -> None:
        self._job, self._seed = job, seed
        if not self.can_reload:
            _recovery.forbid_in_place(NO_RELOAD)

    @abstractmethod
    def steps_per_epoch(self) -> int | None: ...

    @abstractmethod
    def read(self, epoch: int, first_step: int, origin: Any = None) -> SourcePass: ...

    def checksum(self) -> int:
        """Returns a checksum of the arrays and splits that can be read without the user's code."""
        return 0

    def example(self) -> Any:
        """Returns the first micro-batch, even another instance's. Call it before `read`."""
        raise NotImplementedError

    def prepare_state(self) -> None:  # noqa: B027 - most have nothing to share
        """Runs on all instances before a save, and may be collective."""

    def state(self) -> dict[str, Any]:
        """What has changed in the user's objects."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - arrays have no state
        """Puts back what `state` gave."""

    def history(self, unfinished: Sequence[tuple[SourcePass, int]] = ()) -> Any:
        """Returns what `replay` needs. `unfinished` gives the done steps of the open passes."""
        return None

    def replay(self, history: Any, place: tuple[int, int] | None = None) -> None:  # noqa: B027
        """Brings a stream back to where it was. The next pass will continue at `place`."""

    def close(self) -> None:  # noqa: B027 - only streams hold anything
        """Ends the passes that are open, with their workers."""

    def _batch(
        self,
        place: tuple[int, int],
        num_samples: int,
        num_micro_batches: int,
        own: Mapping[int, tuple[Any, ...]],
        most: int = 0,
    ) -> Batch:
        """`own` has each local micro-batch's fields from `data` on. A full step has `most`."""
        most, micro_batches = most or num_micro_batches, self._micro_batches(place, own)
        return Batch(num_samples, *place, num_micro_batches, most, micro_batches, self._seed)

    def _micro_batches(
        self, place: tuple[int, int], own: Mapping[int, tuple[Any, ...]]
    ) -> dict[int, MicroBatch]:
        seed, key = self._seed, functools.partial(position_key, self.numbered_steps)
        return {
            at: MicroBatch(at, _native.seed(seed, "computing", key(*place, at)), *one)
            for at, one in own.items()
        }

    def _loading_seed(self, *position: int) -> int:
        return _native.seed(self._seed, "loading", position)
