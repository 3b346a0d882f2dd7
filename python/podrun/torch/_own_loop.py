"""A step whose loop is the user's own, with its own `loss.backward()` on each micro-batch."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

import podrun
from podrun import _recovery
from podrun._audit.step import Compute
from podrun._patches import torch as patches
from podrun._patches.torchmetrics import MetricMerger
from podrun._training import consistency, generators
from podrun._training.batch import Batch, MicroBatch
from podrun._training.loss_sums import LossOutput, Totals, parse
from podrun._training.reporter import Reporter
from podrun.torch import _gradients, _micro_steps, _randomness, _sparse
from podrun.torch._audit import TensorAudit
from podrun.torch._gradient_hooks import has_hook
from podrun.torch._loop_guard import (
    LoopGuard,
    metrics_of,
    reachable_from,
    start_scalers,
    variables_of,
)
from podrun.torch._model import ModelInfo
from podrun.torch._model_step import ModelStep, ModelSteps
from podrun.torch._runner import entered
from podrun.torch._sharding.tensor import absent
from podrun.torch._statistics import Statistics
from podrun.torch._user_generators import UserGenerators

_IS_SUMMED = (
    "a micro-batch's gradient is used, or added to, after sharding has sent it to its owners; use "
    "`.grad` after the step's last micro-batch, and for gradient checkpointing pass "
    "use_reentrant=False; or else take --shard optimizer, or in a loop over `micro_batches` pass "
    "overlap=False"
)


@dataclass
class OwnLoop:
    """What the steps of one model's own loop share."""

    job: podrun.Job
    model: nn.Module
    device: torch.device
    steps: ModelSteps
    reporter: Reporter
    guard: LoopGuard = field(default_factory=LoopGuard)
    are_gradients_final: bool | None = None
    """Whether no `.grad` has changed after its first backward pass. None before the first step."""
    num_steps: int = 0


class LoopStep:
    """One step, whose backward passes the caller makes.

    When `open` ends, `.grad` has the sum of the gradients, each times its `weight`, over `divisor`.
    By default that is the sum of the weights.
    """

    def __init__(
        self,
        loop: OwnLoop,
        batch: Batch,
        metrics: MetricMerger,
        weight: Callable[[MicroBatch], float] = lambda _: 1,
        divisor: float | None = None,
        overlap: bool = True,
    ) -> None:
        self._loop, self._batch, self._metrics = loop, batch, metrics
        batch._begin_use(is_training=True)
        batch._fit()
        loop.steps.deal(batch)
        patches.compile_static_shapes()
        self.micro_batches = [one for _, one in sorted(batch._seeded_micro_batches().items())]
        self.audit = TensorAudit(loop.job, batch)
        self._weight, self._divisor, self._overlap = weight, divisor, overlap
        self.logged: dict[str | None, Any] | None = None
        """The present micro-batch's numbers, which are weighted and summed like its gradients."""
        self.told: dict[int, Any] = {}
        """By micro-batch, what the caller has for all instances. In the end it has all of that."""
        self.totals: Totals | None = None

    @contextmanager
    def open(
        self, statistics: Statistics | None = None, compute: Compute = lambda _: None
    ) -> Iterator[None]:
        """`statistics` are those from before a forward pass that has run already.

        An audit calls `compute`. If the step must then be made again, it ends without `totals`.
        """
        loop, batch, metrics = self._loop, self._batch, self._metrics
        metrics.states, self.told = {}, {}
        loop.guard.check_cleared()
        info = ModelInfo(loop.model, loop.device)
        if not info.original.parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        is_freed = self._overlap and loop.steps.are_dealt
        is_early = is_freed or (self._overlap and loop.are_gradients_final is True)
        with loop.steps.begin(info, [], batch, statistics) as step:
            step.submit = self.audit.watch(step.submit, self.micro_batches)
            self._step, self._gradients = step, _AccumulatedGradients(step, is_early, is_freed)
            self._model = info.original
            self._left = deque(index for share in batch._shares(loop.job) for index in share)
            with self._computing(info):
                yield
                self._skip_to(None)
            if self.micro_batches and loop.are_gradients_final is not False:
                loop.are_gradients_final = self._gradients.are_final
            totals = step.finish((metrics.states or self.told) and (metrics.states, self.told))
            step.check_weights(totals)
            if not self.audit.passes(self._computing(info)(compute)):
                return
            if not step.store(totals, self._divisor or totals.weight):
                loop.guard.note_no_gradients()
        metrics.merge(states for states, _ in totals.payloads)
        told = {index: one for _, part in totals.payloads for index, one in part.items()}
        self.told, self.totals = dict(sorted(told.items())), totals

    @contextmanager
    def _computing(self, info: ModelInfo) -> Iterator[None]:
        with (
            generators.lock,
            _randomness.preserved([self._loop.device]),
            self._loop.guard.around_step(info),
            self._gradients.collected(),
        ):
            yield

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Wraps the backward pass of each of `micro_batches`, in their order."""
        step, index, weight = self._step, micro_batch.index, self._weight(micro_batch)
        self._skip_to(index)
        self._gradients.begin(index, weight)
        keyed = entered(micro_batch.seed, self._loop.device)
        with self._logging(step, weight), self._metrics.isolated(index), keyed:
            yield
        self._loop.guard.after_micro_batch()
        step.submit(index, self._gradients.rest() | step.take_statistics(self._model))

    def _skip_to(self, index: int | None) -> None:
        """A stream may have had nothing left for the micro-batches before that one."""
        while self._left and (empty := self._left.popleft()) != index:
            self._step.submit(empty, None)

    @contextmanager
    def _logging(self, step: ModelStep, weight: float) -> Iterator[None]:
        self.logged = logged = dict[str | None, Any]()
        try:
            yield
        finally:
            self.logged = None
        wide = {name: _as_double(mean) * weight for name, mean in logged.items()}
        step.losses.add(LossOutput(wide, weight))


class MicroBatches:
    """This instance's micro-batches of one global batch. When the loop ends, `.grad` is whole."""

    def __init__(
        self,
        loop: OwnLoop,
        batch: Batch,
        count: Callable[[Any], SupportsFloat] | None,
        overlap: bool,
        caller: FrameType,
    ) -> None:
        self._loop = loop
        metrics = metrics_of(lambda: variables_of(caller), loop.model, loop.device)
        weight = functools.partial(_weight, batch, count)
        self._new_step = functools.partial(LoopStep, loop, batch, metrics, weight, overlap=overlap)
        self._step: LoopStep | None = None
        loop.num_steps, self._generators = loop.num_steps + 1, {}
        if consistency.is_due(loop.num_steps):
            reachable = reachable_from(variables_of(caller), loop.model, loop.device)
            self._generators = reachable.generators
        loop.steps.deal(batch)
        if not batch._micro_batches:
            start_scalers(variables_of(caller), loop.device)

    def log(self, **means: SupportsFloat) -> None:
        """Takes named means over the present micro-batch, such as its loss."""
        if self._step is None or self._step.logged is None:
            raise ValueError("there is no micro-batch to log; call this inside the loop over them")
        self._step.logged |= parse((means, 1)).sums

    @property
    def means(self) -> dict[str, float]:
        """What `log` was given, as means over the global batch. All instances get the same."""
        if self._step is None or (totals := self._step.totals) is None:
            raise ValueError("the means are not known yet; read them below the loop")
        return totals.means if totals.sums else {}

    def __iter__(self) -> Iterator[Any]:
        self._step = step = self._new_step()
        with _recovery.once("the program's own loop runs the backward passes"), step.open():
            for micro_batch in step.micro_batches:
                own = UserGenerators(self._generators)
                with step.running(micro_batch):
                    yield _micro_steps.moved(micro_batch.data, self._loop.device)
                own.warn_of_draws()
        if means := self.means:
            self._loop.reporter.step(means)


