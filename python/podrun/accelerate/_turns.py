"""The turns of the script's loop. Instances make equally many, so some turns are dummies.

A dummy repeats a micro-batch, and nothing that is computed on it counts.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import podrun
from podrun import _native, _recovery
from podrun._exact.model import ExactModel, of_first
from podrun._patches.torch import tree_map
from podrun._training.batch import Batch, MicroBatch
from podrun.torch import _randomness
from podrun.torch._input_copies import copied
from podrun.torch._packing import packed, unpacked
from podrun.torch._user_generators import UserGenerators

OWN_LOOP = "the script's own loop runs the backward passes"


@dataclass(eq=False)
class TrainingTurn:
    micro_batch: MicroBatch
    backward: Callable[[Tensor, Callable[[], None]], float | None]
    """Gets the loss, and a function that makes its backward pass. Returns `mean_loss`."""
    is_real: bool
    positions: list[int]
    """For each of the step's turns, which of the script's accumulation it stands for."""
    number: int
    is_done: bool = False
    is_accumulating: bool = False
    """Whether the script uses `accumulate`, and so knows that not every turn is a step."""
    after_sum: list[Callable[[], None]] = field(default_factory=list)
    before_log: list[Callable[[], None]] = field(default_factory=list)
    loss: Tensor | None = None
    mean_loss: float | None = None
    """That of the step, after its last backward pass."""
    num_readers: int = 0
    """The sums and such that have still to get the micro-batch's own loss."""

    def count_down(self) -> None:
        """At last `loss` gets the mean, for a log. What has been detached keeps its value."""
        self.num_readers -= 1
        if not self.num_readers:
            if self.loss is not None and self.mean_loss is not None:
                self.loss.data = torch.full_like(self.loss, self.mean_loss)
            self.loss = None
            while self.before_log:
                self.before_log.pop()()

    @property
    def position(self) -> int:
        return self.positions[self.number]

    @property
    def is_first(self) -> bool:
        return not self.number

    @property
    def is_last(self) -> bool:
        return self.number + 1 == len(self.positions)

    @property
    def advance(self) -> int:
        """The positions since the turn before."""
        return self.position - [-1, *self.positions][self.number]

    @property
    def is_repeat(self) -> bool:
        return not self.advance

    @property
    def progress(self) -> int:
        """The positions that end with it."""
        before = max((one for one in self.positions if one < self.position), default=-1)
        return 0 if self.position in self.positions[self.number + 1 :] else self.position - before

    @property
    def is_open(self) -> bool:
        """Whether the step's gradients are still to be summed."""
        return not (self.is_last and self.is_done)

    def check_done(self) -> None:
        if not self.is_done:
            raise podrun.Error(
                "the loop asks for another batch, and has not called `accelerator.backward` on the "
                "last one; in training, fetch no batches ahead and skip them only by "
                "`skip_first_batches`, and for an evaluation call `model.eval()` above the loop"
            )


