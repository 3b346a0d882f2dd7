"""Shares what micro-batches collect in the attributes of a script's objects, such as its outputs.

Each micro-batch starts from the values before its step. Afterwards every instance applies the
changes of all, in order, and so holds what one process would.
"""

import copy
import dis
import functools
import inspect
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from numbers import Number
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

import podrun
from podrun._exact import meters
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun.torch._packing import packed, unpacked

# In a larger dictionary, only new keys are noticed.
_MAX_LEN = 64
_MAX_DEPTH = 2
# Larger tensors that a micro-batch assigns are taken for its scratch space, but for the first.
_MAX_NUMEL = 4096
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
FRAMEWORKS = {"builtins", "lightning", "pytorch_lightning", "torch", "transformers"}


class Change(NamedTuple):
    path: tuple[Any, ...]
    """The owner's name, its attribute, and the keys below that."""
    kind: Literal["extend", "join", "add", "count", "set", "update"]
    value: Any


class Collected:
    def __init__(self, owners: Mapping[str, object], device: torch.device) -> None:
        self._device, self._owners = device, owners
        self._submodules: dict[str, object] = {}
        self._rescaling: list[torch.nn.Module] = []
        """Dynamic RoPE keeps the scale of the longest sequence that its instance has seen."""
        for name, owner in owners.items():
            model = owner if isinstance(owner, torch.nn.Module) else vars(owner).get("model")
            for path, one in model.named_modules() if isinstance(model, torch.nn.Module) else ():
                if "dynamic" in str(vars(one).get("rope_type")):
                    self._rescaling.append(one)
                if one is not owner and (one is model or is_of_script(_class(one))):
                    self._submodules[f"{name}'s model.{path}"] = one

    def _parts(self) -> tuple[dict[str, "_Scope"], dict[str, Any]]:
        """Returns the scopes and the meters. Scripts often make a new meter for each epoch."""
        scopes, found, helpers = {}, {}, dict(self._submodules)
        seen = {*map(id, self._owners.values())}
        for name, owner in self._owners.items():
            scopes[name] = _Scope(vars(owner), _updates(_class(owner)), True)
            if isinstance(owner, torch.nn.Module):
                scopes[f"{name}'s buffers"] = scopes[name]._replace(entries=owner._buffers)
                own = (item for item in owner._modules.items() if is_of_script(_class(item[1])))
                helpers.update({f"{name}'s model.{path}": one for path, one in own})
            for path, one in held_objects(name, vars(owner)):
                if id(one) not in seen and not isinstance(one, torch.nn.Module):
                    seen.add(id(one))
                    if meters.is_meter(one, _updates(_class(one)).added):
                        found[path] = one
                    elif is_of_script(_class(one)):
                        helpers[path] = one
        for path, one in helpers.items():
            scopes[path] = _Scope(vars(one), _updates(_class(one)), False)
        return scopes, found

    @contextmanager
    def isolated(self, changes: list[Change]) -> Iterator[None]:
        """Wraps a micro-batch. It undoes that one's changes, and adds them to `changes`."""
        (scopes, found), calls = self._parts(), defaultdict[str, list[meters.Call]](list)
        watches = [_watch((name,), *scope) for name, scope in scopes.items()]
        with ExitStack() as stack:
            for table in (it for one in self._rescaling for it in (vars(one), one._buffers)):
                stack.callback(_put_back, table, dict(table))
            for name, meter in found.items():
                stack.enter_context(meters.recorded(meter, calls[name]))
            yield
        own = [one for watch in watches for one in watch()]
        own += [Change((name,), "update", call) for name in calls for call in calls[name]]
        changes += [one._replace(value=packed(one.value)) for one in own]

    def apply(self, changes: Iterable[Change]) -> None:
        scopes, found = self._parts()
        for (owner, *keys), kind, value in changes:
            value = unpacked(value, self._device)
            if kind == "update":
                found[owner].update(*value[0], **value[1])
            else:
                entries = functools.reduce(dict.__getitem__, keys[:-1], scopes[owner].entries)
                _apply(entries, keys[-1], kind, value)


