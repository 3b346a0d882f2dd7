"""Takes one micro-batch's gradients, and stores a step's in the parameters."""

import functools
import weakref
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from podrun._training import messages
from podrun._training.loss_sums import LossOutput
from podrun.torch import _sparse
from podrun.torch._gradient_hooks import GradientHooks

Gradients: TypeAlias = dict[int, Tensor | None]
"""A micro-batch's gradients by index in the sums, without those that a hook has submitted."""
managed_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def loss_of(output: LossOutput) -> Tensor | None:
    """Returns the loss to differentiate, or None for a micro-batch whose count is 0."""
    loss = output.loss
    if isinstance(loss, Tensor) and loss.requires_grad:
        return loss
    if output.weight == 0:
        return None
    raise ValueError(
        "the loss depends on no parameter that is trained; return it as the model computed it, "
        "without `item`, `detach` or `no_grad`"
    )


def marks(parameters: list[Tensor]) -> list[tuple[int, int] | None]:
    """They change if a `.grad` does."""
    gradients = (one.grad for one in parameters)
    return [None if one is None else (id(one), one._version) for one in gradients]


def grad(loss: Tensor, scale: Tensor, inputs: list[Tensor], around: Any = nullcontext) -> Any:
    """Leaves `.grad` alone, since the replicas share the parameters."""
    with torch.autocast(loss.device.type, enabled=False):
        scaled = loss.to(torch.promote_types(loss.dtype, scale.dtype)) * scale.to(loss.device)
        with around(scaled):
            return torch.autograd.grad(scaled, inputs, allow_unused=True)


def differentiate(
    loss: Tensor,
    is_empty: bool,
    parameters: list[Tensor],
    others: list[Tensor],
    scale: Tensor,
    hooks: GradientHooks,
    micro_batch: int,
) -> tuple[Gradients, list[bool]]:
    """Real, dense gradients, and whether each of `others` has one."""
    submitted: set[int] = set()
    early = functools.partial(hooks.during_backward, micro_batch, submitted)
    found = grad(loss, scale, [*parameters, *others], nullcontext if is_empty else early)
    gradients: Gradients = {}
    for entry, parameter, gradient in zip(hooks.entries, parameters, found, strict=False):
        if entry in submitted:
            continue
        if gradient is None:
            gradients[entry] = None
        else:
            if gradient.is_sparse:
                _sparse.note_rows(parameter, gradient)
            dense = real_and_dense(gradient)
            # A mean of nothing, times its count of 0, is NaN.
            gradients[entry] = dense.masked_fill(dense.isnan(), 0) if is_empty else dense
    return gradients, [one is not None for one in found[len(parameters) :]]


def real_and_dense(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_shape(parameter: Tensor) -> tuple[int, ...]:
    return (*parameter.shape, 2) if parameter.is_complex() else tuple(parameter.shape)


def store(parameter: Tensor, real: Tensor) -> None:
    """Like `Tensor.backward`, adds to a gradient that is there, and keeps the strides."""
    gradient = torch.view_as_complex(real) if parameter.is_complex() else real
    if (gradient.device, gradient.dtype) != (parameter.device, parameter.dtype):
        gradient = gradient.to(parameter.device, parameter.dtype)
    if parameter.grad is not None:
        # `SparseAdam` leaves a sparse gradient behind.
        parameter.grad = parameter.grad.to_dense().add_(gradient)
    elif gradient.stride() == parameter.stride():
        parameter.grad = gradient
    else:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)


def check_for_hooks(parameters: list[Tensor]) -> None:
    if any(parameter._post_accumulate_grad_hooks for parameter in parameters):
        raise ValueError(
            "a parameter has a post-accumulate hook, which would never see the summed gradient; "
            "do its work after `Replicas.backward`, or below the loop over the micro-batches"
        )
    if any(parameter._backward_hooks for parameter in parameters):
        messages.note(
            "a parameter's hook sees each micro-batch's summed gradient, and not the mean"
        )
