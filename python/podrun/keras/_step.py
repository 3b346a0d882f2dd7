"""One step of training or of evaluation, over all replicas."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import podrun
from podrun import _recovery
from podrun._audit.step import Audit
from podrun._training.batch import Batch, MicroBatch
from podrun._training.loss_sums import LossOutput
from podrun._training.replica_pool import Bind, ReplicaPool, run_one, seed_words
from podrun.keras import _back_ends, _batch_loss_check, _python_state
from podrun.keras._computation import Computation, Inputs, Outputs, Totals
from podrun.keras._metrics import MetricSums, check_additive


class Step:
    def __init__(self, job: podrun.Job, computation: Computation, accumulation: str, example: Any):
        self._job, self._computation = job, computation
        self._pool, self._steps = ReplicaPool(job), _back_ends.module().steps(job, accumulation)
        self._functions: _back_ends.Functions = _back_ends.module().Functions(job, computation)
        size = sum(int(np.prod(tuple(variable.shape))) for variable in computation.metrics)
        self._no_metrics = np.zeros(size, computation.dtype)

        def probe(metrics: Any) -> Any:
            inputs = self._inputs(example, 0, 1)._replace(metrics=metrics)
            return self._functions.micro_batch()(0, inputs)()

        # Even an instance that never gets a micro-batch must know which variables one changes.
        outputs: Outputs = probe(self._no_metrics)
        if self._functions.is_eager:
            _python_state.check(computation.model, lambda: probe(self._no_metrics))
        self._are_losses_checked = False
        self._changed = sorted(outputs.changes)
        summed = [*computation.trained, *(computation.weights[at] for at in self._changed)]
        self._shapes = [tuple(variable.shape) for variable in summed]
        from_zero = np.asarray(outputs.metrics)
        check_additive(computation, from_zero, lambda start: np.asarray(probe(start).metrics))

    def run(
        self, batch: Batch, prepare: Callable[[Any], Any], metrics: MetricSums
    ) -> dict[str, Any]:
        """Returns the logs. `prepare` turns a micro-batch's data into x, y and sample weights."""
        _recovery.forbid_in_place("the program trains with Keras")
        return _recovery.on_batch(batch, lambda: self._run(batch, prepare, metrics))

    def _run(
        self, batch: Batch, prepare: Callable[[Any], Any], metrics: MetricSums
    ) -> dict[str, Any]:
        metrics.check_complete()
        if batch._num_micro_batches > 1 and not self._are_losses_checked:
            _batch_loss_check.check(self._computation.model, self._computation.output_shapes)
            self._are_losses_checked = True
        own = batch._seeded_micro_batches()
        audit = Audit(self._job, batch, self._computation.is_training)
        while (logs := self._try(batch, own, prepare, metrics, audit)) is None:
            metrics.drop_step()
        return logs

    def _try(
        self,
        batch: Batch,
        own: dict[int, MicroBatch],
        prepare: Callable[[Any], Any],
        metrics: MetricSums,
        audit: Audit,
    ) -> dict[str, Any] | None:
        """Returns None if the step must be made again."""
        for_step, num_trained = self._functions.micro_batch(), len(self._computation.trained)
        bind: Bind = lambda replica, one: for_step(  # noqa: E731
            replica, self._inputs(prepare(one.data), one.seed, batch.num_samples)
        )
        results: list[tuple[Any, Any]] = []
        with self._steps.begin(batch, self._shapes, self._computation.dtype) as step:
            watched = audit.watch(step.submit, own.values())

            def submit(index: int, outputs: Outputs | None) -> None:
                if outputs:
                    results.append((outputs.counts, outputs.metrics))
                watched(index, self._summands(outputs) if outputs else None)

            self._pool.run(batch, bind, submit, not self._functions.is_eager, own)
            for (loss, weight), of_metrics in self._functions.fetch(results):
                step.losses.add(LossOutput({None: loss}, weight))
                metrics.add(of_metrics)
            sums = step.finish(metrics=metrics.take_shared())
            if not audit.passes(functools.partial(run_one, bind, submit)):
                return None
            gradients = step.quotients(range(num_trained), sums.weight)
            changes = step.quotients(range(num_trained, len(self._shapes)), sums.num_micro_batches)
        loss = sums.sums.get(None, 0) / (sums.weight or 1)
        numbers = (loss, batch.num_samples, metrics.of_step(sums.metrics))
        typed = [np.asarray(one, self._computation.dtype) for one in numbers]
        totals = Totals(gradients, dict(zip(self._changed, changes, strict=True)), *typed)
        return self._functions.update(totals)

    def _inputs(self, data: Any, seed: int, num_samples: int) -> Inputs:
        total = np.asarray(num_samples, self._computation.dtype)
        return Inputs(data, seed_words(seed), total, self._no_metrics)

    def _summands(self, outputs: Outputs) -> dict[int, Any]:
        if sorted(outputs.changes) != self._changed:
            raise NotImplementedError(
                "the forward pass assigns other variables than it did on the first micro-batch; "
                "assign the same ones in every call, if need be their old values"
            )
        return dict(enumerate([*outputs.gradients, *map(outputs.changes.get, self._changed)]))
