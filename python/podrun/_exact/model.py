"""Runs a framework's own code on this instance's micro-batches, in training and in evaluation."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

import podrun
from podrun import _native, _recovery
from podrun._audit import choice
from podrun._exact.changes import Change
from podrun._exact.collected import Appended, Collected, Mode
from podrun._exact.script_state import of_data
from podrun._patches import torch as patches
from podrun._patches.torchmetrics import MetricMerger
from podrun._training import consistency, generators
from podrun._training.batch import Batch, MicroBatch
from podrun.torch import _devices, _kernels, _model_sync, _randomness
from podrun.torch._input_copies import copied
from podrun.torch._loop_guard import metrics_of, start_scalers
from podrun.torch._model import ModelInfo
from podrun.torch._own_loop import LoopStep
from podrun.torch._packing import packed, unpacked
from podrun.torch._replicas import Replicas
from podrun.torch._runner import entered
from podrun.torch._sharding import model as sharding
from podrun.torch._sharding.weights import shard_weights
from podrun.torch._statistics import Statistics


def shard_to(model: nn.Module, device: torch.device) -> None:
    """Call it before a framework moves the model, since the whole one may not fit the device."""
    job = _native.members()
    if sharding.choose_level(job, None) == sharding.Level.WEIGHTS:
        _model_sync.check_usable(model)
        _model_sync.check_same_model(job, model)
        shard_weights(job, model, _devices.with_index(device))


def _apply_masks(model: nn.Module) -> None:
    """The next pruning goes by the weights of the last forward pass, which an instance may lack."""
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                with torch.no_grad():
                    hook(module, ())


@contextmanager
def _flags_checked(model: nn.Module) -> Iterator[None]:
    """A step settles which gradients it sums before its first micro-batch."""
    before = [(one, one.requires_grad) for one in model.parameters()]
    yield
    if any(one.requires_grad != flag for one, flag in before):
        raise podrun.Error(
            "a micro-batch freezes or unfreezes a parameter, which the step's other micro-batches "
            "would not see; set `requires_grad` between steps, as in `on_train_batch_start` or "
            "`on_step_begin`"
        )


class ExactModel:
    """`owners` are the script's objects in whose attributes micro-batches may collect results."""

    def __init__(self, model: nn.Module, owners: Mapping[str, object]) -> None:
        self.model, self._owners, self._job = model, owners, _native.members()
        self._loop = Replicas(model)._own_loop
        self.device, self.reporter = self._loop.device, self._loop.reporter
        self._collected = Collected(owners, self.device)
        self._metrics: MetricMerger | None = None

    def find_metrics(self) -> None:
        """Looks for TorchMetrics objects. That is slow, so call it only as a loop starts."""
        self._metrics = metrics_of(lambda: self._owners, self.model, self.device)
        self._metrics.keep_local()

    def follow_data(self, loader: object) -> None:
        self._collected.data |= of_data(loader)

    def follow_data_module(self, module: object) -> None:
        self._collected.data["data module"] = module

    def follow_trainer(self, trainer: object) -> None:
        """For one that is no owner, and so has only the attributes that the script adds."""
        self._collected.foreign.objects["the trainer"] = trainer

    def follow_optimizers(self, with_schedulers: Callable[[], Iterable[object]]) -> None:
        self._collected.optimizing = with_schedulers

    def may_use(self, *attributes: str) -> bool:
        """Whether the code that may run in a micro-batch names any of them."""
        return not self._collected.called.isdisjoint(attributes)

    def _merger(self) -> MetricMerger:
        if self._metrics is None:
            self.find_metrics()
        assert self._metrics
        return self._metrics

    def step(self, batch: Batch, divisor: float, scaler: object) -> "ExactStep":
        """The step's gradients are the sum of the micro-batches', over `divisor`."""
        self._loop.steps.deal(batch)
        if not batch._micro_batches:
            start_scalers({"scaler": scaler}, self.device)
            _apply_masks(self.model)
        step = LoopStep(self._loop, batch, self._merger(), divisor=divisor)
        return ExactStep(step, self._collected, self.device)

    def run(
        self,
        batch: Batch,
        divisor: float,
        scaler: object,
        train: Callable[["ExactStep", MicroBatch], None],
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> "ExactStep":
        """Makes a whole `step`, again if a peer dies in it."""

        def checked(step: ExactStep, micro_batch: MicroBatch) -> None:
            is_needed = self.may_use("requires_grad", "requires_grad_", "freeze", "unfreeze")
            with _flags_checked(self.model) if is_needed else nullcontext():
                train(step, micro_batch)

        def attempt() -> ExactStep:
            step = self.step(batch, divisor, scaler)
            with around():
                step.run(functools.partial(checked, step))
            return step

        return _recovery.on_batch(batch, attempt, is_training=True)

    @property
    def has_joined(self) -> bool:
        return self._collected.has_joined

    def check_weights(self) -> None:
        """Call it as the training or its loop ends, since only a few steps compare them."""
        check = self._loop.steps.weight_check.check
        _recovery.repeat(lambda: check([*self.model.parameters()], are_writes_equal=False))

    def statistics(self) -> Statistics:
        return Statistics(ModelInfo(self.model, self.device).original.statistics)

    def evaluation(self, hooks: Sequence[str] = ()) -> "ExactEvaluation":
        """A caller that can `share` after each micro-batch names the methods that run in one."""
        self._loop.steps.before_evaluation([*self.model.parameters()])
        _apply_masks(self.model)
        mode: Mode = "in order" if hooks and self._collected.is_read_back(hooks) else "evaluation"
        return ExactEvaluation(self.device, self._merger(), self._collected, mode)


class ExactStep:
    def __init__(self, step: LoopStep, collected: Collected, device: torch.device) -> None:
        self._step, self._collected, self._device = step, collected, device
        self.micro_batches = step.micro_batches
        self._result: object = None
        self.results: list[Any] = []
        """What all micro-batches have told, in order."""
        self.sums: dict[str | None, float] = {}

    @contextmanager
    def open(self, statistics: Statistics | None = None) -> Iterator[None]:
        """For a script's own loop, which calls `running` itself."""
        choice.refuse("a script for Accelerate", "drop the option")
        with self._step.open(statistics):
            yield
        self._finish()

    def _finish(self) -> None:
        assert self._step.totals
        told, self.sums = self._step.told.values(), self._step.totals.sums
        self._collected.apply([changes for changes, _ in told])
        self.results = [unpacked(result, self._device) for _, result in told if result]

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        self._result, changes = None, list[Change]()
        isolated = self._collected.isolated(changes, micro_batch.seed, "training")
        with self._step.running(micro_batch), isolated:
            yield
        if changes or self._result:
            self._step.told[micro_batch.index] = changes, self._result

    def run(self, function: Callable[[MicroBatch], None]) -> None:
        def compute(micro_batch: MicroBatch) -> None:
            with self.running(micro_batch):
                function(micro_batch)

        step = self._step
        kept = step.micro_batches if step.audit.is_on else []
        copies = [replace(one, data=copied(one.data)) for one in kept]
        while not step.totals:
            with step.open(compute=compute):
                for micro_batch in step.micro_batches:
                    compute(micro_batch)
            # An audit has the step made again at most once.
            step.micro_batches = copies
        self._finish()

    def add(self, **numbers: Any) -> None:
        """Adds the present micro-batch's numbers to `sums`, without rounding."""
        assert self._step.logged is not None
        self._step.logged.update(numbers.items())

    def tell(self, result: object) -> None:
        self._result = packed(result)


class ExactEvaluation:
    """Instances compute their own micro-batches, and then `share` gives each the results of all."""

    def __init__(
        self, device: torch.device, metrics: MetricMerger, collected: Collected, mode: Mode
    ) -> None:
        self.mode, self.appended = mode, list[Appended]()
        self._device, self._metrics, self._collected = device, metrics, collected
        self._found: dict[int, tuple[list[Change], Any]] = {}
        metrics.states = {}

    def compute(self, micro_batch: MicroBatch, function: Callable[[Any], object]) -> None:
        patches.compile_static_shapes()
        _kernels.watch_warnings()
        with (
            generators.lock,
            _randomness.preserved([self._device]),
            entered(micro_batch.seed, self._device),
            self._metrics.isolated(micro_batch.index),
            self._collected.isolated(changes := list[Change](), micro_batch.seed, self.mode),
        ):
            result = function(micro_batch.data)
        self._found[micro_batch.index] = changes, packed(result)

    def share(self, batch: Batch) -> list[Any]:
        """Returns the results of all micro-batches since the last call, in order."""
        own = self._found, self._metrics.states
        self._found, self._metrics.states = {}, {}
        parts = consistency.check_equal(_native.members(), "their batch", repr(batch), payload=own)
        self._metrics.merge(states for _, states in parts)
        by_index = {index: one for part, _ in parts for index, one in part.items()}
        found = [by_index[index] for index in sorted(by_index)]
        self.appended += self._collected.apply([changes for changes, _ in found])
        return [unpacked(result, self._device) for _, result in found]


def of_first(batch: Batch, value: Callable[[MicroBatch], object], device: torch.device) -> Any:
    """Gives all instances the `value` of the batch's first micro-batch."""

    def gather() -> list[Any]:
        own = batch._micro_batches.get(0)
        return _native.members().all_gather_object([packed(value(own))] if own else [])

    parts = _recovery.on_batch(batch, gather, is_training=True)
    return unpacked(next(one for part in parts for one in part), device)


def with_last(batches: Iterator[Batch]) -> Iterator[tuple[Batch, bool]]:
    """Reads one ahead, to tell whether each is the last."""
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        yield batch, following is None
        batch = following
