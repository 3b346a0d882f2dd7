"""The `Accelerator`'s collectives inside a loop, whose turns follow the layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import podrun
from podrun._data import comparison
from podrun._exact.loop_code import arguments_at, places_in
from podrun._exact.second_sums import words_of_statement
from podrun._patches import accelerate as patches
from podrun._patches import wrap
from podrun._patches.cpython import caller_outside
from podrun._patches.torch import tree_leaves, tree_map_only
from podrun._training import consistency
from podrun.accelerate._combined import is_mean
from podrun.accelerate._script import Script


def install(script: Script) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "gather": _gather,
        "gather_for_metrics": _gather_for_metrics,
        "reduce": _reduce,
        "pad_across_processes": _outside_evaluation,
        "set_trigger": _set_trigger,
        "check_trigger": _check_trigger,
        "unscale_gradients": _after_step,
        "wait_for_everyone": _after_step,
    }
    for name, wrapper in wrappers.items():
        wrap(script.accelerator, name, functools.partial(wrapper, script))


def _after_step(script: Script, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
    return False if script.is_in_step else original(*given, **options)


def _set_trigger(script: Script, original: Callable[[], None]) -> None:
    if not (script.sets_trigger and script.turn and not script.turn.is_real):
        original()


def _check_trigger(script: Script, _: object) -> bool:
    if script.is_in_step:
        return False
    if script.turn and script.sets_trigger:
        script.turn.count_down()
    flag, script.accelerator.flag_tensor = script.accelerator.flag_tensor, None
    return consistency.any_true(script.job, bool(flag))


def _outside_evaluation(
    script: Script, original: Callable[..., Any], tensor: Any, *given: Any, **options: Any
) -> Any:
    """In a training's turn, each of the script's processes seems to have this micro-batch.

    So a sum of gathered values, which gets the mean over the micro-batches, is that of all.
    """
    if copies := _copies_of_whole(script, tensor):
        script.copies = copies
        with patches.one_process():
            return original(tensor, *given, **options)
    script.copies = None
    if script.turn is None or script.evaluated:
        return original(tensor, *given, **options)
    # A loss that is gathered for a log has a graph, and no axis but for its copies.
    leaves = [one for one in tree_leaves(tensor) if isinstance(one, Tensor)]
    if not script.turn.is_done and not all(one.grad_fn and one.ndim < 2 for one in leaves):
        raise podrun.Error(
            "the script gathers from other processes before its backward pass, and would get "
            "what the layout puts beside its micro-batch; gather after `backward`, or for a "
            "loss over the whole batch see podrun.torch's `batch_loss`"
        )
    script.copies = 1 if script.keeps_gathered else script.num_processes
    with patches.one_process():
        return original(tensor, *given, **options)


def _copies_of_whole(script: Script, tensors: Any) -> int | None:
    """For a sum that podrun has joined, returns how many of the script's processes hold it."""
    caller = caller_outside("podrun.", "accelerate.")
    is_named = script.is_joined(caller, *arguments_at(caller)) and not script.evaluated
    given = (one for one in arguments_at(caller) if is_named and not is_mean(one))
    is_whole = not script.wholes.isdisjoint(places_in(*given))
    if is_whole and "num_processes" not in words_of_statement(caller):
        return 1
    is_of_training = is_named or bool(script.joined and not (script.has_whole_sums or script.turn))
    if script.evaluated or script.turn:
        is_whole = is_named or script.has_whole_sums
    else:
        # Other values, such as a sum that only some turns add to, must still be combined.
        may_be_whole = is_of_training or script.has_whole_sums
        is_whole = may_be_whole and consistency.all_equal(script.job, comparison.digest(tensors))
    return (script.num_processes if is_of_training else 1) if is_whole else None


def _gathered(script: Script, original: Callable[..., Any], *given: Any) -> Any:
    # `gather_for_metrics` calls `gather`.
    if patches.is_one_process:
        return original(*given)
    found, copies = _outside_evaluation(script, original, *given), script.copies or 1
    if copies == 1:
        return found
    return tree_map_only(Tensor, lambda one: torch.cat([torch.atleast_1d(one)] * copies), found)


def _reduce(
    script: Script,
    original: Callable[..., Any],
    tensor: Any,
    reduction: str = "sum",
    scale: float = 1.0,
) -> Any:
    if script.evaluated and not script.evaluated[-1].is_alone:
        raise podrun.Error(
            "`accelerator.reduce` in an evaluation loop would combine as many batches as there "
            "are instances; use `gather_for_metrics`, and reduce what that returns"
        )
    found = _outside_evaluation(script, original, tensor, reduction, scale)
    copies = (script.copies or 1) if reduction == "sum" else 1
    return tree_map_only(Tensor, lambda one: one * copies, found) if copies > 1 else found


def _gather(script: Script, original: Callable[[Any], Any], tensor: Any) -> Any:
    if script.evaluated:
        return script.evaluated[-1].gather(tensor)
    return _gathered(script, original, tensor)


def _gather_for_metrics(
    script: Script, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    if not script.evaluated:
        return _gathered(script, original, input_data, use_gather_object)
    if use_gather_object or not all(isinstance(one, Tensor) for one in tree_leaves(input_data)):
        return script.evaluated[-1].gather_objects(input_data)
    return script.evaluated[-1].gather(input_data, is_trimmed=True)
