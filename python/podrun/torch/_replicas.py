"""The public handle on a model's replicas: training steps, evaluations and predictions."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NoReturn,
    SupportsFloat,
    TypeAlias,
    TypeVar,
    overload,
)

import torch
from torch import Tensor, nn

from podrun import _recovery
from podrun._audit import choice
from podrun._debug import debug
from podrun._patches import torch as patches
from podrun._training import consistency, messages, process
from podrun._training.batch import Batch, MicroBatch, for_evaluation
from podrun._training.loss_sums import Totals
from podrun._training.reporter import Reporter
from podrun._training.step import is_exact
from podrun.torch import _batch_loss, _devices, _gradients, _model_sync, _outputs, _sparse
from podrun.torch._audit import TensorAudit
from podrun.torch._budget import Budget, check_proportion
from podrun.torch._chunking import Chunker
from podrun.torch._evaluation import Evaluation
from podrun.torch._input_copies import InputCopies, copied
from podrun.torch._model import ModelInfo, statistics_of
from podrun.torch._model_step import ModelSteps
from podrun.torch._own_loop import MicroBatches, OwnLoop
from podrun.torch._pipeline import Pipeline
from podrun.torch._probes import FunctionHistory
from podrun.torch._reachable import Reachable
from podrun.torch._runner import Adapted, Runner, identity
from podrun.torch._setup import members
from podrun.torch._sharding import materializing
from podrun.torch._sharding import model as sharding
from podrun.torch._sharding.model import Level, LevelName
from podrun.torch._sharding.weights import shard_weights
from podrun.torch._training_step import Attempt, FunctionState, Retry, TrainingStep

_Model = TypeVar("_Model", bound=nn.Module)
_OneSum: TypeAlias = Callable[[_Model, Any], tuple[SupportsFloat, SupportsFloat]]
_NamedSums: TypeAlias = Callable[[_Model, Any], tuple[Mapping[str, SupportsFloat], SupportsFloat]]


class Replicas(Generic[_Model]):
    """Runs `model` on all the job's replicas. All instances make it, and call it, alike.

    It gives every instance the weights of instance 0. `model` stays yours, to optimize, change and
    save as usual.

    Args:
        model: On the CPU or on a GPU. One on a GPU is moved to this instance's own, and one on the
            meta device goes through `materialize`.
        shard: What is split among the instances: "optimizer", "gradients" or "weights", each with
            those before it, or "none". By default it is what `--shard` says. The bits are the same.
        accumulation: "plain" keeps only one copy of the gradients for each replica. The bits then
            repeat only with the same number of replicas.
        concurrent: With False, an instance's replicas run in turn. That is for a function
            that calls a library which is not safe for threads.
        cut_after: Names of layers, as in `named_modules`, that each end a stage of a pipeline. A
            replica's devices run the stages at once.
        available_memory_proportion: The share of a device's memory that activations may take.
            `backward` computes them again, and `evaluate` works in pieces, to stay within it.
    """

    def __init__(
        self,
        model: _Model,
        *,
        shard: LevelName | None = None,
        accumulation: Literal["exact", "plain"] = "exact",
        concurrent: bool = True,
        cut_after: Sequence[str] | None = None,
        available_memory_proportion: float | None = None,
    ) -> None:
        is_exact(accumulation)
        patches.require_core()
        _model_sync.check_usable(model)
        self._job, self._model = members(), model
        check_proportion(proportion := available_memory_proportion)
        pipeline = Pipeline(model, cut_after or (), self._job.devices_per_replica)
        if cut_after and not concurrent:
            raise ValueError("a pipeline's stages run at once; drop cut_after or concurrent=False")
        level = sharding.choose_level(self._job, shard)
        if (level and cut_after) or (level == Level.WEIGHTS and proportion is not None):
            raise ValueError(
                "cut_after needs the whole model, and available_memory_proportion the whole "
                "weights; drop them or the sharding, which works with torch.utils.checkpoint"
            )
        if materializing.is_on_meta(model):
            materializing.materialize(model, shard=shard)
        devices = _devices.place(self._job, model)
        self._devices = [own[0] for own in devices]
        self._budget = None
        if proportion is not None:
            self._budget = Budget(self._job, self._devices[0], proportion, pipeline.depth)
        self._is_cut = bool(cut_after)
        self._chunkers: dict[object, Chunker] = {}
        self._function_states = defaultdict[object, FunctionState](FunctionState)
        self._evaluated = defaultdict[object, FunctionHistory](FunctionHistory)
        _model_sync.check_same_model(self._job, model)
        consistency.check_equal(self._job, "the accumulation", accumulation)
        if level == Level.WEIGHTS:
            sharding.check_not_compiled(level, *model.modules())
            shard_weights(self._job, model)
        _model_sync.broadcast(self._job, [*model.parameters(), *model.buffers()])
        patches.refuse_collectives_in_micro_batches()
        _sparse.install()
        _gradients.managed_models.add(model)
        self._steps = ModelSteps(self._job, model, self._devices, accumulation, level)
        self._reporter = Reporter(self._job)
        if self._steps.are_dealt and len(self._devices) > 1:
            concurrent = False
            messages.note("with sharded gradients an instance uses one device; start one for each")
        self._runner = Runner(self._job, devices, pipeline, concurrent)
        self._own_loop = OwnLoop(self._job, model, self._devices[0], self._steps, self._reporter)
        self._batch_losses: set[object] = set()
        self._group = _recovery.state.number

    @overload
    def backward(
        self, function: _OneSum[_Model], batch: Batch, *, scaler: torch.GradScaler | None = None
    ) -> float: ...
    @overload
    def backward(
        self, function: _NamedSums[_Model], batch: Batch, *, scaler: torch.GradScaler | None = None
    ) -> dict[str, float]: ...
    @overload
    def backward(
        self,
        function: Callable[[_Model, Any], Any],
        batch: Batch,
        *,
        scaler: torch.GradScaler | None = None,
        batch_loss: Callable[[_Model, Any], Any],
    ) -> Any: ...
    def backward(
        self,
        function: Callable[..., Any],
        batch: Batch,
        *,
        scaler: torch.GradScaler | None = None,
        batch_loss: Callable[..., Any] | None = None,
    ) -> Any:
        """Adds the gradients of the global batch's mean loss to `.grad`, and returns that loss.

        `function(model, micro_batch)` returns the loss, *summed* over the micro-batch, and the
        count of samples or tokens in that sum. In place of the loss it may return a dictionary of
        sums, one of them "loss"; the result is then a dictionary of their means.

        With `scaler`, the gradients are scaled, as by `scaler.scale(loss).backward()`.

        With `batch_loss`, `function` returns its samples' outputs, as for `predict`, and
        `batch_loss(model, outputs)` returns the loss of the whole batch's outputs.
        """
        _check_function(function)
        _check_batch(batch)._begin_use(is_training=True)
        sharding.check_not_compiled(self._steps.level, function)
        self._steps.deal(batch)
        scale = torch.ones((), device=self._devices[0])
        scaled = scaler.scale(scale) if scaler else scale

        def compute() -> Any:
            self._follow_group()
            own = batch._seeded_micro_batches()
            if batch_loss is None:
                return self._step(function, Attempt(batch, own, scaled, None)).means
            whole = self._first_pass(function, batch_loss, batch, own, scaled)
            own = {index: whole.with_gradients(one) for index, one in own.items()}
            second = Adapted(_batch_loss.propagate, function)
            whole.finish(self._step(second, Attempt(batch, own, scale, 1)).sums)
            return whole.result

        result = _recovery.on_batch(batch, compute, is_training=True)
        self._reporter.step(result)
        return result

    if not TYPE_CHECKING:

        def __call__(self, *_: object, **__: object) -> NoReturn:
            raise TypeError(
                "Replicas does not wrap the model, as DDP does; call the model itself, in the "
                "function that you give to `backward`"
            )

    def _follow_group(self) -> None:
        """A replacement has not seen the functions yet, so all make their first checks again."""
        if self._group != _recovery.state.number:
            self._group, self._batch_losses = _recovery.state.number, set()
            for state in self._function_states.values():
                state.start_again()

    def micro_batches(
        self,
        batch: Batch,
        *,
        count: Callable[[Any], SupportsFloat] | None = None,
        overlap: bool = True,
    ) -> MicroBatches:
        """Yields this instance's micro-batches, for a loop that calls `loss.backward()` on each.

        That loss is a *mean* over the micro-batch. When the loop ends, the gradients of the global
        batch's mean loss have been added to `.grad`.

        Args:
            count: Returns how many things a micro-batch's loss is the mean of, such as its tokens.
                By default that is its samples.
            overlap: With False, no gradient is summed until its micro-batch has ended.
        """
        choice.refuse("a loop of your own", "drop the option, or use `backward`")
        if self._is_cut or self._budget:
            raise ValueError(
                "cut_after and available_memory_proportion need podrun to run the forward pass; "
                "drop them, or use `backward`"
            )
        if len({*self._devices}) > 1 and self._devices[0].type == "cuda":
            messages.note("your own loop uses one GPU of an instance; start an instance for each")
        return MicroBatches(self._own_loop, _check_batch(batch), count, overlap, sys._getframe(1))

    def _step(self, function: Callable[..., Any], attempt: Attempt) -> Totals:
        state = self._function_states[identity(function), self._model.training]
        audit = TensorAudit(self._job, attempt.batch)
        is_likely = audit.is_on or not (state.history.is_checked and state.is_started)
        input_copies = InputCopies(attempt.micro_batches, is_likely=is_likely)
        is_first = not state.history.num_steps
        while True:
            step = TrainingStep(
                self._job, ModelInfo(self._model, self._devices[0]), function, state
            )
            result = step.run(self._steps, self._runner, attempt, self._budget, audit)
            if not isinstance(result, Retry):
                if is_first:
                    # Its copies of the weights must go before the optimizer makes its state.
                    del step
                    process.release_heap_holes()
                return result
            debug("%r is computed again, because %s", attempt.batch, result.cause)
            attempt = attempt._replace(micro_batches=input_copies.micro_batches(result.cause))

    def _first_pass(
        self,
        function: Callable[..., Any],
        batch_loss: Callable[..., Any],
        batch: Batch,
        own: dict[int, MicroBatch],
        scale: Tensor,
    ) -> _batch_loss.BatchLoss:
        info, first = ModelInfo(self._model, self._devices[0]), Adapted(_outputs.call, function)
        key = identity(function), identity(batch_loss)
        if is_first := key not in self._batch_losses:
            self._batch_losses.add(key)
            _model_sync.broadcast_reachable(self._job, self._model, Reachable(info, function))
        history = self._evaluated[identity(first), self._model.training]
        evaluation = Evaluation(self._job, self._runner, info, first, history, None)
        copies = {index: replace(one, data=copied(one.data)) for index, one in own.items()}
        found = evaluation.gather(batch, copies, updates_metrics=False)
        outputs = {index: whole for index, ((whole,), _) in found.items()}
        return _batch_loss.BatchLoss(info, batch_loss, batch, outputs, scale, is_first)

    @overload
    def evaluate(self, function: _OneSum[_Model], batches: Iterable[Batch]) -> float: ...
    @overload
    def evaluate(
        self, function: _NamedSums[_Model], batches: Iterable[Batch]
    ) -> dict[str, float]: ...
    def evaluate(
        self, function: Callable[..., Any], batches: Iterable[Batch]
    ) -> float | dict[str, float]:
        """Returns the mean of `function` over `batches`, usually a `Loader`: each sample once.

        `function` is as for `backward`, and runs without gradients. Call `model.eval()` yourself.
        """
        _check_function(function)
        means = self._evaluation(function).means(_checked(batches))
        self._reporter.result(means, "eval_")
        return means  # type: ignore[no-any-return]

    def predict(self, function: Callable[[_Model, Any], Any], batches: Iterable[Batch]) -> Any:
        """Returns the outputs of all samples, once each and in the data's order, on all instances.

        `function(model, micro_batch)` runs without gradients. It returns tensors whose first axis
        runs over the samples, or lists with an item for each, alone or in a tuple or a dictionary.
        The result has the same form, on the CPU. Tensors whose other axes differ between the
        micro-batches become a list, with a tensor for each sample.
        """
        _check_function(function)
        return self._evaluation(Adapted(_outputs.call, function)).predictions(_checked(batches))

    def _evaluation(self, function: Callable[..., Any]) -> Evaluation:
        info = ModelInfo(self._model, self._devices[0])
        self._steps.before_evaluation(info.parameters)
        history = self._evaluated[identity(function), self._model.training]
        chunker = self._chunker_for(function, info)
        return Evaluation(self._job, self._runner, info, function, history, chunker)

    def _chunker_for(self, function: object, info: ModelInfo) -> Chunker | None:
        if self._budget is None:
            return None
        if any(module.training and statistics_of(module) for module in info.modules.values()):
            messages.warn(
                "batch norm in training mode needs whole micro-batches, so the evaluation may pass "
                "the available memory; call `model.eval()` first"
            )
            return None
        return self._chunkers.setdefault(identity(function), Chunker(self._budget))


def _checked(batches: Iterable[Batch]) -> Iterator[Batch]:
    return map(_check_batch, for_evaluation(batches))


def _check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(
            f"the first argument is a {type(function).__name__}; give a function from the model "
            "and a micro-batch to a sum and a count"
        )


def _check_batch(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"the batch is a {type(batch).__name__}; take batches from a podrun.torch.Loader"
        )
    return batch
