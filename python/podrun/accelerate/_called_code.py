"""Finds sums and counters in the functions that a training loop calls, which podrun cannot join."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from numbers import Number
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from podrun._exact.held import fields_of, held_objects, is_own
from podrun._exact.loop_code import stored_in_loop
from podrun._exact.script_code import Updates, class_of, updates_of
from podrun._exact.variables import Variables
from podrun._patches.torch import has_forward_hook
from podrun._values import checksums, kinds
from podrun.torch._loop_guard import variables_of
from podrun.torch._reachable import MAX_FOLLOWED_LEN


class Key(NamedTuple):
    scope: int
    name: str
    is_of_first_batch: bool = False


def carried_by_calls(
    loop: FrameType, joined: Collection[object], has_lengths: bool
) -> dict[Key, object]:
    """Returns comparable states of what the script's code changes from its old value, or keeps.

    It leaves out the objects in `joined`. With `has_lengths` it measures the loop's containers too,
    which a first step may fill once.
    """
    named = variables_of(loop)
    models = [one for one in named.values() if isinstance(one, nn.Module)]
    variables = Variables([SimpleNamespace(**named), *models])
    scopes: list[tuple[Mapping[str, Any], Updates]] = [(variables, variables.updates)]
    completed, assigned = variables.unnamed.completed, stored_in_loop(loop)
    own = {name: one for name, one in named.items() if isinstance(one, dict | list | set | deque)}
    own = {name: one for name, one in own.items() if name not in assigned}
    scopes.append((own, completed(Updates(), own)))
    for one in _objects(named):
        if not any(one is other for other in joined):
            updates = updates_of(class_of(one))
            entries = {**updates.defaults, **fields_of(one), **getattr(one, "_buffers", {})}
            scopes.append((entries, completed(updates, entries)))
    hooked = (it for one in models for it in one.modules() if has_forward_hook(it))
    scopes += [(vars(one), variables.unnamed.of_others) for one in hooked]
    lengths = {Key(-1, name): _lengths(one) for name, one in own.items() if has_lengths}
    return lengths | {
        Key(at, key.rpartition(".")[2], key in updates.once): _state(entries.get(key))
        for at, (entries, updates) in enumerate(scopes)
        for key in _from_old_values(updates, entries) | updates.once
    }


def _lengths(container: Any) -> object:
    items = container.values() if isinstance(container, dict) else container
    inner = items if len(container) <= MAX_FOLLOWED_LEN else ()
    return len(container), [len(one) for one in inner if isinstance(one, dict | list | set)]


def _from_old_values(updates: Updates, entries: Mapping[str, Any]) -> set[str]:
    """An item that is assigned in a dictionary is usually needed in that turn only."""
    tables = {key for key in updates.written if kinds.is_array(entries.get(key))}
    ways = updates.appended, updates.extremes, updates.others, updates.carried, tables
    return updates.added | (updates.heaps.union(*ways) & entries.keys())


def _objects(named: Mapping[str, Any]) -> Iterator[object]:
    """A loader reads ahead, so a data set changes in any turn."""
    held = [one for _, one in held_objects("", dict(enumerate(named.values())))]
    models = (one for one in [*named.values(), *held] if isinstance(one, nn.Module))
    found = {id(one): one for one in (*held, *(it for m in models for it in m.modules()))}
    return (it for it in found.values() if is_own(it) and not isinstance(it, Dataset))


def _state(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):
        return checksums.of_rows(np.atleast_1d(value))
    if isinstance(value, tuple | list) and len(value) <= MAX_FOLLOWED_LEN:
        return [*map(_state, value)]
    if isinstance(value, dict) and len(value) <= MAX_FOLLOWED_LEN:
        return [*map(_state, value.values())]
    if isinstance(value, deque):
        return len(value), id(value[-1]) if value else None
    if isinstance(value, tuple | list | dict | set | str):
        return len(value)
    return repr(value) if isinstance(value, Number) else None