def _weight(
    batch: Batch, count: Callable[[Any], SupportsFloat] | None, micro_batch: MicroBatch
) -> float:
    """Without a count it is 1 where all have the same size, which saves a multiplication."""
    if count is None:
        return micro_batch.num_samples * batch._num_micro_batches / batch.num_samples
    weight = float(parse((0, count(micro_batch.data))).weight)
    if not weight >= 0:
        raise ValueError(f"a micro-batch's count is {weight}; it must not be negative")
    return weight


def _as_double(value: Any) -> Any:
    return value.detach().double() if isinstance(value, Tensor) else float(value)


class _AccumulatedGradients:
    """Takes each micro-batch's gradients from `.grad`, where the user's backward pass puts them.

    With `is_early`, a large one is submitted as soon as it is there, so that its transfer overlaps
    the rest of the pass. The bits are the same either way. With `is_freed`, it is then dropped.
    """

    def __init__(self, step: ModelStep, is_early: bool, is_freed: bool) -> None:
        self._is_freed = is_freed
        self._step, self._is_early, self.are_final = step, is_early, True
        self._pairs = [*zip(step.entries, step.parameters, strict=True)]
        self._seen: dict[int, tuple[Tensor, int]] = {}

    @contextmanager
    def collected(self) -> Iterator[None]:
        with ExitStack() as handles:
            for entry, parameter in self._pairs:
                if has_hook(parameter):
                    hook = functools.partial(self._on_gradient, entry)
                    handles.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            yield

    def begin(self, micro_batch: int, weight: float) -> None:
        self._micro_batch, self._weight, self._seen = micro_batch, weight, {}

    def _on_gradient(self, entry: int, parameter: Tensor) -> None:
        if entry not in self._seen and (gradient := parameter.grad) is not None:
            if self._is_early:
                self._step.submit(self._micro_batch, {entry: self._weighted(parameter)})
            if self._is_freed:
                parameter.grad = gradient = absent(parameter, _IS_SUMMED)
            self._seen[entry] = gradient, gradient._version

    def rest(self) -> _gradients.Gradients:
        """Returns the gradients that have not been submitted, and clears all."""
        gradients = {}
        for entry, parameter in self._pairs:
            if seen := self._seen.pop(entry, None):
                self.are_final &= seen[0] is parameter.grad and seen[1] == seen[0]._version
            if not (seen and self._is_early):
                gradients[entry] = self._weighted(parameter)
            parameter.grad = None
        if self._is_early and not self.are_final:
            raise NotImplementedError(
                "a gradient was changed, as by a second `backward`, after podrun had begun to sum "
                "it, and no earlier micro-batch did that; pass overlap=False to `micro_batches`"
            )
        return gradients

    @torch.no_grad()
    def _weighted(self, parameter: Tensor) -> Tensor | None:
        # The mean of nothing is NaN.
        if (gradient := parameter.grad) is None or self._weight == 0:
            return None
        if gradient.is_sparse:
            _sparse.note_rows(parameter, gradient)
        dense = _gradients.real_and_dense(gradient.detach())
        return dense if self._weight == 1 else dense.to(self._step.dtype) * self._weight
