"""What the program changes between two epochs. A resume runs some of that code a second time."""

import time
from typing import Any

from podrun._saving.parts import Marks
from podrun._saving.state import State
from podrun._values.attributes import differences
from podrun._values.encoding import fingerprint

# Fingerprints may take this share of an epoch's time.
_SHARE = 0.005
_ALWAYS_WATCHED = 8


class Epochs:
    def __init__(self, state: State) -> None:
        self._state, self._at_open = state, state.marks()
        self._at_end: Marks | None = self._at_open
        self.before_loop: set[str] | None = None
        """What the first start changed before its loop."""
        self.changed: set[str] | None = None
        """What changed before the present epoch's first batch. None if that is not known."""
        self.at_start: Marks = {}
        self.has_tail: bool | None = None
        """Whether anything has ever changed between two epochs."""
        self.is_by_for = False
        self._ever_changed: set[str] = set()
        self._inputs_at_end = state.inputs()
        self._inputs: dict[str, Any] = {}
        """The generators and counts that the start of the present epoch has worked from."""
        self._first_inputs: dict[str, Any] | None = None
        """The generators from which the first start has drawn before its loop."""
        self._asks_for_epoch = False
        self._counters: set[str] | None = None
        """Counts that went up before the first epoch, and so do at the start of each."""
        self._count, self._began, self._cost = 0, time.monotonic(), 0.0

    def record(self) -> dict[str, Any]:
        return {
            "before_loop": sorted(self.before_loop or ()),
            "changed": None if self.changed is None else sorted(self.changed),
            "at_start": self.at_start,
            "has_tail": self.has_tail,
            "ever_changed": sorted(self._ever_changed),
            "inputs": self._inputs if self.is_by_for else {},
            "first_inputs": self._first_inputs or {},
            "asks_for_epoch": self._asks_for_epoch,
            "counters": sorted(self._counters or ()),
        }

    def go_on_from(self, record: dict[str, Any]) -> None:
        self.before_loop, self.at_start = set(record["before_loop"]), record["at_start"]
        self.changed = None if record["changed"] is None else set(record["changed"])
        self.has_tail, self._at_end = record["has_tail"], None
        self._ever_changed, self._counters = set(record["ever_changed"]), set(record["counters"])
        self._inputs, self._first_inputs = record["inputs"], record["first_inputs"]

    def begin_loop(self) -> None:
        self._asks_for_epoch = True
        if self.before_loop is None:
            self._first_inputs = _generators(self._used_inputs())
            self._at_end = self._state.marks()
            self.before_loop = differences(self._at_open, self._at_end)
            self._inputs_at_end = self._state.inputs()

    def end(self) -> None:
        """No collective call, since a `break` or an exception may lead here."""
        start = time.monotonic()
        is_cheap = self._count < _ALWAYS_WATCHED or self._cost < _SHARE * (start - self._began)
        self._at_end = self._state.marks() if is_cheap else None
        self._cost = time.monotonic() - start if is_cheap else self._cost
        self._inputs_at_end = self._state.inputs()
        for optimizer in self._state.optimizers():
            optimizer.end_epoch()

    def begin(self, is_first: bool) -> None:
        """The first may be told several times, until a pass turns out to be of training."""
        self.at_start = {} if self._at_end is None else self._state.marks()
        self.changed = None if self._at_end is None else differences(self._at_end, self.at_start)
        self._inputs = self._used_inputs()
        if not is_first:
            self._ever_changed |= self.changed or set()
            self.has_tail = self.has_tail or bool(self.changed)
            self._at_end, self._count, self._began = None, self._count + 1, time.monotonic()
        for optimizer in self._state.optimizers():
            optimizer.begin_epoch()

    def has_changed_since_end(self) -> bool:
        return self._at_end is not None and self._at_end != self._state.marks()

    def begin_training(self) -> None:
        if self.before_loop is None:
            self.before_loop, self._first_inputs = self.changed or set(), _generators(self._inputs)
        if self._counters is None:
            self._counters = {label for label, one in self._inputs.items() if type(one) is int}
        self._at_end = None

    def _used_inputs(self) -> dict[str, Any]:
        now = self._state.inputs()

        def is_used(label: str, before: Any) -> bool:
            if type(before) is int:
                is_counter = self._counters is None or label in self._counters
                return is_counter and type(now[label]) is int and now[label] == before + 1
            return fingerprint(before) != fingerprint(now[label])

        return {
            label: one
            for label, one in self._inputs_at_end.items()
            if label in now and is_used(label, one)
        }


def _generators(inputs: dict[str, Any]) -> dict[str, Any]:
    return {label: one for label, one in inputs.items() if type(one) is not int}
