"""Finds the objects that a script's owners hold, in which a micro-batch may collect results."""

import functools
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from enum import Enum
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from podrun._exact.script_code import class_of, is_of_framework, is_of_script, updates_of
from podrun._exact.variables import Variables
from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun._values.encoding import NAMESPACES
from podrun.torch._reachable import MAX_FOLLOWED_LEN

_MAX_DEPTH = 4
IN_LIST = "#"
"""It marks the path of an object in a list."""


def held_objects(
    name: str, entries: Mapping[Any, Any], depth: int = _MAX_DEPTH
) -> Iterator[tuple[str, object]]:
    """Yields those in attributes, in small containers there, and in the script's own objects."""
    for key, held in entries.items():
        if key not in BUILT_IN_ATTRIBUTES and _may_hold(class_of(held)):
            for path, one in _inside(f"{name}.{key}", held, depth):
                yield path if one is not held else f"{path}[None]", one
                if depth > 1 and is_own(one) and not isinstance(one, nn.Module | Dataset):
                    yield from held_objects(path, fields_of(one), depth - 1)


def _inside(path: str, held: Any, depth: int) -> Iterator[tuple[str, object]]:
    if not isinstance(held, dict | list | tuple):
        if hasattr(held, "__dict__") or (hasattr(held, "__slots__") and is_own(held)):
            yield path, held
    elif depth and len(held) <= MAX_FOLLOWED_LEN:
        pairs = held.items() if isinstance(held, dict) else enumerate(held)
        for key, one in pairs:
            if _may_hold(class_of(one)):
                inner = f"{path}[{key}]" if isinstance(held, dict) else f"{path}{IN_LIST}{key}"
                yield from _inside(inner, one, depth - 1)


def is_own(one: object) -> bool:
    return is_of_script(type(one)) or type(one) in NAMESPACES


@functools.cache
def _may_hold(kind: Any) -> bool:
    if issubclass(kind, dict | list | tuple):
        return True
    if issubclass(kind, type | Enum) or is_of_framework(kind):
        return False
    return kind in NAMESPACES or is_of_script(kind) or bool(updates_of(kind).added)


def fields_of(one: object) -> MutableMapping[str, Any]:
    if isinstance(one, Variables | Settings):
        return one
    return vars(one) if hasattr(one, "__dict__") else _Slots(one)


class Settings(MutableMapping[str, Any]):
    """Some entries of a dictionary that a framework owns, and a script may change."""

    def __init__(self, entries: Any, names: Iterable[object]) -> None:
        self._entries = entries
        self._names = [one for one in names if isinstance(one, str) and one.isidentifier()]

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self._entries)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Slots(MutableMapping[str, Any]):
    def __init__(self, holder: object) -> None:
        self._holder = holder

    def __getitem__(self, name: str) -> Any:
        if not hasattr(self._holder, name):
            raise KeyError(name)
        return getattr(self._holder, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._holder, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._holder, name)

    def __iter__(self) -> Iterator[str]:
        names = (it for one in type(self._holder).__mro__ for it in getattr(one, "__slots__", ()))
        return (name for name in names if not name.startswith("__") and name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
