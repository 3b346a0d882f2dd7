"""Takes one micro-batch's gradients, and stores a step's in the parameters."""

import weakref
from contextlib import nullcontext
from typing import TypeAlias

import torch
from torch import Tensor, nn

from podrun._training import notes
from podrun._training.tally import Outcome
from podrun.torch import _sparse
from podrun.torch._outlets import Outlets

Gradients: TypeAlias = dict[int, Tensor | None]
"""By entry in the sums, and without those that have left through an outlet."""
managed_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def loss_of(outcome: Outcome) -> Tensor | None:
    """None for a micro-batch in which nothing counts."""
    loss = outcome.loss
    if isinstance(loss, Tensor) and loss.requires_grad:
        return loss
    if outcome.weight == 0:
        return None
    raise ValueError(
        "the loss depends on no parameter that is trained; return it as the model computed it, "
        "without `item`, `detach` or `no_grad`"
    )


def differentiate(
    outcome: Outcome,
    parameters: list[Tensor],
    others: list[Tensor],
    scale: Tensor,
    outlets: Outlets,
    micro_batch: int,
) -> tuple[Gradients, list[bool]]:
    """Real, dense gradients, and whether each of `others` has one.

    `.grad` is left alone, since the replicas share the parameters.
    """
    loss, is_empty = outcome.loss, bool(outcome.weight == 0)
    with torch.autocast(loss.device.type, enabled=False):
        scaled = loss.to(torch.promote_types(loss.dtype, scale.dtype)) * scale.to(loss.device)
        with (
            nullcontext(set[int]()) if is_empty else outlets.draining(scaled, micro_batch) as taken
        ):
            found = torch.autograd.grad(scaled, [*parameters, *others], allow_unused=True)
    gradients: Gradients = {}
    for entry, parameter, gradient in zip(outlets.entries, parameters, found, strict=False):
        if entry in taken:
            continue
        if gradient is None:
            gradients[entry] = None
        else:
            if gradient.is_sparse:
                _sparse.note_rows(parameter, gradient)
            dense = _real_and_dense(gradient)
            # A mean of nothing, times its count of 0, is NaN.
            gradients[entry] = dense.masked_fill(dense.isnan(), 0) if is_empty else dense
    return gradients, [one is not None for one in found[len(parameters) :]]


def _real_and_dense(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_len(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def store(parameter: Tensor, flat: Tensor) -> None:
    """Like `Tensor.backward`, adds to a gradient that is there, and keeps the strides."""
    if parameter.is_complex():
        flat = torch.view_as_complex(flat.view(-1, 2))
    gradient = flat.view(parameter.shape).to(parameter.device, parameter.dtype)
    if parameter.grad is not None:
        # `SparseAdam` leaves a sparse one.
        parameter.grad = parameter.grad.to_dense().add_(gradient)
    elif gradient.stride() == parameter.stride():
        parameter.grad = gradient
    else:
        parameter.grad = torch.empty_like(parameter).copy_(gradient)


def check_for_hooks(parameters: list[Tensor]) -> None:
    if any(parameter._post_accumulate_grad_hooks for parameter in parameters):
        raise ValueError(
            "a parameter has a post-accumulate hook, which would never run; "
            "do its work after `Replicas.backward`"
        )
    if any(parameter._backward_hooks for parameter in parameters):
        notes.note("a parameter's hook sees each micro-batch's summed gradient, and not the mean")
