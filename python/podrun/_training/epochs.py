"""What all loaders do alike: count the epochs, and keep their place for a checkpoint."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

import podrun
from podrun import _native
from podrun._numbers import whole_number
from podrun._training.batch import Batch


class Source(Protocol):
    def steps_per_epoch(self) -> int | None: ...

    def batches(self, epoch: int, first_step: int) -> Iterator[Batch]: ...


_Source = TypeVar("_Source", bound=Source)


class Epochs(Generic[_Source]):
    def __init__(self, job: podrun.Job, seed: int, new_source: Callable[[int], _Source]) -> None:
        self._job, self._new_source = job, new_source
        self._seed, self._source = seed, new_source(seed)
        self._start = (0, 0)
        """The epoch and the step at which the next iteration starts."""
        self._place: tuple[int, int] | None = None
        """Those of the next batch, during an iteration and after a `break` out of one."""

    @property
    def epoch(self) -> int:
        """The epoch that is unfinished, or else the next. After a resume, start the loop here."""
        return (self._place or self._start)[0]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration. Otherwise they count up from 0."""
        self._place = None
        if epoch != self._start[0]:
            self._start = (whole_number("epoch", epoch, least=0), 0)

    def state_dict(self) -> dict[str, Any]:
        """The position in the data. It holds for any layout."""
        epoch, step = self._place or self._start
        return {"seed": self._seed, "epoch": epoch, "step": step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration the rest of that epoch. A stream is read up to there again."""
        self._start, self._place = (state["epoch"], state["step"]), None
        if state["seed"] != self._seed:
            self._seed, self._source = state["seed"], self._new_source(state["seed"])

    def __len__(self) -> int:
        """Steps in an epoch."""
        if (steps := self._source.steps_per_epoch()) is None:
            raise TypeError("the length of this stream is not known")
        return steps

    def __iter__(self) -> Iterator[Batch]:
        epoch, step = self._place = self._start
        self._start = (epoch + 1, 0)
        return self._follow(self._source.batches(epoch, step), epoch)

    def _follow(self, batches: Iterator[Batch], epoch: int) -> Iterator[Batch]:
        start = time.perf_counter_ns()
        for batch in batches:
            _native.count_loading(self._job, time.perf_counter_ns() - start)
            self._place = (epoch, batch._step + 1)
            yield batch
            start = time.perf_counter_ns()
        self._place = None
