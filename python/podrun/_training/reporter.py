"""Adds the means of steps and evaluations to the run record."""

import atexit
import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import podrun

_LEAST_GAP_SECS = 1.0


def _named(means: Any) -> dict[str, float]:
    """A single mean is taken for the loss."""
    return means if isinstance(means, dict) else {"loss": means}


class Reporter:
    def __init__(self, job: podrun.Job, named: Callable[[Any], dict[str, float]] = _named) -> None:
        self._job, self._named, self._next_time = job, named, 0.0
        self._held: Any = None
        # Or the record would end on whichever step came a second before the last.
        atexit.register(self._let_go)

    def step(self, means: Any) -> None:
        """Most steps are passed over."""
        self._held = copy.copy(means)
        if time.monotonic() > self._next_time:
            self._let_go()

    def result(self, means: Any, prefix: str = "") -> None:
        self._let_go()
        # A name that is too long is no reason to fail a step.
        with suppress(ValueError):
            self._job.report(**{prefix + name: mean for name, mean in self._named(means).items()})

    def _let_go(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self._next_time = time.monotonic() + _LEAST_GAP_SECS
            self.result(held)
