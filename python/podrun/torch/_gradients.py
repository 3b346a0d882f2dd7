"""Takes one micro-batch's gradients, and stores a step's in the parameters."""

import weakref
from typing import TypeAlias

import torch
from torch import Tensor, nn

from podrun._training import notes
from podrun._training.tally import Outcome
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
    loss: Tensor, parameters: list[Tensor], scale: Tensor, outlets: Outlets, micro_batch: int
) -> Gradients:
    """Real, dense gradients. `.grad` is left alone, since the replicas share the parameters."""
    with torch.autocast(loss.device.type, enabled=False):
        scaled = loss.to(torch.promote_types(loss.dtype, scale.dtype)) * scale.to(loss.device)
        with outlets.draining(scaled, micro_batch) as taken:
            gradients = torch.autograd.grad(scaled, parameters, allow_unused=True)
    return {
        entry: None if gradient is None else _real_and_dense(gradient)
        for entry, gradient in zip(outlets.entries, gradients, strict=True)
        if entry not in taken
    }


def _real_and_dense(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def real_len(parameter: Tensor) -> int:
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def store(parameter: Tensor, flat: Tensor) -> None:
    """Like `Tensor.backward`, adds to a gradient that is there, and keeps the strides."""
    if parameter.is_complex():
        flat = torch.view_as_complex(flat.view(-1, 2))
    gradient = flat.view(parameter.shape).to(parameter.dtype)
    if parameter.grad is not None:
        parameter.grad.add_(gradient)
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


def warn_of_strangers(loss: Tensor, parameters: list[Tensor]) -> None:
    """Finds what requires a gradient, and belongs to no model of any `Replicas`."""
    known = {id(one) for model in managed_models for one in model.parameters()}
    known.update(map(id, parameters))
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
            notes.warn(
                f"the loss depends on a parameter of shape {list(leaf.shape)} outside the model, "
                "which gets no gradient; add it to the model, or set requires_grad to False"
            )
            return
