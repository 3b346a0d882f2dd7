"""The variables of a script that its objects' code can reach: globals, closures and classes' own.

Each has a name, such as `__main__.losses`, that is the same on all instances and in every run.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from podrun._exact.kept_values import kept_by
from podrun._exact.script_code import (
    LIBRARIES,
    Updates,
    may_run_in_micro_batch,
    methods,
    package_name,
    targets_of,
)
from podrun._exact.unnamed import Unnamed
from podrun._patches.torch import hook_tables
from podrun._values import encoding
from podrun.torch._reachable import MAX_FOLLOWED_LEN, is_of_program, names_in

_MAX_DEPTH = 8


class Variables(MutableMapping[str, Any]):
    """Follows the methods of `owners`, the functions that they hold, and all that those name."""

    def __init__(self, owners: list[object]) -> None:
        self.updates, self.unnamed = Updates(), Unnamed()
        self.classes: list[type] = []
        self.called: set[str] = set()
        """The names of the methods that the code may call."""
        # A script's package may be installed like a library.
        self._packages = {package_name(type(one)) for one in owners} - LIBRARIES
        self._places: dict[str, tuple[Any, str]] = {}
        """For each, the globals, the cell or the class that holds it, and its name there."""
        self._keys: dict[tuple[int, str], str] = {}
        self._seen: dict[int, object] = {}
        for owner in owners:
            self._follow_object(owner, 0)
        self.unnamed.finish(self.called)
        self._seen.clear()

    def _follow(self, value: Any, depth: int) -> None:
        kind = type(value)
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return
        inner: Iterable[object] = ()
        if kind is FunctionType:
            self._add_function(value, depth)
        elif kind is MethodType:
            inner = value.__func__, value.__self__
        elif kind is functools.partial:
            inner = value.func, *value.args, *value.keywords.values()
        elif issubclass(kind, list | tuple | dict) and len(value) <= MAX_FOLLOWED_LEN:
            inner = value.values() if isinstance(value, dict) else value
            inner = *inner, value.default_factory if kind is defaultdict else None
        elif issubclass(kind, type):
            self._add_class(value, depth)
        elif self._is_followed(kind):
            self._follow_object(value, depth)
        for one in [*inner]:
            self._follow(one, depth + 1)

    def _is_own(self, module: str) -> bool:
        return is_of_program(module) or module.partition(".")[0] in self._packages

    def _is_followed(self, kind: type) -> bool:
        """What a data set changes as it is read differs between the instances."""
        return self._is_own(str(kind.__module__)) and not issubclass(kind, Dataset)

    def _follow_object(self, owner: object, depth: int) -> None:
        tables = [*hook_tables(owner)] if isinstance(owner, nn.Module) else []
        for part in owner.modules() if isinstance(owner, nn.Module) else [owner]:
            if id(part) not in self._seen:
                self._seen[id(part)] = part
                for one in (type(part), *encoding.attributes_of(part).values()):
                    self._follow(one, depth + 1)
        for _, table in tables:
            self._follow(table, depth)

    def _add_class(self, kind: type, depth: int) -> None:
        self._seen[id(kind)] = kind
        self.classes += [kind] * self._is_followed(kind)
        for base in filter(self._is_followed, kind.__mro__):
            for name, value in [*vars(base).items()]:
                if not (name.startswith(("__", "_abc")) or hasattr(type(value), "__get__")):
                    self._add(f"{base.__qualname__}.{name}", base, name, depth)
            for method in methods([base]):
                self._follow(method, depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        self._seen[id(function)] = function
        # A decorator, such as `torch.no_grad`, holds the script's function.
        self._follow(vars(function).get("__wrapped__"), depth)
        module = str(function.__globals__.get("__name__"))
        if not self._is_own(module):
            return
        code, outer = function.__code__, function.__qualname__.rpartition(".<locals>")[0]
        self.unnamed.read(function)
        if may_run_in_micro_batch(function):
            self.called.update(names_in(code, ("_ATTR", "_METHOD")))
        keys = {}
        for name in names_in(code):
            key = self._add(f"{module}.{name}", function.__globals__, name, depth)
            keys["LOAD_GLOBAL", name] = key
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            keys["LOAD_DEREF", name] = self._add(f"{outer}.{name}", cell, "cell_contents", depth)
        if may_run_in_micro_batch(function):
            self.updates.add_kept(kept_by(code), keys.get)
        for holder in [self.get(key) for key in keys.values()]:
            keys |= self._add_attributes(holder, code, depth)
        for target, may_run in targets_of(function):
            for key in filter(None, map(keys.get, target.loads)):
                self.updates.add(key, target.attributes, target, may_run)

    def _add_attributes(self, holder: Any, code: CodeType, depth: int) -> dict[Any, str]:
        """Adds those of a module or a class of the script's that `code` may use."""
        names, keys = names_in(code, ("_ATTR", "_METHOD")), {}
        if type(holder) is ModuleType and self._is_own(holder.__name__):
            for name in (one for one in names if one in vars(holder)):
                keys[name] = self._add(f"{holder.__name__}.{name}", vars(holder), name, depth)
        elif isinstance(holder, type):
            keys = {one: key for one in names if (key := self._keys.get((id(holder), one)))}
        return {("LOAD_ATTR", name): key for name, key in keys.items()}

    def _add(self, key: str, holder: Any, name: str, depth: int) -> str:
        if known := self._keys.get((id(holder), name)):
            return known
        # Two calls of one function each make a closure.
        while key in self._places:
            key += "'"
        self._keys[id(holder), name], self._places[key] = key, (holder, name)
        self._follow(self.get(key), depth + 1)
        return key

    def __getitem__(self, key: str) -> Any:
        holder, name = self._places[key]
        if not isinstance(holder, CellType):
            return (holder if isinstance(holder, dict) else vars(holder))[name]
        # A variable that is not yet assigned has an empty cell.
        with suppress(ValueError):
            return holder.cell_contents
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        holder, name = self._places[key]
        if isinstance(holder, dict):
            holder[name] = value
        else:
            setattr(holder, name, value)

    def __delitem__(self, key: str) -> None:
        holder, name = self._places[key]
        if isinstance(holder, dict):
            del holder[name]
        else:
            delattr(holder, name)

    def __iter__(self) -> Iterator[str]:
        return iter([key for key in self._places if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def knows(self, key: str) -> bool:
        """It may have no value yet."""
        return key in self._places