def _put_back(table: dict[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)


def _class(one: object) -> Any:
    """To mypy, a `type` is no key for a cache."""
    return type(one)


def held_objects(name: str, entries: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the objects in attributes, and in small dictionaries there."""
    for key, held in entries.items():
        is_small = isinstance(held, dict) and len(held) <= _MAX_LEN
        if key not in BUILT_IN_ATTRIBUTES:
            for inner, one in held.items() if is_small else [(None, held)]:
                if _may_collect(_class(one)) and hasattr(one, "__dict__"):
                    yield f"{name}.{key}[{inner}]", one


@functools.cache
def _may_collect(kind: type) -> bool:
    is_framework = kind.__module__.partition(".")[0] in FRAMEWORKS
    return not is_framework and (is_of_script(kind) or bool(_updates(kind).added))


@functools.cache
def is_of_script(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_ours = kind.__module__.partition(".")[0] == "podrun"
    is_library = not file or file.startswith(_LIBRARIES) or "-packages/" in file or is_ours
    return kind.__module__ == "__main__" or not is_library


def _apply(entries: dict[Any, Any], key: Any, kind: str, value: Any) -> None:
    if kind == "extend" and key in entries:
        entries[key].extend(value)
    elif kind == "join":
        entries[key] |= value
    elif kind == "count":
        default, new = value
        entries[key] = entries.get(key, default) + (new - default)
    else:
        entries[key] = entries[key] + value if kind == "add" and key in entries else value


class _Updates(NamedTuple):
    """The attributes that a class's methods compute from their own old value."""

    added: set[str]
    others: set[str]
    defaults: dict[str, Number]
    """Of those added to, the ones that start as attributes of the class."""


class _Scope(NamedTuple):
    entries: dict[str, Any]
    updates: _Updates
    shares_assignments: bool
    """Below the owners, an assignment is usually part of a cache, which each instance fills."""


@functools.cache
def _updates(kind: type) -> _Updates:
    """Reads the code, since two values do not tell `total += x` from `last = x`."""
    updates = _Updates(set(), set(), {})
    own = (base for base in kind.__mro__ if base.__module__.partition(".")[0] not in FRAMEWORKS)
    for method in (one for base in own for one in vars(base).values() if inspect.isfunction(one)):
        lines = defaultdict[object, list[dis.Instruction]](list)
        for instruction in dis.get_instructions(inspect.unwrap(method)):
            lines[instruction.positions and instruction.positions.lineno].append(instruction)
        for line in lines.values():
            read = [one.argval for one in line if one.opname == "LOAD_ATTR"]
            if any(one.argrepr in ("+=", "-=") for one in line):
                updates.added.update(read[:1])
            else:
                written = {one.argval for one in line if one.opname == "STORE_ATTR"}
                updates.others.update(written.intersection(read))
    defaults = {name: inspect.getattr_static(kind, name, None) for name in updates.added}
    updates.defaults.update({key: one for key, one in defaults.items() if isinstance(one, Number)})
    return updates


def _watch(
    path: tuple[Any, ...], entries: dict[Any, Any], updates: _Updates, shares_assignments: bool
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

    for key, one in held.items() if updates.added else ():
        if attribute(key) in updates.added and isinstance(one, Tensor | np.ndarray):
            entries[key] = one.detach().clone() if isinstance(one, Tensor) else copy.copy(one)

    def is_shared(new: object, is_added: bool) -> bool:
        """Whether a new entry is a result."""
        if is_top:
            return shares_assignments and _is_plain(new, is_first=True)
        return shares_assignments or is_added or type(new) is list

    def changes() -> Iterator[Change]:
        new_keys = [*islice(reversed(entries), max(len(entries) - size, 0))]
        for key in reversed(new_keys):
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
            is_state = old is not None if shares_assignments else isinstance(old, float)
            if attribute(key) in updates.others and is_state:
                raise podrun.Error(
                    f"each micro-batch computes `self.{attribute(key)}` from its old value, which "
                    "would follow the layout; use `+=` for a sum, or update it between steps"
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
