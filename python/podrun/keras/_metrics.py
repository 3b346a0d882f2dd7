"""Combines the metrics of micro-batches.

Each micro-batch updates the metrics' variables from zero, and the variables are summed, not the
results. So a metric such as AUC is that of all the samples.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import podrun
from podrun import _native, _recovery
from podrun.keras import _variables
from podrun.keras._computation import Computation


class MetricSums:
    """The metrics of one epoch or evaluation, which continue from what the variables hold."""

    def __init__(self, job: podrun.Job, model: Any, is_in_step: bool, start: Any = None) -> None:
        self._job, self._is_in_step = job, is_in_step
        self._variables = _variables.of_metrics(model)
        if start is not None:
            self._assign(start)
        self._start = _variables.flat(self._variables) if start is None else start
        self._sums = _native.Metrics(len(self._start))
        self._own: list[Any] = []

    def check_complete(self) -> None:
        if not self._is_in_step and _recovery.state.purpose != "whole":
            _recovery.end("each instance had its own part of the epoch's metrics")

    def add(self, values: Any) -> None:
        if self._is_in_step:
            self._sums.add(values.tolist())
        else:
            self._own.append(values)

    def drop_step(self) -> None:
        """Call it in place of `of_step`, for a step that is made again."""
        self._own = []

    def take_shared(self) -> _native.Metrics | None:
        """Returns the sums that travel with this step, if there are any."""
        if not self._is_in_step:
            return None
        sums, self._sums = self._sums, _native.Metrics(len(self._start))
        return sums

    def of_step(self, shared_totals: list[float]) -> Any:
        """Returns what to add to the variables. With "on_host", that is this instance's part."""
        own, self._own = self._own, []
        for values in own:
            self._sums.add(values.tolist())
        return shared_totals if self._is_in_step else sum(own, np.zeros(len(self._start)))

    def so_far(self) -> Any:
        """The variables' values over all instances. A collective call."""
        if self._is_in_step:
            return _variables.flat(self._variables)
        self.check_complete()
        return self._start + _native.Metrics.totals(self._job, [self._sums])[0][0]

    def finish(self) -> None:
        if not self._is_in_step:
            self._assign(self.so_far())

    def _assign(self, vector: Any) -> None:
        for variable, value in _variables.split(vector, self._variables):
            variable.assign(value.astype(variable.dtype))


def check_additive(computation: Computation, from_zero: Any, run: Callable[[Any], Any]) -> None:
    """Refuses a metric that is no sum. `run` repeats one micro-batch from another start."""
    if not len(from_zero):
        return
    start = np.ceil(2 * np.abs(np.nan_to_num(from_zero, posinf=0, neginf=0)) + 64)
    is_sum = np.isclose(run(start), start + from_zero, rtol=1e-5, equal_nan=True)
    for variable, verdict in _variables.split(is_sum, computation.metrics):
        # Half precision rounds too much to tell.
        if not verdict.all() and "16" not in variable.dtype:
            raise NotImplementedError(
                f"the metric's variable {variable.path} is not a sum over the samples, so podrun "
                "cannot combine it across replicas; let update_state only add to it"
            )
