"""`model.fit`: Keras's loop and its callbacks, around podrun's step."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import keras

from podrun import _exchange, _native
from podrun._data.loader import BaseLoader
from podrun._data.source import Source
from podrun._patches.keras import pythonify_logs, train_validation_split
from podrun._training import consistency, messages
from podrun._training.batch import Batch
from podrun.keras import _callbacks, _checkpoints, _variables
from podrun.keras._evaluate import Evaluation, step_limit
from podrun.keras._inputs import FitData
from podrun.keras._metrics import MetricSums
from podrun.keras._progress import FitProgress
from podrun.keras._trainer import Trainer

_DRIFT_FIX = "a callback must change the weights and the learning rate alike on all instances"


def fit(
    trainer: Trainer,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: Any = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: Any = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: Any = 1,
) -> Any:
    job, model = trainer.job, trainer.model
    settings = {"batch_size": batch_size, "steps_per_epoch": steps_per_epoch, "shuffle": shuffle}
    seed = trainer.begin("fit", **settings, epochs=epochs, initial_epoch=initial_epoch)
    if model.optimizer is None:
        raise ValueError("the model has no optimizer; give one to `compile`")
    if validation_split and validation_data is None:
        arrays = x, y, sample_weight
        (x, y, sample_weight), validation_data = train_validation_split(arrays, validation_split)
    num_steps = step_limit("steps_per_epoch", steps_per_epoch)
    data = FitData(x, y, sample_weight, batch_size, num_steps, class_weight, bool(shuffle))
    with ExitStack() as stack:
        settings |= trainer.sizes | {"shape": getattr(x, "shape", None)}
        store = stack.enter_context(_checkpoints.opened(_callbacks.listed(callbacks), settings))
        seed = store.seed(seed)
        source = stack.enter_context(closing(data.source(job, trainer.steps, seed)))
        run = _Run(trainer, data, source, seed, store)
        if validation_data is not None:
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(validation_data)
            limit = step_limit("validation_steps", validation_steps)
            validation = FitData(x, y, sample_weight, validation_batch_size or batch_size, limit)
            run.validate(validation, validation_freq)
        epochs = min(epochs, keras.config.max_epochs() or epochs)
        history = run.train(callbacks, verbose, range(initial_epoch, epochs))
    # After this, every instance may read what instance 0 has written.
    job.barrier()
    return history


class _FitLoader(BaseLoader):
    _has_history = True


class _Run:
    def __init__(
        self,
        trainer: Trainer,
        data: FitData,
        source: Source,
        seed: int,
        store: _checkpoints.FitCheckpoints,
    ) -> None:
        self._trainer, self._model, self._data, self._store = trainer, trainer.model, data, store
        self._source, self._seed = source, seed
        self._loader = _FitLoader(trainer.job, seed, lambda _: self._source)
        self._batches: Iterator[Batch] = iter(())
        self._validation: Evaluation | None = None
        self._validation_freq: Any = None
        self._num_steps = 0
        example = data.prepare(self._source.example())
        trainer.build(example)
        self._step = trainer.step(True, example)

    def validate(self, data: FitData, frequency: Any) -> None:
        self._model._should_eval(0, frequency)
        seed = _native.seed(self._seed, "sampling", ())
        self._validation, self._validation_freq = Evaluation(self._trainer, data, seed), frequency

    def train(self, given: Any, verbose: Any, epochs: range) -> Any:
        trainer, model, store = self._trainer, self._model, self._store
        steps = self._data.num_steps or self._source.steps_per_epoch()
        settings = {"add_history": True, "epochs": epochs.stop, "steps": steps, "model": model}
        callbacks = _callbacks.for_instance(trainer.job, given, verbose, **settings)
        model.stop_training = False
        callbacks.on_train_begin()
        trainer.broadcast()
        first = _exchange.broadcast(trainer.job, model._initial_epoch or epochs.start)
        stateful = [*_callbacks.listed(given), model.history]
        validation = self._validation.source if self._validation else None
        progress = FitProgress(model, stateful, self._loader, validation, first)
        store.follow(progress)
        logs = None
        while progress.epoch < epochs.stop and not model.stop_training:
            logs = self._epoch(progress, callbacks)
        store.finish()
        if epochs.stop > 0:
            model.optimizer.finalize_variable_values(model.trainable_weights)
        callbacks.on_train_end(logs)
        trainer.weight_history.after_steps(self._weights())
        return model.history

    def _weights(self) -> Iterator[Any]:
        yield from _variables.values(self._model.weights)

    def _epoch(self, progress: FitProgress, callbacks: Any) -> dict[str, Any]:
        trainer, model, epoch = self._trainer, self._model, progress.epoch
        model.reset_metrics()
        callbacks.on_epoch_begin(epoch)
        # Restore after `on_epoch_begin`, since the saved state already has its effects.
        start = self._store.resume_in_epoch()
        progress.metrics = MetricSums(trainer.job, model, trainer.is_in_step, start)
        self._steps(progress, progress.metrics, callbacks)
        progress.metrics.finish()
        logs: dict[str, Any] = pythonify_logs(model.get_metrics_result())
        if self._validation and model._should_eval(epoch, self._validation_freq):
            logs |= {f"val_{name}": one for name, one in self._validation.run(callbacks).items()}
        callbacks.on_epoch_end(epoch, logs)
        trainer.must_stop("stop_training")
        trainer.reporter.result(logs)
        self._check(f"the end of epoch {epoch}")
        progress.next_epoch()
        return logs

    def _steps(self, progress: FitProgress, metrics: MetricSums, callbacks: Any) -> None:
        """Runs one epoch's steps, and the callbacks around every `steps_per_execution` of them."""
        trainer, size, logs = self._trainer, self._model.steps_per_execution, None
        while not self._model.stop_training and (batch := self._next_batch(progress.step)):
            if logs is None:
                callbacks.on_train_batch_begin(progress.step)
            trainer.weight_history.before_step(self._weights())
            logs = self._step.run(batch, self._data.prepare, metrics)
            progress.step += 1
            self._num_steps += 1
            if progress.step % size == 0 or progress.step == self._data.num_steps:
                callbacks.on_train_batch_end(progress.step - 1, logs)
                trainer.must_stop("stop_training")
                trainer.reporter.step(logs)
                logs = None
            if consistency.is_due(self._num_steps):
                self._check(repr(batch))
            self._store.after_step()
        if logs is not None:
            callbacks.on_train_batch_end(progress.step - 1, logs)

    def _next_batch(self, step: int) -> Batch | None:
        """With `steps_per_epoch`, a pass over the data may span epochs; otherwise it is one."""
        limit = self._data.num_steps
        if limit and step >= limit:
            return None
        batch = next(self._batches, None)
        # After a resume, the pass that was under way must be opened first.
        if batch is None and not self._num_steps and self._loader.state_dict()["step"]:
            self._batches = iter(self._loader)
            batch = next(self._batches, None)
        if batch is None and step == 0:
            self._batches = iter(self._loader)
            batch = next(self._batches, None)
            self._model.stop_training |= batch is None
        if batch is None and (limit or step == 0):
            messages.warn(
                "the data ran out; it must give steps_per_epoch steps in every epoch, so repeat it"
            )
        return batch

    def _check(self, place: str) -> None:
        job = self._trainer.job
        consistency.check_equal(job, "their step", place)
        if job.num_instances > 1:
            weights = _variables.values(_variables.of_training(self._model))
            consistency.check_weights(job, weights, _DRIFT_FIX)
