"""The `Accelerator`'s collectives inside a loop, whose turns follow the layout."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import podrun
from podrun._data import comparison
from podrun._patches import accelerate as patches
from podrun._patches import wrap
from podrun._patches.torch import tree_leaves
from podrun._training import consistency, messages
from podrun.accelerate._script import Script


def install(script: Script) -> None:
    wrappers: dict[str, Callable[..., Any]] = {
        "gather": _gather,
        "gather_for_metrics": _gather_for_metrics,
        "reduce": _reduce,
        "pad_across_processes": _outside_evaluation,
    }
    wrappers |= dict.fromkeys(
        ("check_trigger", "unscale_gradients", "wait_for_everyone"), _after_step
    )
    for name, wrapper in wrappers.items():
        wrap(script.accelerator, name, functools.partial(wrapper, script))


def _after_step(script: Script, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
    return False if script.is_in_step else original(*given, **options)


def _outside_evaluation(
    script: Script, original: Callable[..., Any], tensor: Any, *given: Any, **options: Any
) -> Any:
    """In a training's turn, the script gets its own micro-batch's values, as on one process."""
    is_whole = script.has_whole_sums and _is_same_on_all(script, tensor)
    script.was_gather_alone = is_whole or (script.turn is not None and not script.evaluated)
    if is_whole:
        with patches.one_process():
            return original(tensor, *given, **options)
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
    messages.note("inside a training loop, a gather has only this instance's micro-batch")
    with patches.one_process():
        return original(tensor, *given, **options)


def _is_same_on_all(script: Script, tensors: Any) -> bool:
    """Other values, such as a training's loss, must still be combined."""
    return bool(script.evaluated) or consistency.all_equal(script.job, comparison.digest(tensors))


def _reduce(script: Script, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
    if script.evaluated and not script.evaluated[-1].is_alone:
        raise podrun.Error(
            "`accelerator.reduce` in an evaluation loop would combine as many batches as there "
            "are instances; use `gather_for_metrics`, and reduce what that returns"
        )
    return _outside_evaluation(script, original, *given, **options)


def _gather(script: Script, original: Callable[[Any], Any], tensor: Any) -> Any:
    if script.evaluated:
        return script.evaluated[-1].gather(tensor)
    return _outside_evaluation(script, original, tensor)


def _gather_for_metrics(
    script: Script, original: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    if not script.evaluated:
        return _outside_evaluation(script, original, input_data, use_gather_object)
    if use_gather_object or not all(isinstance(one, Tensor) for one in tree_leaves(input_data)):
        return script.evaluated[-1].gather_objects(input_data)
    return script.evaluated[-1].gather(input_data, is_trimmed=True)
