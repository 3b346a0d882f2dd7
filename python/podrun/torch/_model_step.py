"""Fits the one step to a PyTorch model: its parameters, its running statistics, and `.grad`."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import podrun
from podrun import _recovery
from podrun._training.batch import Batch
from podrun._training.loss_sums import Totals
from podrun._training.reducer import Values
from podrun._training.step import NewReducer, Step, Steps, is_exact
from podrun._training.weight_history import WeightHistory
from podrun.torch import _devices, _gradients, _kernels, _sparse
from podrun.torch._device_reducer import DeviceReducer
from podrun.torch._gradient_hooks import entries_of
from podrun.torch._host_reducer import TensorHostReducer
from podrun.torch._model import ModelInfo, Replica
from podrun.torch._model_sync import WeightCheck, gathered_parameters, whole_parameters
from podrun.torch._sharding import dealing, optimizers
from podrun.torch._sharding.estimate import Estimate
from podrun.torch._sharding.model import Level, check_not_compiled, store_gradient
from podrun.torch._sharding.reducer import ShardedReducer
from podrun.torch._sharding.tensor import as_plain
from podrun.torch._sharding.weights import check_no_overlap, shard_again
from podrun.torch._statistics import Statistics

_GROUP_LEN = 1 << 22


class ModelSteps:
    def __init__(
        self,
        job: podrun.Job,
        model: nn.Module,
        devices: list[torch.device],
        accumulation: str,
        level: Level,
    ) -> None:
        self._job, self._device, self._accumulation = job, devices[0], accumulation
        self.level, self.are_dealt = level, level >= Level.GRADIENTS
        # The program may only evaluate. A first step brings the advice for training.
        Estimate(job, [*model.parameters()], is_training=False).advise(level, devices[0])
        self._model, self._has_begun = model, False
        if level:
            _recovery.state.is_sharded = True
            check_no_overlap(model)
            optimizers.models.add(model)
        has_nccl = _devices.uses_nccl(devices[0])
        new_reducer: NewReducer = functools.partial(TensorHostReducer, devices[0])
        if self.are_dealt:
            new_reducer = functools.partial(ShardedReducer, devices[0])
        elif has_nccl:
            new_reducer = functools.partial(DeviceReducer, devices)
        agrees_first = has_nccl or self.are_dealt
        self._steps = Steps(
            job, accumulation, new_reducer, _devices.fetch, agrees_first, self.are_dealt
        )
        self.weight_check = WeightCheck(job, list(model.parameters()))
        self._history = WeightHistory(job)
        self._history.at_exit(model, whole_parameters)

    def before_evaluation(self, parameters: list[Tensor]) -> None:
        self.weight_check.before_evaluation(parameters)
        self._history.after_steps(whole_parameters(self._model))

    def deal(self, batch: Batch) -> None:
        """Call it before the batch's micro-batches are taken for a step."""
        optimizers.end_failed_step()
        if self.level == Level.WEIGHTS and batch._share is None:
            shard_again(self._job, self._model)
        if self.are_dealt:
            dealing.deal(self._job, batch, self._device)

    @contextmanager
    def begin(
        self, info: ModelInfo, others: list[Tensor], batch: Batch, earlier: Statistics | None = None
    ) -> Iterator["ModelStep"]:
        """`others` are trained tensors outside the model. The step starts from `earlier`."""
        parameters = [*info.original.parameters, *others]
        check_not_compiled(self.level, *info.modules.values())
        if not self._has_begun:
            self._has_begun, is_in_order = True, is_exact(self._accumulation)
            weights = [*info.parameters, *others]
            estimate = Estimate(self._job, weights, batch._max_micro_batches, is_in_order)
            estimate.announce(self.level)
            estimate.advise(self.level, self._device)
        _gradients.check_for_hooks(parameters)
        _sparse.forget_cleared()
        _kernels.watch_warnings()
        entries, statistics = (
            entries_of(parameters),
            earlier or Statistics(info.original.statistics),
        )
        placed = sorted(zip(entries, map(_gradients.real_shape, parameters), strict=True))
        shapes = [*(shape for _, shape in placed), (statistics.len,)]
        own = info.original.parameters or others
        is_double = any(one.dtype in (torch.float64, torch.complex128) for one in own)
        dtype = "float64" if is_double else "float32"
        frozen = f"frozen parameters: {zlib.crc32(bytes(info.is_trained)):08x}, "
        weights = [*info.parameters, *others]
        self._history.before_step(gathered_parameters(self._model))
        writes = self.weight_check.count_writes(weights)
        check = functools.partial(self.weight_check.check, weights)
        with self._steps.begin(batch, shapes, dtype, frozen) as step:
            store = store_gradient if self.level else _gradients.store
            try:
                yield ModelStep(step, parameters, entries, statistics, dtype, writes, check, store)
            except BaseException:
                statistics.restore()
                raise


class ModelStep:
    def __init__(
        self,
        step: Step,
        parameters: list[Tensor],
        entries: list[int],
        statistics: Statistics,
        dtype: str,
        writes: int,
        check_weights: Callable[[bool], None],
        store: Callable[[Tensor, Tensor], None],
    ) -> None:
        self._store = store
        self._step, self._writes, self._check_weights = step, writes, check_weights
        self.parameters, self.entries, self.statistics = parameters, entries, statistics
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.submit: Callable[[int, Values | None], None] = step.submit
        self.losses = step.losses

    def take_statistics(self, replica: Replica) -> _gradients.Gradients:
        """Returns a micro-batch's changes of the running statistics, and undoes them."""
        return {len(self.entries): self.statistics.take_changes(replica.statistics, self.dtype)}

    def finish(self, payload: object = None) -> Totals:
        return self._step.finish(payload, self._writes)

    def check_weights(self, totals: Totals) -> None:
        """Call it once the weights are again those with which the step began."""
        self._check_weights(totals.is_witness_equal)

    @torch.no_grad()
    def store(self, totals: Totals, divisor: float) -> bool:
        """Adds the sums over `divisor` to `.grad`, and updates the running statistics.

        Returns whether there was any gradient.
        """
        has_gradients = False
        for group in _groups(self.parameters):
            entries = [self.entries[at] for at in group]
            for at, gradient in zip(group, self._step.quotients(entries, divisor), strict=True):
                if gradient is not None:
                    self._store(self.parameters[at], gradient)
                    has_gradients = True
        (changes,) = self._step.quotients([len(self.entries)], totals.num_micro_batches)
        if changes is not None:
            self.statistics.apply(as_plain(changes))
        return has_gradients


def _groups(parameters: list[Tensor]) -> Iterator[range]:
    """Bounds the quotients that exist at once, since `.grad` may be a copy in another type."""
    start = size = 0
    for end, parameter in enumerate(parameters, 1):
        size += parameter.numel()
        if size >= _GROUP_LEN or end == len(parameters):
            yield range(start, end)
            start, size = end, 0
