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
from podrun import _native

_MIN_INTERVAL_SECS = 1.0
_RECENT_STEPS = 32


def _named(means: Any) -> dict[str, float]:
    """A single mean is taken for the loss."""
    return means if isinstance(means, dict) else {"loss": means}


class Reporter:
    def __init__(self, job: podrun.Job, named: Callable[[Any], dict[str, float]] = _named) -> None:
        self._job, self._named, self._next_time = job, named, 0.0
        self._pending: Any = None
        self._losses = deque[float](maxlen=_RECENT_STEPS)
        # Otherwise the record would lack the last step, unless that happened to be reported.
        atexit.register(self._flush)

    def step(self, means: Any) -> None:
        """Reports about one step a second, and also a spike of the loss or its first NaN."""
        self._pending = copy.copy(means)
        loss = abs(float(means.get("loss", 0) if isinstance(means, dict) else means))
        if self._is_spike(loss) or time.monotonic() > self._next_time:
            self._flush()
        self._losses.append(loss)

    def _is_spike(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return all(map(math.isfinite, islice(reversed(self._losses), 1)))
        return loss > 2 * max(self._losses, default=0)

    def result(self, means: Any, prefix: str = "") -> None:
        self._flush()
        metrics = [(prefix + name, mean) for name, mean in self._named(means).items()]
        # A name that is too long is no reason to fail a step.
        with suppress(ValueError):
            _native.report_at(self._job, _native.steps_done(self._job), metrics, is_automatic=True)

    def _flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self._next_time = time.monotonic() + _MIN_INTERVAL_SECS
            self.result(pending)
