"""The public handle on a model's replicas: one training step, and one evaluation."""

import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, Literal, SupportsFloat, TypeAlias, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from podrun import _native
from podrun._training import notes
from podrun._training.batch import Batch, MicroBatch
from podrun._training.stepper import is_exact
from podrun._training.tally import REPORT_SECS, Outcome, Tally, parse, report
from podrun.torch import _devices, _gradients, _start
from podrun.torch._device_sums import DeviceSums
from podrun.torch._model import Replica, Survey
from podrun.torch._runner import Runner
from podrun.torch._setup import init
from podrun.torch._statistics import Statistics
from podrun.torch._sums import HostSums, Sums
from podrun.torch._weights import WeightCheck

_Model = TypeVar("_Model", bound=nn.Module)
_OneSum: TypeAlias = Callable[[_Model, Any], tuple[SupportsFloat, SupportsFloat]]
_NamedSums: TypeAlias = Callable[[_Model, Any], tuple[Mapping[str, SupportsFloat], SupportsFloat]]


class Replicas(Generic[_Model]):
    """Runs `model` on all the job's replicas. All instances make it, and call it, alike.

    It gives every instance the weights of instance 0. `model` stays yours, to optimize, change and
    save as usual.

    Args:
        model: On the CPU or on a GPU. One on a GPU is moved to this instance's own.
        accumulation: "plain" keeps only one copy of the gradients for each replica. The bits then
            repeat only with the same number of replicas.
        concurrent: With False, an instance's replicas run in turn. That is for a function
            that writes to something outside the model.
    """

    def __init__(
        self,
        model: _Model,
        *,
        accumulation: Literal["exact", "plain"] = "exact",
        concurrent: bool = True,
    ) -> None:
        self._is_exact = is_exact(accumulation)
        _start.check_usable(model)
        self._job, self._model = init(), model
        self._devices = _devices.place(self._job, model)
        _start.check_alike(self._job, model)
        notes.agree(self._job, "the accumulation", accumulation)
        _start.broadcast_weights(self._job, model)
        _gradients.managed_models.add(model)
        self._weight_check = WeightCheck(self._job, list(model.parameters()))
        self._next_report = 0.0
        self._runner = Runner(self._job, self._devices, concurrent)
        self._sums: Sums | None = None
        self._sums_shape: object = None
        self._max_micro_batches = 0

    @overload
    def backward(
        self, function: _OneSum[_Model], batch: Batch, *, scaler: torch.GradScaler | None = None
    ) -> float: ...
    @overload
    def backward(
        self, function: _NamedSums[_Model], batch: Batch, *, scaler: torch.GradScaler | None = None
    ) -> dict[str, float]: ...
    def backward(
        self, function: Callable[..., Any], batch: Batch, *, scaler: torch.GradScaler | None = None
    ) -> float | dict[str, float]:
        """Adds the gradients of the global batch's mean loss to `.grad`, and returns that loss.

        `function(model, micro_batch)` returns the loss, *summed* over the micro-batch, and the
        count of samples or tokens in that sum. In place of the loss it may return a dictionary of
        sums, one of them "loss"; the result is then a dictionary of their means.

        With `scaler`, the gradients are scaled, as by `scaler.scale(loss).backward()`.
        """
        _check_arguments(function, batch)
        survey, tally = Survey(self._model, self._devices[0]), Tally()
        parameters, statistics = survey.original.parameters, Statistics(survey.original.statistics)
        is_double = any(one.dtype in (torch.float64, torch.complex128) for one in parameters)
        dtype = torch.float64 if is_double else torch.float32
        self._weight_check.before_step(survey.parameters)
        is_first_step = self._sums is None
        sums = self._sums_for(parameters, statistics, dtype, batch)
        scale = torch.ones((), device=self._devices[0])
        scale = scaler.scale(scale) if scaler else scale

        def work(replica: Replica, index: int, micro_batch: MicroBatch | None) -> None:
            gradients: list[Tensor | None] = [None] * len(parameters)
            if micro_batch is None:
                return sums.contribute(index, [*gradients, None])
            outcome = _call(function, replica, micro_batch)
            if (loss := _gradients.loss_of(outcome)) is not None:
                if is_first_step and index == 0:
                    _gradients.warn_of_strangers(loss, replica.parameters)
                gradients = _gradients.differentiate(loss, replica.parameters, scale)
            sums.contribute(index, [*gradients, statistics.take_changes(replica.statistics, dtype)])
            tally.add(outcome)

        try:
            sums.begin(batch._num_micro_batches)
            self._runner.run(survey, function, batch, work)
            *has_gradient, has_statistics = sums.finish()
            trained = zlib.crc32(bytes(survey.is_trained))
            notes.agree(self._job, "their step", f"{batch!r} (frozen parameters: {trained:08x})")
            totals = tally.totals(self._job)
            with torch.no_grad():
                for entry, parameter in enumerate(parameters):
                    if has_gradient[entry]:
                        _gradients.store(parameter, sums.quotient(entry, totals.weight or 1))
                if has_statistics:
                    statistics.apply(sums.quotient(len(parameters), totals.num_micro_batches))
        except BaseException:
            statistics.restore()
            raise
        finally:
            sums.end()
        if time.monotonic() > self._next_report:
            self._next_report = time.monotonic() + REPORT_SECS
            report(self._job, totals.means, "")
        return totals.means  # type: ignore[no-any-return]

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
        survey, tally = Survey(self._model, self._devices[0]), Tally()
        statistics, num_samples = Statistics(survey.original.statistics), 0
        is_training = any(module.training for module in survey.modules.values())

        def work(replica: Replica, index: int, micro_batch: MicroBatch | None) -> None:
            if micro_batch is not None:
                tally.add(_call(function, replica, micro_batch))
                if is_training:
                    statistics.take_changes(replica.statistics, torch.float32)

        for batch in [batches] if isinstance(batches, Batch) else batches:
            _check_arguments(function, batch)
            try:
                with torch.no_grad():
                    self._runner.run(survey, function, batch, work)
            finally:
                statistics.restore()
            tally.settle()
            num_samples += batch.num_samples
        notes.agree(self._job, "their evaluation", f"{num_samples} samples")
        means = tally.totals(self._job).means
        report(self._job, means, "eval_")
        return means  # type: ignore[no-any-return]

    def _sums_for(
        self, parameters: list[Tensor], statistics: Statistics, dtype: torch.dtype, batch: Batch
    ) -> Sums:
        """Sets them up anew when other parameters are trained, or the batch grows."""
        if not parameters:
            raise ValueError("the model has no parameter that requires a gradient")
        _gradients.check_for_hooks(parameters)
        lens = [*map(_gradients.real_len, parameters), statistics.len]
        most = max(self._max_micro_batches, batch._max_micro_batches)
        if self._sums is None or self._sums_shape != (lens, dtype, most):
            job, self._sums = self._job, None
            longest = _native.Schedule(job, most, self._is_exact)
            if cost := longest.cost_note():
                notes.note(cost)
            if self._devices[0].type in _devices.TRANSPORTS and not _devices.are_shared():
                self._sums = DeviceSums(job, lens, dtype, self._is_exact, self._devices)
            else:
                self._sums = HostSums(job, lens, dtype, longest, self._devices[0])
            self._sums_shape, self._max_micro_batches = (lens, dtype, most), most
        return self._sums


def _check_arguments(function: object, batch: object) -> None:
    if not callable(function):
        raise TypeError(
            f"the first argument is a {type(function).__name__}; give a function from the model "
            "and a micro-batch to a sum and a count"
        )
    if not isinstance(batch, Batch):
        raise TypeError(
            f"the batch is a {type(batch).__name__}; take batches from a podrun.torch.Loader"
        )


def _call(function: Callable[..., object], replica: Replica, micro_batch: MicroBatch) -> Outcome:
    def move(leaf: Any) -> Any:
        return leaf.to(replica.device) if hasattr(leaf, "to") else leaf

    data = micro_batch.data
    is_on_device = replica.device.type in _devices.TRANSPORTS
    return parse(function(replica.model, tree_map(move, data) if is_on_device else data))
