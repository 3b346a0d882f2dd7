"""Where a loader's batches come from: a data set with indices, or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import podrun
from podrun import _native
from podrun._training.batch import Batch, MicroBatch


@dataclass(eq=False)
class Reading:
    """One pass over a source."""

    batches: Generator[Batch, None, None]
    origin: Any = None
    """What the pass started from, if a resume needs that to make it again."""


class Source(ABC):
    summary: str

    def __init__(self, job: podrun.Job, seed: int) -> None:
        self._job, self._seed = job, seed

    @abstractmethod
    def steps_per_epoch(self) -> int | None: ...

    @abstractmethod
    def read(self, epoch: int, first_step: int, origin: Any = None) -> Reading: ...

    def checksum(self) -> int:
        """Of the arrays and splits that show without a call of the user's code."""
        return 0

    def example(self) -> Any:
        """The first micro-batch, also on an instance that gets none. Only before `read`."""
        raise NotImplementedError

    def prepare_state(self) -> None:  # noqa: B027 - most have nothing to share
        """Runs on all instances before a save, and may be collective."""

    def state(self) -> dict[str, Any]:
        """What has changed in the user's objects."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - arrays have no state
        """Puts back what `state` gave."""

    def history(self, unfinished: Sequence[tuple[Reading, int]] = ()) -> Any:
        """What `replay` needs. `unfinished` has the steps of some passes that are to count."""
        return None

    def replay(self, history: Any, place: tuple[int, int] | None = None) -> None:  # noqa: B027
        """Brings a stream to where it was. A pass is going to go on at `place`."""

    def close(self) -> None:  # noqa: B027 - only streams hold anything
        """Ends the passes that are open, with their workers."""

    def _batch(
        self,
        place: tuple[int, int],
        num_samples: int,
        num_micro_batches: int,
        own: Mapping[int, tuple[Any, int]],
        most: int = 0,
    ) -> Batch:
        """`own` has each micro-batch's data and size. `most` is the count in a whole step."""
        micro_batches = {
            index: MicroBatch.at(self._seed, *place, index, *content)
            for index, content in own.items()
        }
        return Batch(
            num_samples, *place, num_micro_batches, most or num_micro_batches, micro_batches
        )

    def _loading_seed(self, *position: int) -> int:
        return _native.seed(self._seed, "loading", position)
