"""Makes what a training loop carries from turn to turn follow the steps, and not the layout.

To the script, a step has as many turns as its accumulation. A turn that a layout adds starts from
the same values as the one before.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

import podrun
from podrun import _native, _recovery
from podrun._exact.sizes import Sizes
from podrun._patches import cpython
from podrun._training import messages
from podrun.accelerate._called_code import Key, carried_by_calls
from podrun.accelerate._logged import Logged
from podrun.accelerate._sums import NUMBERS, Place, Sum, place_of, sum_at
from podrun.accelerate._training_code import body_of
from podrun.accelerate._turns import OWN_LOOP, TrainingTurn
from podrun.torch._input_copies import copied


class Carried:
    """The values of one pass of the loop that `frame` runs. Make it in the loader's generator."""

    def __init__(
        self, frame: FrameType, loader: object, sizes: Sizes, device: torch.device
    ) -> None:
        self.body = body = body_of(frame, loader, sizes.accumulation)
        # The frame may refer to the loader's generator, which must close as the loop drops it.
        self.code, self._site = frame.f_code, f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._device, self._sizes = device, sizes
        # A setting may differ between the instances.
        with _recovery.once(OWN_LOOP):
            of_all = _native.members().all_gather_object({*body.sums})
        for name in sorted(set.union(*of_all) - set.intersection(*of_all)):
            body.note_own(name, frame.f_lineno)
        self._indices = cpython.enumerations_around(sys._getframe(1)) if body.index else []
        if body.index and body.is_counted and not self._indices:
            body.note_count(body.index, frame.f_lineno)
        self._num_steps, self._logged = 0, Logged(device)
        self._sums: list[Sum] = []
        self._counts: list[tuple[Place, Any]] = []

    @property
    def _is_own_layout(self) -> bool:
        sizes = self._sizes
        return podrun.init().num_instances * sizes.accumulation == sizes.num_micro_batches

    @contextmanager
    def calls_checked(self, turn: TrainingTurn) -> Iterator[None]:
        """It is slow, so it looks in the first steps only. A last turn may change anything."""
        self._num_steps += turn.is_first
        if self._num_steps > 2 or turn.is_last or not turn.is_first or self._is_own_layout:
            yield
            return
        joined = [one.get() for one in self._places(self.body.sums.values())]
        before = self._of_calls(joined)
        yield
        known = re.findall(r"\w+", " ".join([*self.body.sums, *self.body.counters]))
        for key, state in self._of_calls(joined).items():
            if before.get(key, state) != state and key.name not in known:
                self.body.note_call(key.name, key.is_of_first_batch)

    def _of_calls(self, joined: list[object]) -> dict[Key, object]:
        try:
            loop = cpython.running(self.code)
        except LookupError:
            # Another function has taken the loader's iterator over.
            return {}
        return carried_by_calls(loop, joined, self._num_steps > 1)

    def check_layout(self) -> None:
        """Call it after a turn, since a script may only have looked at a first batch."""
        sizes, instances = self._sizes, podrun.init().num_instances
        if self.body.obstacle and not self._is_own_layout:
            raise podrun.Error(
                f"the loop at {self._site} would give another result on this number of instances "
                f"than on {sizes.num_micro_batches / sizes.accumulation:g}, the number that makes "
                f"the global batch: {self.body.obstacle}"
            )
        if self.body.is_counted and -(-sizes.num_micro_batches // instances) < sizes.accumulation:
            messages.note(
                f"the loop at {self._site} counts its turns, so each instance makes "
                f"{sizes.accumulation} in a step; for more speed, count only "
                "`if accelerator.sync_gradients`"
            )

    @contextmanager
    def following(self, turn: TrainingTurn) -> Iterator[None]:
        if turn.is_first:
            self._sums = [*self._new_sums()]
        for index in self._indices:
            index.advance(turn.advance - 1)
        if turn.is_repeat:
            for place, count in self._counts:
                place.set(copied(count))
        else:
            counts = ((one, one.get()) for one in self._places(self.body.counters.values()))
            self._counts = [(at, copied(one)) for at, one in counts if isinstance(one, NUMBERS)]
        turn.num_readers = len(self._sums) + self.body.sets_trigger + 1
        if self.body.logged:
            self._logged = Logged(self._device) if turn.is_first else self._logged
            turn.after_sum.append(lambda: self._logged.take(turn, self._logged_places()))
        turn.after_sum.append(turn.count_down)
        with ExitStack() as stack:
            for one in self._sums:
                stack.enter_context(one.caught(turn))
            for bar in self._places(self.body.bars):
                stack.enter_context(_updated(bar.get(), turn.progress))
            yield

    def _new_sums(self) -> Iterator[Sum]:
        for name, target in [*self.body.sums.items()]:
            for place in self._places([target]):
                if one := sum_at(place, self.code, self._device, self._share(name)):
                    one.is_of_step = name in self.body.of_steps
                    yield one
                else:
                    self.body.note_own(name, target.lineno)

    def _logged_places(self) -> dict[str, Place]:
        return {name: it for name in self.body.logged for it in self._places([ast.Name(name)])}

    def _share(self, name: str) -> Fraction | None:
        body, sizes = self.body, self._sizes
        if name not in body.of_samples:
            return None
        # For the sake of a list, a gather then returns its values only once.
        if body.keeps_gathered and name in body.of_gathered:
            return Fraction(1)
        return Fraction(sizes.accumulation, sizes.num_micro_batches)

    def _places(self, targets: Iterable[ast.expr]) -> Iterator[Place]:
        """Leaves out those that have no value, as under a setting that is off."""
        for target in targets:
            with suppress(LookupError, AttributeError):
                (place := place_of(target, self.code)).get()
                yield place


@contextmanager
def _updated(bar: Any, times: int) -> Iterator[None]:
    def update(*given: Any, **options: Any) -> None:
        for _ in range(times):
            original(*given, **options)

    if times == 1 or not (hasattr(bar, "__dict__") and hasattr(bar, "update")):
        yield
        return
    original = bar.update
    with patch.object(bar, "update", update):
        yield
