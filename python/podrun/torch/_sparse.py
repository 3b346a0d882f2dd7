"""Gives `SparseAdam` the sparse gradients that it needs. All other optimizers get dense ones."""

import functools
import threading

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from podrun import _native, _recovery

# `SparseAdam` also moves a row that was looked up and has a gradient of zero.
_rows_used = WeakTensorKeyDictionary()
_lock = threading.Lock()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)


def note_rows(parameter: Tensor, gradient: Tensor) -> None:
    """Remembers which rows a micro-batch's sparse gradient has. Any thread may call it."""
    # Each instance knows only its own rows, until the optimizer's step.
    _recovery.forbid_in_place("the model has sparse gradients")
    with _lock:
        if parameter not in _rows_used:
            _rows_used[parameter] = torch.zeros(len(parameter), dtype=torch.bool, device="cpu")
        _rows_used[parameter][gradient._indices()[0].cpu()] = True


def forget_cleared() -> None:
    for parameter in [one for one in _rows_used.keys() if one.grad is None]:  # noqa: SIM118
        del _rows_used[parameter]


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not isinstance(optimizer, torch.optim.SparseAdam):
        return
    for parameter in (one for group in optimizer.param_groups for one in group["params"]):
        if (gradient := parameter.grad) is None or gradient.layout != torch.strided:
            continue
        is_used = gradient.reshape(len(gradient), -1).ne(0).any(1).cpu()
        is_used |= _rows_used.pop(parameter, False)
        if _recovery.state.purpose != "whole":
            _recovery.end("the dead instance's rows of a sparse gradient are lost")
        rows = _native.members().all_reduce(is_used, "max").nonzero().T.to(gradient.device)
        parameter.grad = torch.sparse_coo_tensor(
            rows, gradient[rows[0]], gradient.shape, is_coalesced=True, check_invariants=False
        )
