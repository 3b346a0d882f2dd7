"""Finds sums and counters in the functions that a training loop calls, which podrun cannot join."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from numbers import Number
from types import FrameType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset

from podrun._exact.script_code import Updates, class_of, held_objects, is_of_script, updates_of
from podrun._exact.variables import Variables
from podrun.torch._loop_guard import variables_of
from podrun.torch._reachable import MAX_FOLLOWED_LEN


def carried_by_calls(loop: FrameType, joined: Collection[object]) -> dict[tuple[int, str], object]:
    """Returns comparable states of what the script's code changes from its old value.

    It leaves out the attributes of the objects in `joined`.
    """
    named = variables_of(loop)
    variables = Variables([SimpleNamespace(**named)])
    scopes: list[tuple[Mapping[str, Any], Updates]] = [(variables, variables.updates)]
    for one in _objects(named):
        if not any(one is other for other in joined):
            updates = updates_of(class_of(one))
            scopes.append((updates.defaults | vars(one), updates))
    return {
        (at, key.rpartition(".")[2]): _state(entries[key])
        for at, (entries, updates) in enumerate(scopes)
        for key in _from_old_values(updates) & entries.keys()
    }


def _from_old_values(updates: Updates) -> set[str]:
    return updates.added | updates.appended | updates.extremes | updates.others | updates.carried


def _objects(named: Mapping[str, Any]) -> Iterator[object]:
    """A loader reads ahead, so a data set changes in any turn."""
    first = [one for _, one in held_objects("", dict(enumerate(named.values())))]
    held = [inner for one in first for _, inner in held_objects("", vars(one))]
    models = (one for one in [*named.values(), *held] if isinstance(one, nn.Module))
    found = {id(one): one for one in (*first, *held, *(it for m in models for it in m.modules()))}
    return (it for it in found.values() if is_of_script(type(it)) and not isinstance(it, Dataset))


def _state(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if isinstance(value, tuple):
        return [*map(_state, value[:MAX_FOLLOWED_LEN])]
    if isinstance(value, dict) and len(value) <= MAX_FOLLOWED_LEN:
        return [*map(_state, value.values())]
    if isinstance(value, deque):
        return len(value), id(value[-1]) if value else None
    if isinstance(value, list | dict):
        return len(value)
    return repr(value) if isinstance(value, Number) else None
