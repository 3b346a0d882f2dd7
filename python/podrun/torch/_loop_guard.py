"""Keeps a loop of the user's own from training wrongly in silence.

podrun cannot run such a loop again, so it refuses what `Replicas.backward` would find out about and
combine. It also notices a line that a port has left on the wrong side of the inner loop.
"""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from podrun._patches.torchmetrics import MetricMerger
from podrun._training import consistency, messages
from podrun.torch import _gradients, _hidden_writes
from podrun.torch._model import ModelInfo, statistics_of
from podrun.torch._reachable import Reachable
from podrun.torch._statistics import Statistics

_guards: "weakref.WeakSet[LoopGuard]" = weakref.WeakSet()
_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class LoopGuard:
    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._is_open = self._is_left = False
        self._num_steps = 0
        self._stepped: tuple[Tensor, weakref.ref[Tensor], int] | None = None
        """A parameter, and the gradient, with its version, on which an optimizer has stepped."""
        self._after_empty_step: list[tuple[int, int] | None] | None = None

    @contextmanager
    def around_step(self, info: ModelInfo) -> Iterator[None]:
        """Sets `.grad` aside during the block."""
        _watch_optimizers()
        _guards.add(self)
        self._parameters, others = info.original.parameters, _other_modules(info)
        of_others = (one for module in others for one in module.parameters(recurse=False))
        managed = {id(one): one for one in (*info.parameters, *of_others)}
        optimized = {id(one): one for optimizer in _optimizers for one in _parameters_of(optimizer)}
        self._outside = [one for key, one in optimized.items() if key not in managed]
        training = [module for module in others if module.training]
        self._others = Statistics([one for module in training for one in statistics_of(module)])
        earlier = [(one, one.grad) for one in (managed | optimized).values() if one.requires_grad]
        before = _state(info)
        for parameter, _ in earlier:
            parameter.grad = None
        self._is_open = self._is_left = True
        self._after_empty_step = None
        self._num_steps += 1
        is_due = consistency.is_due(self._num_steps)
        try:
            with _hidden_writes.refused(info) if is_due else nullcontext():
                yield
                _check_unchanged(info, before)
            self._is_left = False
        finally:
            self._is_open = False
            for parameter, gradient in earlier:
                parameter.grad = gradient

    def after_micro_batch(self) -> None:
        self._others.restore()
        for parameter in (one for one in self._outside if one.grad is not None):
            raise NotImplementedError(
                f"the loss depends on a trained parameter of shape {list(parameter.shape)} that is "
                "not in the model, so its gradient would not be summed; give `Replicas` a module "
                "that has all of them, such as torch.nn.ModuleList([model, loss_function])"
            )

    def note_no_gradients(self) -> None:
        self._after_empty_step = _gradients.marks(self._parameters)

    def _has_late_gradients(self) -> bool:
        if self._after_empty_step is None:
            return False
        marks = _gradients.marks(self._parameters)
        rows = zip(self._parameters, self._after_empty_step, marks, strict=True)
        changed = (one.grad for one, old, new in rows if new != old)
        return any(one is not None and one.to_dense().any() for one in changed)

    def check_cleared(self) -> None:
        stepped, self._stepped = self._stepped, None
        if not stepped or (gradient := stepped[1]()) is None or gradient is not stepped[0].grad:
            return
        # A write through `data` leaves the version as it is.
        if gradient._version == stepped[2] and gradient.to_dense().any():
            raise ValueError(
                "`.grad` still holds the gradients on which the optimizer has stepped; call "
                "`zero_grad` above the loop over the micro-batches, and not inside it"
            )

    def _own_parameters(self, optimizer: Optimizer) -> Iterator[Tensor]:
        own = {*map(id, self._parameters)}
        return (one for one in _parameters_of(optimizer) if id(one) in own)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_open:
            raise ValueError(
                "an optimizer steps inside the loop over the micro-batches, where the gradients "
                "are not yet summed; move that line, and clipping, below the loop"
            )
        if self._is_left and next(self._own_parameters(optimizer), None) is not None:
            self._is_left = False
            raise ValueError(
                "the loop over the micro-batches was left early, so this step has no gradients; "
                "let it run to its end"
            )
        if self._has_late_gradients() and next(self._own_parameters(optimizer), None) is not None:
            raise ValueError(
                "`backward` ran only below the loop over the micro-batches, where podrun does not "
                "sum its gradients; call it inside that loop, on each micro-batch's loss"
            )

    def after_optimizer(self, optimizer: Optimizer) -> None:
        for parameter in self._own_parameters(optimizer):
            if (gradient := parameter.grad) is not None:
                self._stepped = parameter, weakref.ref(gradient), gradient._version
                return


