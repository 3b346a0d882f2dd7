"""Gives a loop's log the step's mean of the numbers beside its loss, such as that one's terms."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from podrun._exact.changes import is_real_number
from podrun.accelerate._sums import Place, of_all_micro_batches
from podrun.accelerate._turns import TrainingTurn
from podrun.torch._input_copies import copied


class Logged:
    """One step's. Make it on all instances or on none."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._values = device, dict[int, dict[str, Any]]()

    def take(self, turn: TrainingTurn, places: Mapping[str, Place]) -> None:
        """Call it after the backward pass."""
        if turn.is_real:
            own = {name: place.get() for name, place in places.items()}
            numbers = {name: _detached(one) for name, one in own.items() if _is_number(one)}
            self._values[turn.micro_batch.index] = numbers
        if turn.is_last:
            found = of_all_micro_batches(self._values, self._device)
            for name, place in places.items():
                if all(name in one for one in found) and place.get() is not turn.loss:
                    mean = _mean([one[name] for one in found])
                    turn.before_log.append(functools.partial(place.set, mean))


def _is_number(value: object) -> bool:
    if type(value) is dict:
        return all(map(_is_number, value.values()))
    return is_real_number(value)


def _detached(value: Any) -> Any:
    if type(value) is dict:
        return {key: _detached(one) for key, one in value.items()}
    return copied(value.detach()) if isinstance(value, Tensor) else value


def _mean(values: list[Any]) -> Any:
    if type(values[0]) is dict:
        keys = dict.fromkeys(key for one in values for key in one)
        return {key: _mean([one[key] for one in values if key in one]) for key in keys}
    return functools.reduce(operator.add, values) / len(values)
