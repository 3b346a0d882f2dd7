"""Shares out an evaluation, and then lets the trainer's own loop go through all the results.

So every instance adds up the same numbers in the same order, as one process would.
"""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import transformers

from podrun import _recovery
from podrun._exact import loader as loaders
from podrun._exact.model import with_last
from podrun._patches import accelerate as patches
from podrun._training.batch import Batch
from podrun.transformers._context import Context


def run(
    context: Context,
    original: Callable[..., Any],
    dataloader: Any,
    *arguments: Any,
    **options: Any,
) -> Any:
    trainer = context.trainer
    results = _Results(context, context.unprepared(dataloader))
    if trainer.gather_function == trainer.accelerator.gather:
        trainer.gather_function = functools.partial(_with_losses_cut, trainer.accelerator)
    with (
        patches.one_process(),
        patch.object(trainer, "prediction_step", results.next_result),
        patch.object(trainer, "preprocess_logits_for_metrics", None),
    ):
        output = original(results, *arguments, **options)
    results.is_over = True
    numbers = {name: one for name, one in output.metrics.items() if isinstance(one, int | float)}
    context.model.reporter.result(numbers)
    return output


def _with_losses_cut(accelerator: Any, found: Any) -> Any:
    """`Seq2SeqTrainer` would weigh a short last batch as a full one. Other rows must all stay."""
    are_losses = torch.is_tensor(found) and found.ndim == 1 and found.is_floating_point()
    return accelerator.gather_for_metrics(found) if are_losses else found


class _Results(loaders.StandIn):
    """Stands in for the loader. It yields every micro-batch, or only its size if that will do."""

    def __init__(self, context: Context, loader: Any) -> None:
        self._context, self.original = context, loader
        trainer = context.trainer
        self._loader = loaders.StockLoader(loader, context.sizes().num_micro_batches, context.seed)
        self._step, self._preprocess = (
            trainer.prediction_step,
            trainer.preprocess_logits_for_metrics,
        )
        is_usual = type(trainer).evaluation_loop is transformers.Trainer.evaluation_loop
        self._needs_inputs = "inputs" in trainer.args.include_for_metrics or not is_usual
        self._evaluation = context.model.evaluation(("prediction_step", "compute_loss"))
        self._batch: Batch | None = None
        self._results = deque[Any]()
        self.end_of_dataloader, self.remainder = False, -1
        """Accelerate reads these two."""
        self.is_over = False
        """The callbacks get this object too, after the loop."""

    def __iter__(self) -> Iterator[Any]:
        if self.is_over:
            loader: Iterable[Any] = self._context.for_script(self.original, sys._getframe(1))
            return iter(loader)
        return self._micro_batches()

    def _micro_batches(self) -> Iterator[Any]:
        state = self._context.trainer.accelerator.gradient_state
        patches.add_loader(state, self)
        try:
            for batch, is_last in with_last(self._loader.read(0)):
                self._batch = batch
                found = _recovery.on_batch(batch, functools.partial(self._inputs_of, batch))
                for left, (size, inputs) in zip(reversed(range(len(found))), found, strict=True):
                    self.end_of_dataloader = is_last and not left
                    self.remainder = size if self.original.batch_size else -1
                    yield {"size": torch.empty(size, 0)} if inputs is None else inputs
        finally:
            patches.remove_loader(state, self)

    def _inputs_of(self, batch: Batch) -> list[tuple[int, Any]]:
        own = batch._micro_batches.values()
        found = [(one.num_samples, one.data if self._needs_inputs else None) for one in own]
        return [one for part in self._loader._job.all_gather_object(found) for one in part]

    def next_result(self, model: Any, _: Any, *arguments: Any, **options: Any) -> Any:
        def predict(inputs: Any) -> Any:
            with self._context.in_micro_batch():
                loss, logits, labels = self._step(model, inputs, *arguments, **options)
            if self._preprocess and logits is not None:
                logits = self._preprocess(logits, labels)
            return loss, logits, labels

        def results(batch: Batch, indices: range) -> list[Any]:
            for micro_batch in batch._micro_batches.values():
                if micro_batch.index in indices:
                    self._evaluation.compute(micro_batch, predict)
            return self._evaluation.share(batch)

        if batch := self._batch:
            self._batch, count = None, self._loader.count
            size = 1 if self._evaluation.mode == "in order" else count
            for indices in (range(first, first + size) for first in range(0, count, size)):
                self._results += _recovery.on_batch(
                    batch, functools.partial(results, batch, indices)
                )
            self._context.after_micro_batches()
        return self._results.popleft()
