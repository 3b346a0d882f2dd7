"""Adds checksums of the weights to the run record, by which a report compares two runs."""

import atexit
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import podrun
from podrun import _native
from podrun._training import consistency
from podrun._values import checksums

_is_taken = False


class WeightHistory:
    """Only a program's first model has one. It reads a few elements of each array, in few steps."""

    def __init__(self, job: podrun.Job) -> None:
        global _is_taken
        self._job, self._is_on, _is_taken = job, not _is_taken, True

    def before_step(self, arrays: Iterable[Any]) -> None:
        # These are the steps that wait for a GPU anyway, to check the weights.
        if consistency.is_due(_native.steps_done(self._job) + 1):
            self._report(arrays)

    def after_steps(self, arrays: Iterable[Any]) -> None:
        """With no step counted, they may be those of a checkpoint."""
        if _native.steps_done(self._job):
            self._report(arrays)

    def at_exit(self, model: Any, arrays_of: Callable[[Any], Iterable[Any]]) -> None:
        """Also reports the last weights, if the program still has `model` then."""
        alive = weakref.ref(model)

        def report() -> None:
            # After an error the weights may be in mid-update, and a device unusable.
            if (kept := alive()) is not None and not hasattr(sys, "last_value"):
                self.after_steps(arrays_of(kept))

        atexit.register(report)

    def _report(self, arrays: Iterable[Any]) -> None:
        if self._is_on and self._job.instance == 0 and (sums := [*map(checksums.sampled, arrays)]):
            _native.report_weights(self._job, consistency.checksum([sums]))
