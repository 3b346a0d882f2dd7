"""Shares what micro-batches collect in a script's attributes and variables, such as its outputs.

Each micro-batch starts from the values before its step. Afterwards every instance applies the
changes of all, in order, and so holds what one process would.
"""

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from numbers import Number
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import podrun
from podrun._exact import meters
from podrun._exact.script_code import Updates, class_of, held_objects, is_of_script, updates_of
from podrun._exact.variables import Variables
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun._training import messages
from podrun._values.encoding import NAMESPACES
from podrun.torch._packing import packed, unpacked
from podrun.torch._reachable import GENERATORS, is_iterator
from podrun.torch._user_generators import UserGenerators

# In a larger dictionary, only new keys are noticed.
_MAX_LEN = 64
_MAX_DEPTH = 2
# Larger tensors that a micro-batch assigns are taken for its scratch space, but for the first.
_MAX_NUMEL = 4096
_VARIABLES = "variables"


class Change(NamedTuple):
    path: tuple[Any, ...]
    """The owner's name, its attribute, and the keys below that."""
    kind: Literal["extend", "join", "add", "count", "set", "update", "draw"]
    value: Any


class Collected:
    def __init__(self, owners: Mapping[str, object], device: torch.device) -> None:
        self._device, self._owners = device, owners
        self.has_joined = False
        """Whether micro-batches have added to anything."""
        self._submodules: dict[str, object] = {}
        self._rescaling: list[torch.nn.Module] = []
        """Dynamic RoPE keeps the scale of the longest sequence that its instance has seen."""
        for name, owner in owners.items():
            model = owner if isinstance(owner, torch.nn.Module) else vars(owner).get("model")
            for path, one in model.named_modules() if isinstance(model, torch.nn.Module) else ():
                if "dynamic" in str(vars(one).get("rope_type")):
                    self._rescaling.append(one)
                if one is not owner and (one is model or is_of_script(type(one))):
                    self._submodules[f"{name}'s model.{path}"] = one
        self._variables = Variables([*owners.values(), *self._submodules.values()])

    def _parts(self) -> tuple[dict[str, "_Scope"], dict[str, Any]]:
        """Returns the scopes and the meters. Scripts often make a new meter for each epoch."""
        scopes, found = {}, {}
        helpers = {path: (one, set[str]()) for path, one in self._submodules.items()}
        for name, owner in self._owners.items():
            scopes[name] = _Scope(vars(owner), updates_of(class_of(owner)), True)
        scopes[_VARIABLES] = _Scope(self._variables, self._variables.updates, True)
        seen = {*map(id, self._owners.values())}
        for name, (entries, updates, _) in scopes.items():
            for path, one in held_objects(name, entries):
                if id(one) not in seen and not isinstance(one, torch.nn.Module):
                    seen.add(id(one))
                    if meters.is_meter(one, updates_of(class_of(one)).added):
                        found[path] = one
                    elif is_of_script(type(one)) or type(one) in NAMESPACES:
                        helpers[path] = one, updates.inside
        for name, owner in self._owners.items():
            if isinstance(owner, torch.nn.Module):
                scopes[f"{name}'s buffers"] = scopes[name]._replace(entries=owner._buffers)
                for path, one in owner._modules.items():
                    if is_of_script(type(one)):
                        helpers[f"{name}'s model.{path}"] = one, scopes[name].updates.inside
        for path, (one, added) in helpers.items():
            own = updates_of(class_of(one))
            scopes[path] = _Scope(vars(one), replace(own, added=own.added | added), False)
        return scopes, found

    @contextmanager
    def isolated(self, changes: list[Change], seed: int) -> Iterator[None]:
        """Wraps a micro-batch. It undoes that one's changes, and adds them to `changes`."""
        (scopes, found), calls = self._parts(), defaultdict[str, list[meters.Call]](list)
        watches = [_watch((name,), *scope) for name, scope in scopes.items()]
        generators = UserGenerators(known := _generators(scopes))
        with ExitStack() as stack:
            stack.enter_context(generators.preserved())
            generators.seed(seed)
            stack.enter_context(_without_iterators(scopes))
            for table in (it for one in self._rescaling for it in (vars(one), one._buffers)):
                stack.callback(_put_back, table, dict(table))
            for name, meter in found.items():
                stack.enter_context(meters.recorded(meter, calls[name]))
            yield
            own = [Change((name,), "draw", first) for name, first in generators.drawn().items()]
        for name in _generators(scopes).keys() - known.keys():
            messages.not_repeatable(
                f"each instance makes the generator {name} in its first micro-batch, so the "
                "result depends on the layout; make it before the training starts"
            )
        own += [one for watch in watches for one in watch()]
        own += [Change((name,), "update", call) for name in calls for call in calls[name]]
        changes += [one._replace(value=packed(one.value)) for one in own]

    def apply(self, changes: Iterable[Change]) -> None:
        scopes, found = self._parts()
        drawn = []
        for (owner, *keys), kind, value in changes:
            value = unpacked(value, self._device)
            self.has_joined |= kind not in ("draw", "set")
            if kind == "draw":
                drawn.append((owner, value))
            elif kind == "update":
                found[owner].update(*value[0], **value[1])
            else:
                entries = functools.reduce(operator.getitem, keys[:-1], scopes[owner].entries)
                _apply(entries, keys[-1], kind, value)
        if drawn:
            UserGenerators(_generators(scopes)).check_alike(drawn)


def _name(scope: str, key: str) -> str:
    return key if scope == _VARIABLES else f"{scope}.{key}"


def _generators(scopes: Mapping[str, "_Scope"]) -> dict[str, Any]:
    return {
        _name(name, key): one
        for name, scope in scopes.items()
        for key, one in scope.entries.items()
        if type(one) in GENERATORS
    }