@functools.cache
def _watch_optimizers() -> None:
    """Finds the optimizers that exist. Those that are made later show when they first step."""
    _optimizers.update(one for one in gc.get_objects() if issubclass(type(one), Optimizer))

    def before(optimizer: Optimizer, *_: object) -> None:
        _optimizers.add(optimizer)
        for guard in _guards:
            guard.before_optimizer(optimizer)

    def after(optimizer: Optimizer, *_: object) -> None:
        for guard in _guards:
            guard.after_optimizer(optimizer)

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (one for group in getattr(optimizer, "param_groups", ()) for one in group["params"])


def _other_modules(info: ModelInfo) -> list[nn.Module]:
    """Those of other `Replicas`, as in a GAN. They get no gradients, and keep their statistics."""
    own = {*info.modules.values()}
    models = (model for model in _gradients.managed_models if model is not info.original.model)
    return [module for model in models for module in model.modules() if module not in own]


def metrics_of(
    variables: Callable[[], Mapping[str, Any]], model: nn.Module, device: torch.device
) -> MetricMerger:
    """Finds the TorchMetrics objects that the model and the variables of the user's loop hold."""
    if "torchmetrics" not in sys.modules:
        return MetricMerger({}, ())
    reachable = reachable_from(variables(), model, device)
    return MetricMerger(reachable.metrics, reachable.modules.values())


def reachable_from(
    variables: Mapping[str, Any], model: nn.Module, device: torch.device
) -> Reachable:
    return Reachable(ModelInfo(model, device), SimpleNamespace(**dict(sorted(variables.items()))))


def start_scalers(variables: Mapping[str, Any], device: torch.device) -> None:
    """A `GradScaler` starts when it first scales, which an instance with no work never does."""
    for value in (*variables.values(), *getattr(variables.get("self"), "__dict__", {}).values()):
        if isinstance(value, torch.GradScaler):
            value.scale(torch.zeros((), device=device))


def variables_of(frame: FrameType) -> dict[str, Any]:
    named = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    return named if frame.f_locals is frame.f_globals else named | dict(frame.f_locals)


def _state(info: ModelInfo) -> dict[tuple[str, str], tuple[Tensor, int]]:
    statistics = {*map(id, info.original.statistics)}
    return {
        (path, name): (tensor, tensor._version)
        for path, module in info.modules.items()
        for name, tensor in (module._parameters | module._buffers).items()
        if tensor is not None and id(tensor) not in statistics and not tensor.is_inference()
    }


def _check_unchanged(info: ModelInfo, before: dict[tuple[str, str], tuple[Tensor, int]]) -> None:
    for (path, name), (tensor, version) in _state(info).items():
        old = before.get((path, name))
        if old and old[0] is tensor and old[1] == version:
            continue
        change = f"the loop over the micro-batches changes {f'model.{path}'.rstrip('.')}.{name}"
        if name not in info.modules[path]._non_persistent_buffers_set:
            raise NotImplementedError(
                f"{change}, so each instance would have another model; change it between steps, "
                "which under Accelerate is `if accelerator.sync_gradients`, or use "
                "`Replicas.backward`, which combines such changes"
            )
        messages.not_repeatable(
            f"{change}, so the bits may follow the layout, unless that is only a cache; "
            "`Replicas.backward` combines such changes"
        )
