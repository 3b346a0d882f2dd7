"""One attempt at a step of `Replicas.backward`: runs the user's function, and guards its state."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import podrun
from podrun._audit.step import Audit
from podrun._patches.torchmetrics import States
from podrun._training import messages
from podrun._training.batch import Batch, MicroBatch
from podrun._training.loss_sums import LossOutput, Totals
from podrun.torch import _audit, _devices, _gradients, _mean_check, _micro_steps, _model_sync
from podrun.torch._budget import Budget
from podrun.torch._gradient_hooks import GradientHooks
from podrun.torch._guard import StateGuard, StepChanges
from podrun.torch._input_copies import copied
from podrun.torch._model import ModelInfo
from podrun.torch._model_step import ModelStep, ModelSteps
from podrun.torch._probes import FunctionHistory
from podrun.torch._reachable import Reachable
from podrun.torch._runner import Runner, Task, Work, of_user
from podrun.torch._unmanaged_parameters import UnmanagedParameters, check_for_unreached


@dataclass
class FunctionState:
    """What is known of one function that `backward` has been given."""

    history: FunctionHistory = field(default_factory=FunctionHistory)
    unmanaged: UnmanagedParameters = field(default_factory=UnmanagedParameters)
    is_started: bool = False
    is_sum: bool = False
    """Whether its loss has been seen not to be a mean."""
    has_empty: bool = False
    """Whether a count on a GPU has been 0. Until then, no micro-batch waits to read its count."""

    def start_again(self) -> None:
        self.is_started, self.unmanaged = False, UnmanagedParameters()


class _Report(NamedTuple):
    """What one instance has to tell after the step."""

    step_changes: StepChanges | None
    metrics: States
    unmanaged_parameters: set[str]
    is_count_misread: bool


class Retry(NamedTuple):
    cause: str


class Attempt(NamedTuple):
    batch: Batch
    micro_batches: dict[int, MicroBatch]
    scale: Tensor
    divisor: float | None
    """By default it is the sum of the counts."""


class TrainingStep:
    def __init__(
        self, job: podrun.Job, info: ModelInfo, function: Callable[..., Any], state: FunctionState
    ) -> None:
        self._job, self._info, self._function, self._state = job, info, function, state
        self._reachable = Reachable(info, of_user(function))
        if not state.is_started:
            state.is_started = True
            _model_sync.broadcast_reachable(job, info.original.model, self._reachable)
            for name in self._reachable.iterators:
                messages.not_repeatable(
                    f"the function takes items from `{name}`, of which each instance has its own, "
                    "so the bits depend on the layout; put those items into the data set"
                )
        self._unmanaged, self._candidates = state.unmanaged.split(self._reachable)
        self._found: set[str] = set()
        self._suspect: MicroBatch | None = None
        self._has_unread_count = False
        if not (info.original.parameters or self._unmanaged or self._candidates):
            raise ValueError("the model has no parameter that requires a gradient")

    def run(
        self,
        steps: ModelSteps,
        runner: Runner,
        attempt: Attempt,
        budget: Budget | None,
        audit: Audit,
    ) -> Totals | Retry:
        """Stores the gradients, or else undoes the step and returns a `Retry`."""
        info, function = self._info, self._function
        rerun = _micro_steps.rerun_of(function, info.original)
        guard = StateGuard(info, self._reachable, self._state.history, rerun, is_training=True)
        with steps.begin(info, self._unmanaged, attempt.batch) as step:
            step.submit = audit.watch(step.submit, attempt.micro_batches.values())
            training = _micro_steps.Training(function, step.statistics, guard, budget)
            hooks = GradientHooks(step.submit, step.entries, runner.suits_hooks)

            def compute(task: Task) -> _gradients.Gradients:
                # A replica on another GPU has copies of the parameters.
                is_copy = task.replica.device != info.original.device
                with hooks.installed(task.replica.parameters) if is_copy else nullcontext():
                    gradients = self._gradients(training, task, step, hooks, attempt.scale)
                return gradients | step.take_statistics(task.replica)

            work = Work(compute, step.submit)
            with hooks.installed(step.parameters):
                race = runner.run(info, function, attempt.batch, attempt.micro_batches, work, guard)
            late_change = guard.finish() or race
            if self._suspect:
                # A program that catches the error must not get past it in its next step.
                self._state.is_sum = False
                _mean_check.confirm(self._suspect, guard.dry_run)
                self._state.is_sum = True
            again = functools.partial(
                _audit.compute_again, training, step, hooks, info, attempt.scale
            )
            passes = functools.partial(audit.passes, again)
            try:
                return self._finish(step, guard, late_change, attempt.divisor, passes)
            except podrun.PeerLostError:
                guard.roll_back()
                raise

    def _gradients(
        self,
        training: _micro_steps.Training,
        task: Task,
        step: ModelStep,
        hooks: GradientHooks,
        scale: Tensor,
    ) -> _gradients.Gradients:
        state, micro_batch = self._state, task.micro_batch
        input_copy = None if state.is_sum else copied(micro_batch.data)
        parameters, others = [*task.replica.parameters, *self._unmanaged], self._candidates.values()
        marks = None if state.history.is_checked else _gradients.marks(parameters)
        with training.forward(task) as output:
            if marks and marks != _gradients.marks(parameters):
                raise ValueError(
                    "the function calls `backward` itself, which adds to `.grad` what podrun "
                    "would add again; only return the loss, or to keep that call, loop over "
                    "`replicas.micro_batches(batch)`"
                )
            step.losses.add(output)
            if (loss := _gradients.loss_of(output)) is None:
                return dict.fromkeys(hooks.entries)
            if not state.history.is_checked:
                check_for_unreached(loss, [*parameters, *self._reachable.leaves.values()])
            if input_copy is not None:
                self._check_for_mean(output, replace(micro_batch, data=input_copy))
            gradients, has_gradient = _gradients.differentiate(
                loss, self._is_empty(output), parameters, [*others], scale, hooks, micro_batch.index
            )
        pairs = zip(self._candidates, has_gradient, strict=True)
        self._found.update([name for name, is_used in pairs if is_used])
        return gradients

    def _is_empty(self, output: LossOutput) -> bool:
        """A count on a GPU is taken not to be 0. If it was, the step is computed again."""
        if _devices.is_on_gpu(output.weight) and self._state.is_sum and not self._state.has_empty:
            self._has_unread_count = True
            return False
        return bool(output.weight == 0)

    def _check_for_mean(self, output: LossOutput, micro_batch: MicroBatch) -> None:
        # With a count of 1 a mean equals a sum, so the check stays on for the first few steps.
        if float(output.weight) > 1 or self._state.history.num_steps > 4:
            self._state.is_sum = True
        if _mean_check.is_suspect(output):
            self._suspect = micro_batch

    def _finish(
        self,
        step: ModelStep,
        guard: StateGuard,
        late_change: str | None,
        divisor: float | None,
        passes_audit: Callable[[], bool],
    ) -> Totals | Retry:
        if self._has_unread_count:
            step.losses.flush()
        is_misread = self._has_unread_count and step.losses.has_empty
        own = _Report(
            guard.step_changes(late_change), guard.metrics.states, self._found, is_misread
        )
        totals = step.finish(any(own) and own)
        reports: list[_Report] = totals.payloads
        step_changes = [one.step_changes for one in reports if one.step_changes]
        cause = next((one.retry_reason for one in step_changes if one.retry_reason), None)
        found = {name for one in reports for name in one.unmanaged_parameters}
        is_misread = any(one.is_count_misread for one in reports)
        if cause or found or is_misread:
            guard.roll_back(cause)
            step.check_weights(totals)
            self._state.has_empty |= is_misread
            self._state.unmanaged.adopt(self._job, self._reachable, found)
            return Retry(
                cause or (f"the loss depends on {min(found)}" if found else "a count is 0")
            )
        step.check_weights(totals)
        if not passes_audit():
            guard.roll_back()
            return Retry("a device has computed it wrongly")
        step.store(totals, totals.weight if divisor is None else divisor)
        with torch.no_grad():
            guard.apply(step_changes)
        guard.metrics.merge(one.metrics for one in reports)
        return totals
