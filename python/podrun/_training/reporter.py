"""Adds the means of steps and evaluations to the run record."""

import atexit
import copy
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

import podrun

_LEAST_GAP_SECS = 1.0
_RECENT_STEPS = 32


def _named(means: Any) -> dict[str, float]:
    """A single mean is taken for the loss."""
    return means if isinstance(means, dict) else {"loss": means}


class Reporter:
    def __init__(self, job: podrun.Job, named: Callable[[Any], dict[str, float]] = _named) -> None:
        self._job, self._named, self._next_time = job, named, 0.0
        self._held: Any = None
        self._losses = deque[float](maxlen=_RECENT_STEPS)
        # Or the record would end on whichever step came a second before the last.
        atexit.register(self._let_go)

    def step(self, means: Any) -> None:
        """Most steps are passed over, but not a spike of the loss or its first NaN."""
        self._held = copy.copy(means)
        loss = abs(float(means.get("loss", 0) if isinstance(means, dict) else means))
        if self._stands_out(loss) or time.monotonic() > self._next_time:
            self._let_go()
        self._losses.append(loss)

    def _stands_out(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return all(map(math.isfinite, islice(reversed(self._losses), 1)))
        return loss > 2 * max(self._losses, default=0)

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
