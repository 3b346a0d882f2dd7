"""Joins what a training loop adds to one variable in one step, over all micro-batches.

A sum gets the mean over the processes that the script is told of. A list and a meter get the items
of all micro-batches.
"""

import ast
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from numbers import Number
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from podrun import _native, _recovery
from podrun._exact import meters
from podrun._exact.recorders import Feeds, listed, replay, takes_feeds
from podrun._exact.statements import FEEDS
from podrun._patches import cpython
from podrun._patches.torchmetrics import MetricMerger
from podrun._values import kinds
from podrun.accelerate._turns import OWN_LOOP, TrainingTurn
from podrun.torch._input_copies import copied
from podrun.torch._packing import packed, unpacked

NUMBERS = Number, Tensor, np.ndarray


class Place(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


def place_of(target: ast.expr, code: CodeType) -> Place:
    if isinstance(target, ast.Name):
        return Place(
            functools.partial(cpython.get_variable, code, target.id),
            functools.partial(cpython.set_variable, code, target.id),
        )
    assert isinstance(target, ast.Attribute | ast.Subscript)
    holder = place_of(target.value, code).get()
    if isinstance(target, ast.Subscript):
        key = ast.literal_eval(target.slice)
    elif isinstance(holder, nn.Module) and target.attr in holder._buffers:
        holder, key = holder._buffers, target.attr
    else:
        return Place(
            functools.partial(getattr, holder, target.attr),
            functools.partial(setattr, holder, target.attr),
        )
    # It can hold no stand-in, so it seems to have no value that podrun can join.
    if isinstance(holder, Tensor | np.ndarray | tuple):
        return Place(lambda: None, lambda _: None)
    return Place(lambda: holder[key], functools.partial(operator.setitem, holder, key))


def sum_at(
    place: Place, code: CodeType, device: torch.device, share: Fraction | None
) -> "Sum | None":
    """A sum gets `share` of a step's terms, or else as much as the step's turns would add."""
    value = place.get()
    if is_metric := kinds.is_instance(value, "torchmetrics", "Metric"):
        MetricMerger({"": value}, []).keep_local()
    if isinstance(value, (*NUMBERS, list, deque)):
        return (Sum if isinstance(value, NUMBERS) else _Items)(place, code, device, share)
    if isinstance(value, str | tuple):
        return Sum(place, code, device, Fraction(1))
    # `_Meter` sees only the calls of `update`.
    has_other_feed = any(hasattr(type(value), name) for name in FEEDS - {"update"})
    if is_metric or (meters.is_meter(value) and not has_other_feed):
        return _Meter(place, code, device, share)
    is_fed = takes_feeds(value) and not isinstance(value, nn.Module)
    return _Calls(place, code, device, share) if is_fed else None


def of_all_micro_batches(own: dict[int, Any], device: torch.device) -> list[Any]:
    with _recovery.once(OWN_LOOP):
        parts = _native.members().all_gather_object(packed(own))
    found = {index: one for part in parts for index, one in part.items()}
    return [unpacked(found[index], device) for index in sorted(found)]


class Sum:
    def __init__(
        self, place: Place, code: CodeType, device: torch.device, share: Fraction | None
    ) -> None:
        self._place, self._code, self._device, self._share = place, code, device, share
        self.is_of_step = False
        """Whether all of a step's terms are the one of its last turn."""
        self._start(place.get())

    def _start(self, value: Any) -> None:
        self._before = self._before_turn = self._shown = value
        self._terms: dict[int, Any] = {}

    @contextmanager
    def caught(self, turn: TrainingTurn) -> Iterator[None]:
        def add(term: Any) -> Any:
            if turn.is_real:
                self._terms[turn.micro_batch.index] = copied(term)
            if self.is_of_step and turn.is_last:
                self._terms = dict.fromkeys(self._terms, copied(term))
            self._shown = self._with(term) if turn.is_open else self._with_all(turn.position + 1)
            # No collective call can be made while the step is open.
            if turn.is_open and turn.is_last:
                turn.after_sum.append(lambda: self._place.set(self._with_all(turn.position + 1)))
            self._place.set(self._shown)
            turn.count_down()
            return self._shown

        if turn.is_repeat:
            self._shown = self._before_turn
        elif self._place.get() is not self._shown:
            self._start(self._place.get())
        self._before_turn = self._shown
        with self._replaced(add):
            yield

    @contextmanager
    def _replaced(self, add: Callable[[Any], Any]) -> Iterator[None]:
        self._place.set(stand_in := self._stand_in(add))
        try:
            yield
        finally:
            with suppress(LookupError, AttributeError):
                if self._place.get() is stand_in:
                    self._place.set(self._shown)

    def _stand_in(self, add: Callable[[Any], Any]) -> object:
        """A function that the loop calls can still read a number."""
        value, kind = self._shown, type(self._shown)
        one = _STAND_INS[kind](value) if kind in _STAND_INS else _AwaitsItsTerm()
        vars(one).update(value=value, add=add, code=self._code)
        return one

    def _joined(self) -> list[Any]:
        return of_all_micro_batches(self._terms, self._device)

    def _with(self, term: Any) -> Any:
        return self._shown + term

    def _with_all(self, span: int) -> Any:
        """A whole number stays one if it can."""
        terms = self._joined()
        if (share := self._share or Fraction(span, len(terms))) == 1:
            return functools.reduce(operator.add, terms, self._before)
        total, count = functools.reduce(operator.add, terms) * share.numerator, share.denominator
        is_whole = isinstance(total, int) and not total % count
        return self._before + (total // count if is_whole else total / count)


class _Items(Sum):
    """Until the step's last turn, it ends with this instance's items."""

    def _start(self, value: Any) -> None:
        super()._start(value)
        self._num_own = 0

    def _with(self, term: Any) -> Any:
        self._shown.extend(term)
        self._num_own += len(term)
        return self._shown

    def _with_all(self, span: int) -> Any:
        for _ in range(min(self._num_own, len(self._shown))):
            self._shown.pop()
        return self._with([one for items in self._joined() for one in items])


class _Meter(Sum):
    """Its terms are the arguments of `update`."""

    def _start(self, value: Any) -> None:
        super()._start(value)
        self._update, self._state = value.update, meters.copied_state(value)

    @contextmanager
    def _replaced(self, add: Callable[[Any], Any]) -> Iterator[None]:
        with patch.object(self._shown, "update", lambda *given, **named: add((given, named))):
            yield

    def _with(self, term: Any) -> Any:
        self._update(*term[0], **term[1])
        return self._shown

    def _with_all(self, span: int) -> Any:
        vars(self._shown).update(self._state)
        for term in self._joined():
            self._with(term)
        return self._shown


class _Calls(Sum):
    """For a set, a dictionary or a library's metric, which gets a step's calls in its last turn."""

    def _stand_in(self, add: Callable[[Any], Any]) -> object:
        return _AwaitsItsCall(self._shown, add)

    def _with(self, term: Any) -> Any:
        return self._shown

    def _with_all(self, span: int) -> Any:
        return replay(self._shown, self._joined())


class _AwaitsItsCall(Feeds):
    def __init__(self, original: Any, add: Callable[[Any], Any]) -> None:
        super().__init__(original)
        self._add = add

    def _hold(self, name: str, /, *given: Any, **named: Any) -> Any:
        return self._add((name, *listed(given, named)))

    def __iadd__(self, counts: Any) -> Any:
        return self._hold("update", counts)


class _AwaitsItsTerm:
    """Takes a sum's place from the start of a turn until the loop adds to it."""

    value: Any
    add: Callable[[Any], Any]
    code: CodeType

    def __add__(self, term: Any) -> Any:
        return self.add(term) if sys._getframe(1).f_code is self.code else self.value + term

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.value], 0)

    def add_(self, term: Any) -> Any:
        return self.add(term)

    def append(self, item: Any) -> None:
        self.add([item])

    def extend(self, items: Iterable[Any]) -> None:
        self.add([*items])


_STAND_INS = {kind: type(kind.__name__, (_AwaitsItsTerm, kind), {}) for kind in (int, float)}
