"""Finds the trained tensors that the loss depends on, and that no `Replicas` has in its model."""

import gc

import torch
from torch import Tensor, nn

import podrun
from podrun.torch import _gradients, _model_sync
from podrun.torch._reachable import Reachable


class UnmanagedParameters:
    """Those of one function. Once one has had a gradient, it is summed with the model's."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def split(self, reachable: Reachable) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns those that have had a gradient, and by name the others that may get one."""
        leaves = unmanaged(reachable)
        known = [leaves.pop(name) for name in sorted(self._names & leaves.keys())]
        return known, leaves

    def adopt(self, job: podrun.Job, reachable: Reachable, names: set[str]) -> None:
        """Sums `names` from now on, and broadcasts them from instance 0. This is collective."""
        if missing := sorted(names - reachable.leaves.keys()):
            raise podrun.MismatchError(
                f"the loss of another instance depends on {missing[0]}, which this one does not "
                "have; build the same model and function on all instances"
            )
        self._names |= names
        _model_sync.broadcast_unsaved(job, [reachable.leaves[name] for name in sorted(names)])


def unmanaged(reachable: Reachable) -> dict[str, Tensor]:
    managed = _managed() if reachable.leaves else set()
    return {name: one for name, one in sorted(reachable.leaves.items()) if id(one) not in managed}


def _managed() -> set[int]:
    return {id(one) for model in _gradients.managed_models for one in model.parameters()}


def check_for_unreached(loss: Tensor, reached: list[Tensor]) -> None:
    """Refuses a parameter hidden in a library's object: it has no name that all instances know."""
    leaves = {id(one): one for one in _leaves(loss) if isinstance(one, nn.Parameter)}
    for identity in (*map(id, reached), *_managed()):
        leaves.pop(identity, None)
    if not leaves:
        return
    optimizers = [one for one in gc.get_objects() if issubclass(type(one), torch.optim.Optimizer)]
    groups = [group for one in optimizers for group in getattr(one, "param_groups", ())]
    for parameter in (one for group in groups for one in group["params"] if id(one) in leaves):
        raise NotImplementedError(
            f"the loss depends on a trained parameter of shape {list(parameter.shape)}, which is "
            "neither in the model nor in a variable that the function names, so it would get no "
            "gradient; make it an attribute of the model"
        )


def _leaves(loss: Tensor) -> list[Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
