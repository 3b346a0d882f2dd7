"""Makes a training loop's own sums and counters follow the steps, and not the turns.

To the script, a step has as many turns as its accumulation. A sum gets the mean over the processes
that the script is told of, a list gets the items of all micro-batches, and a counter leaves out
the turns that this layout adds.
"""

import ast
import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Number
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import podrun
from podrun import _native, _recovery
from podrun._exact.sizes import Sizes
from podrun._patches import cpython
from podrun._training import messages
from podrun.accelerate._training_code import body_of
from podrun.accelerate._turns import OWN_LOOP, TrainingTurn
from podrun.torch._input_copies import copied
from podrun.torch._packing import packed, unpacked


class OwnSums:
    """Those of one pass of the loop that `frame` runs."""

    def __init__(
        self, frame: FrameType, loader: object, sizes: Sizes, device: torch.device
    ) -> None:
        self.body = body = body_of(frame, loader, sizes.accumulation)
        # The frame may refer to the loader's generator, which must close as the loop drops it.
        self.code, self._site = frame.f_code, f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._device, self._sizes = device, sizes
        # A setting, such as `is_main_process`, may differ between the instances.
        with _recovery.once(OWN_LOOP):
            of_all = _native.members().all_gather_object({*body.sums})
        for name in sorted(set.union(*of_all) - set.intersection(*of_all)):
            body.note_own(name)
        self._indices = cpython.enumerations_around(sys._getframe(1)) if body.indices else []
        if body.indices and body.is_counted and not self._indices:
            body.note_bound(body.indices[0])
        self._sums: list[_Sum] = []
        self._counts: list[tuple[_Place, Any]] = []
        self._position = -1

    def check(self, num_turns: int) -> None:
        site, sizes, instances = self._site, self._sizes, _native.members().num_instances
        if self.body.obstacle and num_turns > sizes.accumulation:
            raise podrun.Error(
                f"on this layout a step takes {num_turns} turns of the loop at {site}, and "
                f"{self.body.obstacle}"
            )
        if self.body.is_counted and -(-sizes.num_micro_batches // instances) < sizes.accumulation:
            messages.note(
                f"the loop at {site} counts its turns, so each instance makes {sizes.accumulation} "
                "in a step; for more speed, count only `if accelerator.sync_gradients`"
            )

    @contextmanager
    def following(self, turn: TrainingTurn) -> Iterator[None]:
        """A turn with the position of the one before starts from the same values as that."""
        if self._position < 0:
            self._sums = [
                (_List if isinstance(value, list | deque) else _Sum)(place, self.code, self._join)
                for place, value in self._found(self.body.sums.values())
            ]
        for index in self._indices:
            index.advance(turn.position - self._position - 1)
        if is_repeat := turn.position == self._position:
            for place, count in self._counts:
                place.set(copied(count))
        else:
            counters = self._found(self.body.counters.values())
            self._counts = [(place, copied(count)) for place, count in counters]
        self._position = -1 if turn.is_last else turn.position
        with ExitStack() as stack:
            for one in self._sums:
                stack.enter_context(one.caught(turn, is_repeat))
            yield

    def _found(self, targets: Iterable[ast.expr]) -> Iterator[tuple["_Place", Any]]:
        for target in targets:
            with suppress(LookupError, AttributeError):
                value = (place := _place(target, self.code)).get()
                if isinstance(value, Number | Tensor | np.ndarray | list | deque):
                    yield place, value

    def _join(self, own: dict[int, Any]) -> list[Any]:
        with _recovery.once(OWN_LOOP):
            parts = _native.members().all_gather_object(packed(own))
        terms = {index: one for part in parts for index, one in part.items()}
        return [unpacked(terms[index], self._device) for index in sorted(terms)]


class _Place(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], None]


