"""A loss over all samples of a global batch, by gradient caching.

A first pass gathers the micro-batches' outputs. Every instance takes the loss of them all, and its
gradient by the outputs. The step then runs each micro-batch again, with the same random draws, and
propagates that gradient back.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from podrun import _native
from podrun._data import comparison
from podrun._patches.torch import tree_leaves, tree_map_only
from podrun._training import generators
from podrun._training.batch import Batch, MicroBatch, inside_micro_batch
from podrun._training.loss_sums import LossOutput, parse
from podrun.torch import _devices, _gradients, _model_sync, _outputs, _randomness
from podrun.torch._model import ModelInfo
from podrun.torch._reachable import Reachable
from podrun.torch._unmanaged_parameters import check_for_unreached, unmanaged

# The squared difference of the two passes, over their squared size. Other kernels stay far below
# it, and other random draws above.
_MAX_DRIFT = 1e-3


class BatchLoss:
    """Takes the loss of `outputs`, which has those of every micro-batch of the job."""

    def __init__(
        self,
        info: ModelInfo,
        function: Callable[..., Any],
        batch: Batch,
        outputs: dict[int, Any],
        scale: Tensor,
        is_first: bool,
    ) -> None:
        device, model = info.original.device, info.original.model
        others = [*unmanaged(Reachable(info, function)).values()]
        if is_first:
            _model_sync.broadcast_unsaved(_native.members(), others)
        self._parameters = [*info.original.parameters, *others]
        self._outputs = tree_map_only(Tensor, lambda one: _leaf(one, device), outputs)
        with generators.lock, _randomness.preserved([device]), inside_micro_batch():
            _randomness.seed_all(seed := batch._seed_of_whole())
            _randomness.seed_device(device, seed)
            parts = [self._outputs[index] for index in sorted(outputs)]
            output = parse((function(model, _outputs.join(parts, batch.num_samples)), 1))
            loss = _gradients.loss_of(output)
            assert loss is not None
            leaves = [leaf for part in parts for leaf in _differentiable(part)]
            if is_first:
                check_for_unreached(loss, self._parameters)
            found = _gradients.grad(loss, scale, [*self._parameters, *leaves])
        self._direct = found[: len(self._parameters)]
        self._by_output = dict(zip(map(id, leaves), found[len(self._parameters) :], strict=True))
        values = map(float, _devices.fetch([*map(_detached, output.sums.values())]))
        named = dict(zip(output.sums, values, strict=True))
        self.result = named.get(None, named)

    def with_gradients(self, micro_batch: MicroBatch) -> MicroBatch:
        """Returns the micro-batch as `propagate` takes it."""
        first = _differentiable(self._outputs[micro_batch.index])
        cached = [(leaf.detach(), self._by_output[id(leaf)]) for leaf in first]
        return replace(micro_batch, data=(micro_batch.data, cached))

    @torch.no_grad()
    def finish(self, sums: Mapping[Any, float]) -> None:
        """Adds the gradients of the parameters that the loss uses itself, such as a temperature."""
        if sums["drift"] > _MAX_DRIFT * sums["size"]:
            raise ValueError(_OTHER_OUTPUTS)
        for parameter, gradient in zip(self._parameters, self._direct, strict=True):
            if gradient is not None:
                _gradients.store(parameter, _gradients.real_and_dense(gradient).clone())


_OTHER_OUTPUTS = (
    "the function gave other outputs when it ran again on the same micro-batch, so the gradients "
    "of `batch_loss` would be wrong; draw only from the global random generators, and do not let "
    "the outputs depend on whether gradients are on"
)


def propagate(function: Callable[..., Any], model: nn.Module, data: Any) -> LossOutput:
    """The second pass. The gradient of its loss by each output is the cached one."""
    own, cached = data
    leaves = tree_leaves(_outputs.plain(function(model, own)))
    for leaf in (one for one in leaves if not isinstance(one, Tensor)):
        if any(getattr(part, "requires_grad", False) for _, part in comparison.parts(leaf)):
            raise TypeError(
                f"the function returns a {type(leaf).__name__} with a tensor inside, which would "
                "get no gradient from `batch_loss`; return that tensor in a tuple or a dictionary"
            )
    outputs = [*filter(_is_real, leaves)]
    if [one.shape for one in outputs] != [first.shape for first, _ in cached]:
        raise ValueError(_OTHER_OUTPUTS)
    terms, drift, size = [], [], []
    for output, (first, gradient) in zip(outputs, cached, strict=True):
        if output.requires_grad and gradient is not None:
            terms.append((output * gradient.to(output.device).conj()).real.sum().to(first.device))
            wide = first.to(torch.promote_types(first.dtype, torch.float32))
            drift.append(_squared_norm(output.detach().to(first.device) - wide))
            size.append(_squared_norm(wide))
    return LossOutput(
        {"loss": sum(terms), "drift": sum(drift), "size": sum(size)}, int(bool(terms))
    )


def _squared_norm(tensor: Tensor) -> Tensor:
    # Masked logits are infinite, or nearly so.
    return tensor.abs().nan_to_num(0, 0).clamp(max=1e15).square().sum()


def _is_real(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _leaf(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device).detach().requires_grad_(_is_real(tensor))


def _differentiable(outputs: Any) -> list[Tensor]:
    return [*filter(_is_real, tree_leaves(outputs))]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