class TrainingStep:
    """It opens at its first backward pass, so that a loop may still leave before that."""

    def __init__(
        self,
        model: ExactModel,
        batch: Batch,
        divisor: int,
        scaler: object,
        on_sum: Callable[[], None],
        generators: UserGenerators,
    ) -> None:
        self._generators = generators
        self._model, self._batch, self._on_sum = model, batch, on_sum
        self._step = model.step(batch, divisor, scaler)
        self._statistics, self._scope, self._is_open = model.statistics(), ExitStack(), False

    def turns(self, least: int, span: Callable[[int], int], is_padded: bool) -> list[TrainingTurn]:
        """`span` gives the turns that so many micro-batches take on the script's processes."""
        own = self._step.micro_batches
        with _recovery.once(OWN_LOOP):
            counts = _native.members().all_gather(np.array(len(own))).tolist()
            filler = _filler(self._batch, counts, self._model.device)
        last = span(sum(counts)) - 1
        count = max(*counts, least, (last + 1) * is_padded)
        dummies = [replace(filler, data=copied(filler.data)) for _ in range(count - len(own))]
        positions = [min(at, max(last - 1, 0)) for at in range(count - 1)] + [last]
        micro_batches = enumerate([*own, *dummies])
        return [self._turn(one, at < len(own), positions, at) for at, one in micro_batches]

    def _turn(
        self, micro_batch: MicroBatch, is_real: bool, positions: list[int], number: int
    ) -> TrainingTurn:
        def backward(loss: Tensor, run: Callable[[], None]) -> float | None:
            if not self._is_open:
                self._scope.enter_context(self._step.open(self._statistics))
                self._is_open = True
            if is_real:
                with self._step.running(micro_batch):
                    run()
                    self._step.add(loss=loss, count=1)
                    self._step.tell(self._generators.drawn())
            else:
                self._statistics.restore()
            return self._close() if number + 1 == len(positions) else None

        return TrainingTurn(micro_batch, backward, is_real, positions, number)

    def _close(self) -> float:
        self._is_open = False
        with _recovery.once(OWN_LOOP):
            self._scope.close()
        self._generators.check_alike(it for one in self._step.results for it in one.items())
        self._model.reporter.step(loss := self._step.sums["loss"] / self._step.sums["count"])
        self._on_sum()
        return loss

    @contextmanager
    def running(self, on_lost: Callable[[], None]) -> Iterator[None]:
        self._model.model.zero_grad()
        with self._scope:
            self._scope.enter_context(_randomness.preserved([self._model.device]))
            self._scope.enter_context(self._generators.preserved())
            try:
                yield
            except GeneratorExit:
                if self._is_open:
                    on_lost()
                raise


def _filler(batch: Batch, counts: list[int], device: torch.device) -> MicroBatch:
    first = None if all(counts) else of_first(batch, lambda one: one.data, device)
    return next(iter(batch._micro_batches.values()), None) or MicroBatch(0, 0, first)


@dataclass(frozen=True)
class EvaluationTurn:
    """The instances' batches follow each other in the data."""

    micro_batch: MicroBatch
    size: int
    """Its samples, or 0 for a dummy."""
    is_short: bool
    device: torch.device
    is_alone: bool = False
    """Whether every instance has this batch, as one process would."""

    def _own(self, rows: Any, is_trimmed: bool) -> Any:
        """A script may repeat a loss by its usual batch size, and count on this cut."""
        return rows[: self.size] if is_trimmed and self.is_short else rows

    def _of_all(self, own: object) -> list[Any]:
        if self.is_alone:
            return [unpacked(packed(own), self.device)]
        parts = _native.members().all_gather_object([packed(own)] if self.size else [])
        return [unpacked(one, self.device) for part in parts for one in part]

    def gather(self, tensors: Any, is_trimmed: bool = False) -> Any:
        own = tree_map(lambda one: self._own(torch.atleast_1d(one), is_trimmed), tensors)
        return tree_map(lambda *parts: torch.cat(parts), *self._of_all(own))

    def gather_objects(self, items: Any) -> list[Any]:
        return [one for part in self._of_all(self._own([*items], True)) for one in part]


def all_turns(batch: Batch, full_size: int, device: torch.device) -> Iterator[EvaluationTurn]:
    """Gives every instance a turn for each of the batch's micro-batches."""
    own = [replace(one, data=packed(one.data)) for one in batch._micro_batches.values()]
    for one in (one for part in _native.members().all_gather_object(own) for one in part):
        micro_batch, size = replace(one, data=unpacked(one.data, device)), one.num_samples
        yield EvaluationTurn(micro_batch, size, size < full_size, device, is_alone=True)


def evaluation_turns(
    batch: Batch, full_size: int, device: torch.device
) -> Iterator[EvaluationTurn]:
    job, own = _native.members(), iter(batch._micro_batches.values())
    counts = job.all_gather(np.array(len(batch._micro_batches))).tolist()
    rounds: list[set[int]] = [set()]
    for instance in (instance for instance, count in enumerate(counts) for _ in range(count)):
        rounds += [set()] * (instance in rounds[-1])
        rounds[-1].add(instance)
    filler = _filler(batch, counts, device)
    for instances in rounds:
        if job.instance in instances:
            one = next(own)
            yield EvaluationTurn(one, one.num_samples, one.num_samples < full_size, device)
        else:
            yield EvaluationTurn(replace(filler, data=copied(filler.data)), 0, False, device)
