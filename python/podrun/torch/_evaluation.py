"""One call of `evaluate`: the mean of a function over batches, which leaves the model as it was."""

from collections.abc import Callable
from typing import Any

import torch

import podrun
from podrun._training import notes
from podrun._training.batch import Batch
from podrun._training.tally import Tally
from podrun.torch import _micro_steps, _randomness
from podrun.torch._guard import Guard, History
from podrun.torch._model import Survey
from podrun.torch._pieces import Pieces
from podrun.torch._reach import Reach
from podrun.torch._runner import Runner, Task, Work
from podrun.torch._statistics import Statistics


class Evaluation:
    def __init__(
        self,
        job: podrun.Job,
        runner: Runner,
        survey: Survey,
        function: Callable[..., Any],
        history: History,
        pieces: Pieces | None,
    ) -> None:
        self._job, self._runner, self._survey = job, runner, survey
        self._function, self._history, self._pieces = function, history, pieces
        self._tally, self._num_samples = Tally(), 0
        self._statistics = Statistics(survey.original.statistics)
        self._is_training = any(module.training for module in survey.modules.values())
        self._reach = Reach(survey, function)
        # Metrics are merged after each batch, since each micro-batch's state may be large.
        self._has_metrics = notes.is_true_for_any(job, bool(self._reach.metrics))

    def add(self, batch: Batch) -> None:
        survey, function = self._survey, self._function
        rerun = _micro_steps.rerun_of(function, survey.original)
        guard = Guard(survey, self._reach, self._history, rerun, is_training=False)

        def probe(data: Any) -> None:
            with guard.discarded():
                _micro_steps.call_on_copy(function, survey.original, data)

        try:
            with torch.no_grad():
                if self._pieces:
                    with _randomness.preserved([survey.original.device]):
                        self._pieces.measure(batch._micro_batches.values(), probe)
                own, work = batch._for_one_use(), Work(self._compute)
                race = self._runner.run(survey, function, batch, own, work, guard)
        finally:
            self._statistics.restore()
        # To repeat the batch would repeat what the function writes out, such as predictions.
        if cause := guard.finish() or race:
            notes.not_repeatable(
                f"{cause} only in some micro-batches, so one batch of an evaluation may not repeat"
            )
        if self._has_metrics:
            guard.metrics.merge(self._job.all_gather_object(guard.metrics.states))
        self._tally.settle()
        self._num_samples += batch.num_samples

    def _compute(self, task: Task) -> None:
        for outcome in _micro_steps.evaluate(self._function, task, self._pieces):
            self._tally.add(outcome)
        if self._is_training:
            self._statistics.take_changes(task.replica.statistics, torch.float32)

    def means(self) -> Any:
        notes.agree(self._job, "their evaluation", f"{self._num_samples} samples")
        return self._tally.totals(self._job).means
