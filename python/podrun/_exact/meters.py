"""Follows objects such as an `AverageMeter`, whose `update` derives values from running sums.

Their changes cannot be added up, so every instance makes the calls of all micro-batches again.
"""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Number
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from torch import Tensor

import podrun
from podrun._exact.recorders import replay
from podrun._exact.script_code import class_of, updates_of
from podrun._exact.statements import targets_in
from podrun._values.encoding import attributes_of
from podrun.torch._reachable import names_in

_MAKERS = ("__init__", "__post_init__", "__setattr__", "__setstate__")
_STATE = (Number, str, type(None), Tensor, np.ndarray, list, deque)


def may_be_meter(kind: type) -> bool:
    return hasattr(kind, "update") and bool(updates_of(kind).added)


def is_meter(one: object) -> bool:
    state, kind = attributes_of(one), class_of(one)
    has_sums = may_be_meter(kind) and not updates_of(kind).added.isdisjoint(state)
    return has_sums and all(isinstance(value, _STATE) for value in state.values())


class Recording(NamedTuple):
    """As a tuple, it gets its tensors packed."""

    first: Any
    """The meter before its first call, if the micro-batch has made it."""
    calls: list[tuple[str, Any, Any]]

    def replayed(self, meter: Any) -> Any:
        return replay(self.first if meter is None else meter, self.calls)


class Recorder:
    """Records one micro-batch's calls of the meters in `known`, and of new ones of `classes`."""

    def __init__(self, known: Mapping[str, Any], classes: Iterable[type]) -> None:
        self._known, self._ids = known, {*map(id, known.values())}
        self._classes = {*classes, *map(type, known.values())}
        self._found: dict[int, tuple[object, Recording]] = {}
        self._expected: dict[int, dict[str, Any]] = {}
        """The attributes of each known meter after its last call."""
        self._is_in_call = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """The known meters work on copies of their states, which are then dropped."""
        before = {id(one): dict(vars(one)) for one in self._known.values()}
        self._expected = dict(before)
        try:
            with ExitStack() as stack:
                for kind in self._classes:
                    for name, method in _changing_methods(kind):
                        stack.enter_context(patch.object(kind, name, self._recording(name, method)))
                yield
            for name, meter in self._known.items():
                _check_unchanged(name, meter, self._expected[id(meter)])
        finally:
            for meter in self._known.values():
                vars(meter).clear()
                vars(meter).update(before[id(meter)])

    def _recording(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def record(meter: Any, /, *given: Any, **named: Any) -> Any:
            is_known = id(meter) in self._ids
            if self._is_in_call or not (is_known or is_meter(meter)):
                return method(meter, *given, **named)
            if id(meter) not in self._found:
                self._found[id(meter)] = (
                    meter,
                    Recording(None if is_known else copy.copy(meter), []),
                )
                vars(meter).update(copied_state(meter))
            self._found[id(meter)][1].calls.append((name, given, named))
            self._is_in_call = True
            try:
                return method(meter, *given, **named)
            finally:
                self._is_in_call, self._expected[id(meter)] = False, dict(vars(meter))

        return record

    def of_known(self) -> dict[str, Recording]:
        found = ((name, self._found.get(id(one))) for name, one in self._known.items())
        return {name: one[1] for name, one in found if one}

    def with_recordings(self, value: Any) -> Any:
        """Puts its recording in the place of each new meter in a container that has been made."""
        if isinstance(value, dict | list) and self._found.keys() - self._ids:
            value = copy.copy(value)
            for key in value if isinstance(value, dict) else range(len(value)):
                value[key] = self.with_recordings(value[key])
        return self._found[id(value)][1] if id(value) in self._found else value


@functools.cache
def _changing_methods(kind: type) -> list[tuple[str, Callable[..., Any]]]:
    """One that only reads, or prints, must not run again on all instances."""
    members = ((name, inspect.getattr_static(kind, name)) for name in dir(kind))
    own = ((name, one) for name, one in members if inspect.isfunction(one) and name not in _MAKERS)
    return [(name, one) for name, one in own if name == "update" or _changes_state(one)]


def _changes_state(method: Any) -> bool:
    code = inspect.unwrap(method).__code__
    return bool(
        targets_in(code) or [*names_in(code, ("STORE_ATTR",))] or "setattr" in code.co_names
    )


def _check_unchanged(name: str, meter: object, expected: Mapping[str, Any]) -> None:
    for key in (key for key, one in vars(meter).items() if one is not expected.get(key)):
        raise podrun.Error(
            f"a micro-batch sets `{key}` in the meter `{name.removesuffix('[None]')}`, which "
            "podrun joins by its calls; change it only through its methods"
        )


def copied_state(meter: object) -> dict[str, Any]:
    return {key: _copied(one) for key, one in vars(meter).items() if isinstance(one, _STATE)}


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