def _place(target: ast.expr, code: CodeType) -> _Place:
    if isinstance(target, ast.Name):
        return _Place(
            functools.partial(cpython.get_variable, code, target.id),
            functools.partial(cpython.set_variable, code, target.id),
        )
    assert isinstance(target, ast.Attribute | ast.Subscript)
    holder = _place(target.value, code).get()
    if isinstance(target, ast.Subscript):
        key = ast.literal_eval(target.slice)
    elif isinstance(holder, nn.Module) and target.attr in holder._buffers:
        holder, key = holder._buffers, target.attr
    else:
        return _Place(
            functools.partial(getattr, holder, target.attr),
            functools.partial(setattr, holder, target.attr),
        )
    if isinstance(holder, Tensor | np.ndarray):
        raise LookupError(key)
    return _Place(lambda: holder[key], functools.partial(operator.setitem, holder, key))


class _Sum:
    """The changes of one sum in one step."""

    def __init__(
        self, place: _Place, code: CodeType, join: Callable[[dict[int, Any]], list[Any]]
    ) -> None:
        self._place, self._code, self._join = place, code, join
        self._start(place.get())

    def _start(self, value: Any) -> None:
        self._before = self._before_turn = self._shown = value
        self._terms: dict[int, Any] = {}

    @contextmanager
    def caught(self, turn: TrainingTurn, is_repeat: bool) -> Iterator[None]:
        def add(term: Any) -> Any:
            if turn.is_real:
                self._terms[turn.micro_batch.index] = copied(term)
            self._shown = self._with(term) if turn.is_open else self._with_all(turn.position + 1)
            # No collective call can be made while the step is open.
            if turn.is_open and turn.is_last:
                turn.after_sum.append(lambda: self._place.set(self._with_all(turn.position + 1)))
            return self._shown

        if is_repeat:
            self._shown = self._before_turn
        elif self._place.get() is not self._shown:
            self._start(self._place.get())
        self._before_turn = self._shown
        self._place.set(stand_in := _stand_in(self._shown, add, self._code))
        try:
            yield
        finally:
            with suppress(LookupError, AttributeError):
                if self._place.get() is stand_in:
                    self._place.set(self._shown)

    def _with(self, term: Any) -> Any:
        return self._shown + term

    def _with_all(self, span: int) -> Any:
        """Adds what `span` of the step's terms come to on average. A whole number may stay one."""
        if len(terms := self._join(self._terms)) == span:
            return functools.reduce(operator.add, terms, self._before)
        total, count = functools.reduce(operator.add, terms) * span, len(terms)
        is_whole = isinstance(total, int) and not total % count
        return self._before + (total // count if is_whole else total / count)


class _List(_Sum):
    """Until the step's last turn, it ends with this instance's items."""

    def _start(self, value: Any) -> None:
        super()._start(value)
        self._num_own = 0

    def _with(self, term: Any) -> Any:
        self._place.set(self._shown)
        self._shown.extend(term)
        self._num_own += len(term)
        return self._shown

    def _with_all(self, span: int) -> Any:
        for _ in range(min(self._num_own, len(self._shown))):
            self._shown.pop()
        return self._with([one for items in self._join(self._terms) for one in items])


class _AwaitsItsTerm:
    """Takes a sum's place from the start of a turn until the loop adds to it."""

    value: Any
    add: Callable[[Any], Any]
    code: CodeType

    def __add__(self, term: Any) -> Any:
        return self.add(term) if sys._getframe(1).f_code is self.code else self.value + term

    def __reduce__(self) -> Any:
        return operator.getitem, ([self.value], 0)

    def append(self, item: Any) -> None:
        self.add([item])

    def extend(self, items: Iterable[Any]) -> None:
        self.add([*items])


_NUMBERS = {kind: type(kind.__name__, (_AwaitsItsTerm, kind), {}) for kind in (int, float)}


def _stand_in(value: Any, add: Callable[[Any], Any], code: CodeType) -> object:
    """A function that the loop calls can still read a number."""
    one = _NUMBERS[type(value)](value) if type(value) in _NUMBERS else _AwaitsItsTerm()
    vars(one).update(value=value, add=add, code=code)
    return one
