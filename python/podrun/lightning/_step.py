"""Runs a step's micro-batches in the place of Lightning's one `training_step` and backward pass."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import podrun
from podrun._exact.model import ExactStep, of_first
from podrun._exact.script_code import is_of_framework
from podrun._patches.lightning import package_of
from podrun._patches.torch import tree_leaves
from podrun._training.batch import Batch, MicroBatch
from podrun.lightning import _loggers, _logs
from podrun.lightning._context import Context

_HOOKS = ("on_train_batch_start", "on_train_batch_end")


class StepRunner:
    def __init__(self, context: Context) -> None:
        self._context, self._trainer = context, context.trainer
        self.batch: Batch | None = None
        self._sample: list[tuple[Any, int]] = []
        self._is_watched = False
        """Whether the script's own code gets a step's batch and outputs."""

    def begin_epoch(self) -> None:
        trainer = self._trainer
        owners = (trainer.lightning_module, *trainer.callbacks)
        hooks = (getattr(owner, name) for owner in owners for name in _HOOKS)
        is_monitored = any(type(one).__name__ == "ThroughputMonitor" for one in trainer.callbacks)
        self._is_watched = is_monitored or not all(map(is_of_framework, hooks))

    def begin(self, batch: Batch, placeholder: object) -> Any:
        """Returns the batch that the hooks around the step get: its first micro-batch."""
        self.batch, model = batch, self._context.model()
        if not self._is_watched:
            return placeholder
        sample = of_first(batch, lambda one: one.data, model.device)
        utilities = sys.modules[f"{package_of(self._trainer).__name__}.utilities"]
        sample = utilities.move_data_to_device(sample, model.device)
        self._sample = _identities(sample)
        return sample

    def closure(
        self, original: Callable[..., Any], arguments: dict[str, Any], optimizer: Any, number: int
    ) -> Any:
        if self._trainer.accumulate_grad_batches != 1:
            raise podrun.Error(
                "accumulate_grad_batches has changed during the training, and the global batch "
                "stays the same; leave it as it is, and drop any callback that sets it, as "
                "StochasticWeightAveraging does for batch norm"
            )
        pairs = zip(self._sample, _identities(arguments["batch"]), strict=False)
        if any(old[0] is not new[0] or old[1] != new[1] for old, new in pairs):
            raise podrun.Error(
                "on_train_batch_start changes its batch, which is only a copy of one micro-batch; "
                "make that change in on_after_batch_transfer"
            )
        closure = original(arguments, optimizer, number)
        parts = closure._zero_grad_fn, closure._backward_fn
        return type(closure)(functools.partial(self._step, arguments, *parts))

    def _step(
        self,
        arguments: dict[str, Any],
        zero_grad: Callable[[], None],
        backward: Callable[[Tensor], None],
    ) -> Any:
        trainer, model, module = (
            self._trainer,
            self._context.model(),
            self._trainer.lightning_module,
        )
        epochs, count = trainer.fit_loop.epoch_loop, self._context.sizes.num_micro_batches
        assert self.batch
        zero_grad()

        def train(step: ExactStep, micro_batch: MicroBatch) -> None:
            logged, calls = list[_logs.Logged](), _loggers.Calls()
            data = module._on_before_batch_transfer(
                trainer.precision_plugin.convert_input(micro_batch.data)
            )
            data = trainer.strategy.batch_to_device(data)
            with (
                _logs.captured(epochs._results, data, logged),
                _loggers.captured(trainer, model, calls),
            ):
                result = epochs.automatic_optimization._training_step(arguments | {"batch": data})
                if result.closure_loss is not None:
                    backward(result.closure_loss)
                    step.add(loss=result.loss, count=1)
            extra = result.extra if self._is_watched and micro_batch.index == 0 else {}
            if logged or extra or calls:
                step.tell((logged, extra, calls))

        step = model.run(
            self.batch, count, getattr(trainer.precision_plugin, "scaler", None), train
        )
        _loggers.replay(trainer, model.device, (one for *_, own in step.results for one in own))
        _logs.replay(
            epochs._results, module, _logs.combined(one for own, *_ in step.results for one in own)
        )
        kind = epochs.automatic_optimization.output_result_cls
        if "loss" not in step.sums:
            return kind(None)
        model.reporter.step(loss := step.sums["loss"] / step.sums["count"])
        extra = step.results[0][1] if step.results else {}
        return kind(torch.tensor(loss, device=model.device), extra=extra)


def _identities(batch: Any) -> list[tuple[Any, int]]:
    return [(one, one._version) for one in tree_leaves(batch) if isinstance(one, Tensor)]
