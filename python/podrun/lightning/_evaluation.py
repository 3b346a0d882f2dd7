"""Shares out validation, tests and predictions.

The loop goes through all batches on every instance, and computes only its own. What those log and
collect is then applied everywhere in the data's order, as on one process.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import podrun
from podrun import _recovery
from podrun._exact import loader as loaders
from podrun._exact.model import ExactEvaluation
from podrun._patches import wrap
from podrun._patches.lightning import Placeholder
from podrun._training.batch import Batch, MicroBatch
from podrun.lightning import _loggers, _logs, _writers
from podrun.lightning._context import Context


class _Turn(Placeholder):
    def __init__(self, batch: Batch, index: int, is_last: bool) -> None:
        self.batch, self.micro_batch, self.is_last = batch, batch._micro_batches.get(index), is_last
        self.index = index


@dataclass(eq=False)
class Turns(loaders.LoopsOwn):
    """Stands in for a loader. It yields a turn for each of its batches."""

    original: Any
    count: Callable[[], int]
    _loader: loaders.StockLoader | None = None
    _group: int = 0

    def steps(self) -> Iterator[_Turn]:
        # A replacement makes a new loader, whose first calls the others must make too.
        if self._loader is None or self._group != _recovery.state.number:
            self._loader = loaders.StockLoader(
                self.original, self.count(), loaders.seed_of_script()
            )
            self._group = _recovery.state.number
        for batch in self._loader.read(0):
            count = self._loader.num_filled(batch)
            yield from (_Turn(batch, index, index + 1 == count) for index in range(count))


class Loop:
    """One of the trainer's four loops that do not train."""

    def __init__(self, context: Context, loop: Any) -> None:
        self._context, self._loop = context, loop
        self._evaluation: ExactEvaluation | None = None
        self._open: tuple[Batch, int] | None = None
        """The batch that has not been shared yet, and the number of its loader."""
        self._turns: dict[int, Callable[[MicroBatch], None]] = {}
        """What computes each of that batch's micro-batches so far."""
        self._is_predicting = hasattr(loop, "_predict_step")
        wrap(loop, "reset", self._reset)
        wrap(loop, "on_run_start", self._start)
        wrap(loop, "_predict_step" if self._is_predicting else "_evaluation_step", self._turn)
        wrap(loop, "on_run_end", self._run_end_hooks)
        wrap(loop, "on_run_end" if self._is_predicting else "_store_dataloader_outputs", self._end)

    def _reset(self, original: Callable[[], None]) -> None:
        """After a resume, Lightning would count the last evaluation's batches as this one's."""
        self._loop._restarting = False
        original()

    def _start(self, original: Callable[[], None]) -> None:
        original()
        self._context.model().find_metrics()
        self._evaluation, self._open = self._new_evaluation(), None

    @property
    def _stage(self) -> str:
        is_test = self._loop.trainer.testing
        return "predict" if self._is_predicting else "test" if is_test else "validation"

    def _new_evaluation(self) -> ExactEvaluation:
        name = self._stage
        hooks = f"{name}_step", f"on_{name}_batch_start", f"on_{name}_batch_end"
        return self._context.model().evaluation(
            [*hooks, *["write_on_batch_end"] * self._is_predicting]
        )

    def _turn(
        self, original: Callable[..., None], turn: _Turn, number: int, loader: int, iterator: None
    ) -> None:
        assert self._evaluation
        if not isinstance(turn, _Turn):
            raise podrun.Error(
                "podrun cannot share out a CombinedLoader that joins its loaders' batches; give "
                "a list of loaders, or one over torch.utils.data.StackDataset"
            )
        if self._open and self._open[0] is not turn.batch:
            self._share()
        self._open, progress = (turn.batch, loader), self._loop.batch_progress
        self._turns[turn.index] = functools.partial(self._compute, original, number, loader)
        if turn.micro_batch:
            self._turns[turn.index](turn.micro_batch)
        else:
            for stage in ("ready", "started", "processed", "completed"):
                getattr(progress, f"increment_{stage}")()
        if turn.is_last or self._evaluation.mode == "in order":
            self._share()

    def _compute(
        self, original: Callable[..., None], number: int, loader: int, micro_batch: MicroBatch
    ) -> None:
        assert self._evaluation
        step = functools.partial(
            original, batch_idx=number, dataloader_idx=loader, dataloader_iter=None
        )
        if self._is_predicting:
            compute = functools.partial(self._predict, step, loader, number, micro_batch.samples)
        else:
            compute = functools.partial(self._evaluate, step)

        def with_calls(data: Any) -> object:
            calls = _loggers.Calls()
            with _loggers.captured(self._loop.trainer, self._context.model(), calls):
                return compute(data), calls

        self._evaluation.compute(micro_batch, with_calls)

    def _evaluate(self, step: Callable[[Any], None], data: Any) -> object:
        loop, logged = self._loop, list[_logs.Logged]()
        with (
            _logs.captured(loop._results, data, logged),
            patch.object(
                loop.trainer._logger_connector, "update_eval_step_metrics", lambda _: None
            ),
            patch.dict(loop._seen_batches_per_dataloader),
        ):
            step(data)
        return logged

    def _predict(
        self, step: Callable[[Any], None], loader: int, number: int, samples: Any, data: Any
    ) -> object:
        loop = self._loop
        with patch.object(loop, "_get_batch_indices", lambda _: samples and {number: [*samples]}):
            lists = loop._predictions[loader], loop.epoch_batch_indices[loader]
            lengths = [*map(len, lists)]
            step(data)
        new = [one[length:] for one, length in zip(lists, lengths, strict=True)]
        for one, length in zip(lists, lengths, strict=True):
            del one[length:]
        return new

    def _end(self, original: Callable[[], Any]) -> Any:
        """A limit on the batches may end the loop between two shares."""
        self._share()
        return original()

    def _run_end_hooks(self, original: Callable[[], Any]) -> Any:
        appended = self._evaluation.appended if self._evaluation else []
        with _writers.given_shares(self._loop.trainer, self._stage, appended):
            return original()

    def _share(self) -> None:
        if not (self._open and self._evaluation):
            return
        (batch, loader), self._open, loop = self._open, None, self._loop
        turns, self._turns, group = self._turns, {}, batch._group
        appended = self._evaluation.appended

        def results() -> list[Any]:
            if group != batch._group:
                self._evaluation, counted = self._new_evaluation(), loop.batch_progress
                self._evaluation.appended = appended
                with patch.object(loop, "batch_progress", copy.deepcopy(counted)):
                    for index in sorted(turns.keys() & batch._micro_batches.keys()):
                        turns[index](batch._micro_batches[index])
            assert self._evaluation
            return self._evaluation.share(batch)

        for result, calls in _recovery.on_batch(batch, results):
            _loggers.replay(loop.trainer, self._context.model().device, calls)
            if self._is_predicting:
                loop._predictions[loader] += result[0]
                loop.epoch_batch_indices[loader] += result[1]
            else:
                self._log(result, loader)

    def _log(self, logged: list[_logs.Logged], loader: int) -> None:
        loop, trainer = self._loop, self._loop.trainer
        connector, is_one_of_many = (
            trainer._logger_connector,
            loop._is_sequential and loop.num_dataloaders > 1,
        )
        connector.on_batch_start(None, loader if is_one_of_many else None)
        _logs.replay(loop._results, trainer.lightning_module, logged)
        connector.on_batch_end()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1