@contextmanager
def _without_iterators(scopes: Mapping[str, "_Scope"]) -> Iterator[None]:
    """Refuses to take an item from one, since each instance would take the same items."""
    taken: list[str] = []

    def refusing(name: str) -> Iterator[None]:
        taken.append(name)
        yield from ()

    swaps = [
        (scope.entries, key, one, refusing(_name(name, key)))
        for name, scope in scopes.items()
        for key, one in scope.entries.items()
        if is_iterator(one)
    ]
    for entries, key, _, stand_in in swaps:
        entries[key] = stand_in
    try:
        yield
    finally:
        for entries, key, iterator, stand_in in swaps:
            if entries.get(key) is stand_in:
                entries[key] = iterator
        if taken:
            raise podrun.Error(
                f"a micro-batch takes an item from `{taken[0]}`, of which each instance has its "
                "own, so the result would follow the layout; put those items into the data set, "
                "as by torch.utils.data.StackDataset"
            ) from None


def _put_back(table: dict[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)


def _apply(entries: MutableMapping[Any, Any], key: Any, kind: str, value: Any) -> None:
    if kind == "extend" and key in entries:
        entries[key].extend(value)
    elif kind == "join":
        entries[key] |= value
    elif kind == "count":
        default, new = value
        entries[key] = entries.get(key, default) + (new - default)
    else:
        entries[key] = entries[key] + value if kind == "add" and key in entries else value


class _Scope(NamedTuple):
    entries: MutableMapping[str, Any]
    updates: Updates
    shares_assignments: bool
    """Below the owners, an assignment is usually part of a cache, which each instance fills."""


def _watch(
    path: tuple[Any, ...], entries: Any, updates: Updates, shares_assignments: bool
) -> Callable[[], Iterator[Change]]:
    """Returns a function that yields the changes since now, and undoes them."""
    is_top, size = len(path) == 1, len(entries)
    if is_top:
        held = {key: one for key, one in entries.items() if key not in BUILT_IN_ATTRIBUTES}
    else:
        held = dict(entries) if size <= _MAX_LEN else {}
    ends = {key: (len(one), one[-1:]) for key, one in held.items() if type(one) is list}
    sets = {key: one.copy() for key, one in held.items() if type(one) is set and shares_assignments}
    inner = [key for key, one in held.items() if isinstance(one, dict) and len(path) <= _MAX_DEPTH]
    below = [_watch((*path, key), held[key], updates, shares_assignments) for key in inner]

    def attribute(key: Any) -> Any:
        return key if is_top else path[1]

    # A `+=` works in place on these. A copy of a weight would get no gradient.
    copies = {
        key: one.detach().clone() if isinstance(one, Tensor) else copy.copy(one)
        for key, one in (held.items() if updates.added else ())
        if attribute(key) in updates.added
        and isinstance(one, Tensor | np.ndarray)
        and not isinstance(one, torch.nn.Parameter)
    }
    for key, one in copies.items():
        entries[key] = one

    def is_shared(new: object, is_added: bool) -> bool:
        """Whether a new entry is a result."""
        if is_top:
            return shares_assignments and _is_plain(new, is_first=True)
        return shares_assignments or is_added or type(new) is list

    def changes() -> Iterator[Change]:
        if is_top:
            new_keys = [key for key in entries if not (key in held or key in BUILT_IN_ATTRIBUTES)]
        else:
            new_keys = [*islice(reversed(entries), max(len(entries) - size, 0))][::-1]
        for key in new_keys:
            is_added, new = attribute(key) in updates.added, entries[key]
            if is_top and key in updates.defaults:
                del entries[key]
                yield Change((*path, key), "count", (updates.defaults[key], new))
            elif is_shared(new, is_added):
                del entries[key]
                yield Change((*path, key), "extend" if type(new) is list else _kind(is_added), new)
        for key, before in sets.items():
            if members := held[key] - before:
                held[key] -= members
                yield Change((*path, key), "join", members)
        for key, old in held.items():
            if (new := entries.get(key, old)) is old:
                length, last = ends.get(key, (0, None))
                is_longer = last is not None and len(old) > length
                if is_longer and (not last or old[length - 1] is last[0]):
                    yield Change((*path, key), "extend", old[length:])
                    del old[length:]
                continue
            if key in copies and new is copies[key] and (new == old).all():
                entries[key] = old
                continue
            is_state = old is not None if shares_assignments else isinstance(old, float)
            if attribute(key) in updates.others and is_state:
                name = attribute(key) if path[0] == _VARIABLES else f"self.{attribute(key)}"
                raise podrun.Error(
                    f"each micro-batch computes `{name}` from its old value, which would follow "
                    "the layout; use `+=` for a sum, append to a list, or update it between steps"
                )
            is_added = attribute(key) in updates.added and isinstance(
                old, Number | Tensor | np.ndarray
            )
            if is_added or (shares_assignments and _is_plain(new, is_first=old is None)):
                entries[key] = old
                yield Change((*path, key), _kind(is_added), new - old if is_added else new)
        for watch in below:
            yield from watch()

    return changes


def _kind(is_added: bool) -> Literal["add", "set"]:
    return "add" if is_added else "set"


def _is_plain(value: object, is_first: bool) -> bool:
    """A tensor with a graph is scratch space at any size, and a key may be an `id`."""
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return False
    leaves = tree_leaves(value)
    tensors = [one for one in leaves if isinstance(one, Tensor)]
    is_small = is_first or sum(map(Tensor.numel, tensors)) <= _MAX_NUMEL
    is_data = bool(leaves) and all(isinstance(one, Number | str | Tensor) for one in leaves)
    return is_data and is_small and not any(one.requires_grad for one in tensors)
