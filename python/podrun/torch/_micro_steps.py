"""What is computed for one micro-batch, in training and in evaluation."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map

from podrun._training.tally import Outcome, parse
from podrun.torch import _devices, _gradients
from podrun.torch._budget import Budget
from podrun.torch._model import Replica
from podrun.torch._outlets import Outlets
from podrun.torch._pieces import Pieces
from podrun.torch._recomputation import Recomputation, storages_of
from podrun.torch._runner import Task
from podrun.torch._statistics import Statistics


def call(function: Callable[..., object], replica: Replica, data: Any) -> Outcome:
    def move(leaf: Any) -> Any:
        return leaf.to(replica.device) if hasattr(leaf, "to") else leaf

    is_on_device = replica.device.type in _devices.TRANSPORTS
    return parse(function(replica.model, tree_map(move, data) if is_on_device else data))


def call_on_copy(function: Callable[..., object], replica: Replica, data: Any) -> Outcome:
    """For data that will be used again: the function may change it in place."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

    return call(function, replica, tree_map(copied, data))


def evaluate(function: Callable[..., object], task: Task, pieces: Pieces | None) -> list[Outcome]:
    parts = pieces.of(task.micro_batch) if pieces else [task.micro_batch.data]
    if len(parts) == 1:
        return [call(function, task.replica, parts[0])]
    try:
        outcomes = [call(function, task.replica, data) for data in parts]
    except Exception as error:
        error.add_note(f"podrun: the micro-batch was in {len(parts)} pieces, to fit the memory")
        raise
    # A mean times its count is NaN where nothing counts, which is far likelier in a piece.
    return [one for one in outcomes if one.weight != 0 or all(x == x for x in one.sums.values())]


def train(
    function: Callable[..., object],
    task: Task,
    statistics: Statistics,
    scale: Tensor,
    budget: Budget | None,
    outlets: Outlets,
    is_first: bool,
) -> tuple[Outcome, _gradients.Gradients]:
    """The function's outcome, and the gradients of its loss."""
    replica, data = task.replica, task.micro_batch.data

    @contextmanager
    def afresh() -> Iterator[None]:
        with statistics.rewound(replica.statistics), task.afresh():
            yield

    recomputation = budget and Recomputation(
        lambda: call_on_copy(function, replica, data), afresh, budget, storages_of(replica.model)
    )
    outcome = recomputation.forward() if recomputation else call(function, replica, data)
    if (loss := _gradients.loss_of(outcome)) is None:
        return outcome, dict.fromkeys(outlets.entries)
    if is_first:
        _gradients.warn_of_strangers(loss, replica.parameters)
    gradients = _gradients.differentiate(
        loss, replica.parameters, scale, outlets, task.micro_batch.index
    )
    if recomputation:
        recomputation.finish()
    return outcome, gradients
