"""Finds what a function can reach: the model, and what its closure and its globals hold.

Each thing gets the name by which the program reaches it, which is the same on all instances.
"""

import dis
import functools
import io
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun.torch._model import ModelInfo

# A longer container is a table or a data set, and its entries are not followed.
MAX_FOLLOWED_LEN = 64
_MAX_DEPTH = 8
_PLAIN = frozenset([bool, int, float, str, bytes, type(None)])
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_STANDARD_LIBRARY = tuple(map(sysconfig.get_path, ("stdlib", "platstdlib")))
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")


class Scope(NamedTuple):
    """A dictionary of variables, such as an object's attributes or a function's closure."""

    prefix: str
    entries: MutableMapping[str, Any]
    kind: Literal["model", "module", "other"]
    """Whether it belongs to the model, to another module, or to no module."""
    is_shared: bool
    """Whether the replicas' threads share it."""

    def name(self, key: object) -> str:
        return f"{self.prefix}{key}"


class Container(NamedTuple):
    name: str
    content: Any
    """A list, set, deque or dictionary."""
    is_shared: bool


class Reachable:
    def __init__(self, info: ModelInfo, function: object) -> None:
        self.scopes: list[Scope] = []
        self.containers: list[Container] = []
        self.modules: dict[str, nn.Module] = {}
        self.metrics: dict[str, Any] = {}
        """The objects of TorchMetrics."""
        self.leaves: dict[str, Tensor] = {}
        """The tensors that require a gradient, but for the model's parameters."""
        self.generators: dict[str, Any] = {}
        """The program's own random generators."""
        self.iterators: list[str] = []
        """The names of variables that hold an iterator, in functions that call `next`."""
        self.functions: list[FunctionType] = []
        """The program's own."""
        self._metric_type = getattr(sys.modules.get("torchmetrics.metric"), "Metric", ())
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._seen = {*map(id, info.modules.values()), *map(id, info.parameters)}
        self._names = {"model"}
        for path, module in info.modules.items():
            self._add_module(f"model.{path}" if path else "model", module, "model", 0)
        self._follow("function", function, 0)

    def _follow(self, name: str, value: Any, depth: int, is_shared: bool = True) -> None:
        kind = type(value)
        if kind in _PLAIN or id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen.add(id(value))
        if kind not in (FunctionType, MethodType, functools.partial):
            # Two functions may each have a variable of one name.
            while name in self._names:
                name += "'"
            self._names.add(name)
        if issubclass(kind, Tensor):
            if value.requires_grad and value.is_leaf:
                self.leaves[name] = value
        elif kind in GENERATORS:
            self.generators[name] = value
        elif issubclass(kind, nn.Module):
            self._add_module(name, value, "module", depth)
            for entries in (value._parameters, value._modules):
                self._follow_all(f"{name}.", entries.items(), depth - 1)
        elif issubclass(kind, list | set | deque | dict | tuple):
            self._add_container(name, value, depth, is_shared)
        elif kind is functools.partial:
            self._follow(name, value.func, depth)
            self._follow_all("", [*value.keywords.items(), ("arguments", value.args)], depth)
        elif kind is MethodType:
            self._follow("self" if depth == 0 else name, value.__self__, depth)
            self._follow(name, value.__func__, depth)
        elif kind is FunctionType:
            self._add_function(value, depth)
        elif issubclass(kind, type | ModuleType):
            if is_of_program(value.__name__ if kind is ModuleType else value.__module__):
                items = vars(value).items()
                held = [one for one in items if issubclass(type(one[1]), Tensor | nn.Module)]
                self._follow_all(f"{name}.", held, depth)
        elif (kind is SimpleNamespace or self._is_own(kind)) and hasattr(value, "__dict__"):
            # A namespace at the top holds the variables of a loop.
            is_loop = kind is SimpleNamespace and depth == 0
            self._add_scope("" if is_loop else f"{name}.", vars(value), depth, is_shared)
            self._follow_methods(kind, depth)

    def _follow_all(self, prefix: str, items: Iterable[tuple[Any, Any]], depth: int) -> None:
        for key, value in items:
            if type(value) not in _PLAIN:
                self._follow(f"{prefix}{key}", value, depth + 1)

    def _follow_methods(self, kind: type, depth: int) -> None:
        if id(kind) not in self._seen:
            self._seen.add(id(kind))
            for base in filter(self._is_own, kind.__mro__):
                if numbers := _ClassNumbers(base):
                    self._add_scope(f"{base.__name__}.", numbers, depth)
                for method in vars(base).values():
                    if type(method) is FunctionType:
                        self._follow("", method, depth)

    def _add_scope(
        self, prefix: str, entries: MutableMapping[str, Any], depth: int, is_shared: bool = True
    ) -> None:
        if items := [*entries.items()]:
            self.scopes.append(Scope(prefix, entries, "other", is_shared))
            self._follow_all(prefix, items, depth)

    def _add_module(
        self, name: str, module: nn.Module, kind: Literal["model", "module"], depth: int
    ) -> None:
        if isinstance(module, self._metric_type):
            self.metrics[name] = module
            return
        self.modules[name] = module
        self.scopes += scopes_of(name, module, kind)
        attributes = vars(module)
        for key in sorted(attributes.keys() - BUILT_IN_ATTRIBUTES):
            if type(value := attributes[key]) not in _PLAIN:
                self._follow(f"{name}.{key}", value, depth + 1, is_shared=kind != "model")
        self._follow_methods(type(module), depth)

    def _add_container(self, name: str, value: Any, depth: int, is_shared: bool) -> None:
        if not isinstance(value, tuple):
            self.containers.append(Container(name, value, is_shared))
        if len(value) > MAX_FOLLOWED_LEN or isinstance(value, set):
            return
        items = [*(value.items() if isinstance(value, dict) else enumerate(value))]
        are_named = (type(key) is str or type(key) is type(one) is int for key, one in items)
        if isinstance(value, dict) and all(are_named):
            self.scopes.append(Scope(f"{name}.", value, "other", is_shared))
        self._follow_all(f"{name}.", items, depth)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if self._is_own(function):
            self.functions.append(function)
            self._add_scope("", variables := _Variables(function), depth)
            if "next" in names_in(function.__code__):
                self.iterators += [name for name, one in variables.items() if is_iterator(one)]
            self._follow("defaults", function.__defaults__, depth)
        # A decorator, such as `torch.compile`, holds the program's function.
        self._follow("function", vars(function).get("__wrapped__"), depth)

    def _is_own(self, defined: Any) -> bool:
        """Whether it is the program's code. Other threads may change a library's objects."""
        module = str(defined.__module__)
        return module.partition(".")[0] == self._package or is_of_program(module)


