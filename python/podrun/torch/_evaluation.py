"""Runs a function over batches without gradients, and leaves the model as it was."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from numbers import Integral
from typing import Any

import torch

import podrun
from podrun import _recovery
from podrun._training import consistency, evaluation, messages
from podrun._training.batch import Batch, MicroBatch
from podrun._training.loss_sums import LossOutput
from podrun.torch import _devices, _kernels, _micro_steps, _outputs, _randomness
from podrun.torch._chunking import Chunker
from podrun.torch._guard import StateGuard
from podrun.torch._model import ModelInfo
from podrun.torch._probes import FunctionHistory
from podrun.torch._reachable import Reachable
from podrun.torch._runner import Runner, Task, Work, of_user
from podrun.torch._statistics import Statistics


class Evaluation:
    def __init__(
        self,
        job: podrun.Job,
        runner: Runner,
        info: ModelInfo,
        function: Callable[..., Any],
        history: FunctionHistory,
        chunker: Chunker | None,
    ) -> None:
        self._job, self._runner, self._info = job, runner, info
        self._function, self._history, self._chunker = function, history, chunker
        self._statistics = Statistics(info.original.statistics)
        self._is_training = any(module.training for module in info.modules.values())
        self._reachable = Reachable(info, of_user(function))
        # Metrics are merged after each batch, since each micro-batch's state may be large.
        self._has_metrics = consistency.any_true(job, bool(self._reachable.metrics))

    def means(self, batches: Iterable[Batch]) -> Any:
        def compute(batch: Batch) -> list[LossOutput]:
            found = self._run(batch, batch._seeded_micro_batches())
            return [*chain.from_iterable(found.values())]

        share = self._share if self._has_metrics else None
        return evaluation.means(self._job, batches, compute, _devices.fetch, share)

    def _share(self, batch: Batch, own: Any, updates_metrics: bool = True) -> list[Any]:
        """Returns each instance's `own`. The metrics change only once nothing can fail."""
        parts = evaluation.share(self._job, batch, (own, self._metrics.states))
        self._metrics.merge(states for _, states in parts if updates_metrics)
        return [one for one, _ in parts]

    def predictions(self, batches: Iterable[Batch]) -> Any:
        parts, samples, num_samples = [], [], 0
        for batch in batches:
            found = _recovery.on_batch(batch, functools.partial(self._gather_seeded, batch))
            parts += [part for of_one, _ in found.values() for part in of_one]
            samples += [sample for _, of_one in found.values() for sample in of_one]
            num_samples += batch.num_samples
        if not parts:
            raise ValueError("there is no sample to predict; give a loader that has some")
        order = None
        if all(isinstance(one, Integral) for one in samples) and samples != sorted(samples):
            order = sorted(range(len(samples)), key=samples.__getitem__)
        return _outputs.join(parts, num_samples, order)

    def _gather_seeded(self, batch: Batch) -> dict[int, tuple[list[Any], Sequence[Any]]]:
        return self.gather(batch, batch._seeded_micro_batches())

    def gather(
        self, batch: Batch, own: dict[int, MicroBatch], updates_metrics: bool = True
    ) -> dict[int, tuple[list[Any], Sequence[Any]]]:
        """Returns, for all micro-batches in order, their chunks' outputs and their samples."""
        found = {
            index: ([one.outputs for one in outputs], own[index].samples)
            for index, outputs in self._run(batch, own).items()
        }
        parts = self._share(batch, found, updates_metrics)
        return dict(sorted((one for part in parts for one in part.items()), key=lambda one: one[0]))

    def _run(self, batch: Batch, own: dict[int, MicroBatch]) -> dict[int, list[LossOutput]]:
        info, function, results = self._info, self._function, {}
        rerun = _micro_steps.rerun_of(function, info.original)
        guard = StateGuard(info, self._reachable, self._history, rerun, is_training=False)

        def probe(data: Any) -> None:
            with guard.discarded():
                _micro_steps.call_on_copy(function, info.original, data)

        def compute(task: Task) -> None:
            results[task.micro_batch.index] = _micro_steps.evaluate(function, task, self._chunker)
            if self._is_training:
                self._statistics.take_changes(task.replica.statistics, torch.float32)

        _kernels.watch_warnings()
        try:
            with torch.no_grad():
                if self._chunker:
                    with _randomness.preserved([info.original.device]):
                        self._chunker.measure(batch._micro_batches.values(), probe)
                race = self._runner.run(info, function, batch, own, Work(compute), guard)
        finally:
            self._statistics.restore()
        # A retry of the batch would repeat what the function writes out, such as predictions.
        if cause := guard.finish() or race:
            messages.not_repeatable(
                f"{cause} only in some micro-batches, so one batch of an evaluation may not repeat"
            )
        self._metrics = guard.metrics
        return results