def scopes_of(name: str, module: nn.Module, kind: Literal["model", "module"]) -> list[Scope]:
    parts: tuple[Any, ...] = (vars(module), module._buffers, module._parameters)
    return [Scope(f"{name}.", entries, kind, kind != "model") for entries in parts]


@functools.cache
def is_of_program(module: str) -> bool:
    path = getattr(sys.modules.get(module), "__file__", None)
    if module == "__main__" or module not in sys.modules:
        return True
    if not isinstance(path, str) or module.partition(".")[0] in ("podrun", "popdist", "torch"):
        return False
    return not (path.startswith(_STANDARD_LIBRARY) or any(one in path for one in _PACKAGE_FOLDERS))


def is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


class _ClassNumbers(MutableMapping[str, Any]):
    """The numbers that a class holds itself, such as a count of calls."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __getitem__(self, name: str) -> Any:
        return vars(self._kind)[name]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._kind, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._kind, name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name, one in vars(self._kind).items() if type(one) in (int, float)])

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Variables(MutableMapping[str, Any]):
    """The variables of a function's closure, and the globals that it names."""

    def __init__(self, function: FunctionType) -> None:
        names, cells = function.__code__.co_freevars, function.__closure__ or ()
        self._cells = dict(zip(names, cells, strict=True))
        self._globals, self._names = function.__globals__, names_in(function.__code__)

    def __getitem__(self, name: str) -> Any:
        if name not in self._cells:
            return self._globals[name]
        try:
            return self._cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._cells:
            self._cells[name].cell_contents = value
        else:
            self._globals[name] = value

    def __delitem__(self, name: str) -> None:
        if name in self._cells:
            del self._cells[name].cell_contents
        else:
            del self._globals[name]

    def __iter__(self) -> Iterator[str]:
        yield from (name for name in self._names if name in self._globals)
        for name, cell in self._cells.items():
            # A variable that is not yet assigned has an empty cell.
            with suppress(ValueError):
                _ = cell.cell_contents
                yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)


@functools.lru_cache(4096)
def names_in(code: CodeType, endings: tuple[str, ...] = ("_GLOBAL",)) -> tuple[str, ...]:
    """The globals that it names, or what the instructions with those endings do."""
    used = (one for part in parts_of(code) for one in dis.get_instructions(part))
    return tuple(dict.fromkeys(one.argval for one in used if one.opname.endswith(endings)))


def parts_of(code: CodeType) -> Iterator[CodeType]:
    """Yields it, and that of the functions and comprehensions inside it."""
    yield code
    for inner in (one for one in code.co_consts if isinstance(one, CodeType)):
        yield from parts_of(inner)
