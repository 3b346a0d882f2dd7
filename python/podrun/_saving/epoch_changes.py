"""What the program changes between two epochs. A resume runs some of that code a second time."""

import time
from typing import Any

from podrun._saving.parts import Fingerprints
from podrun._saving.state import State
from podrun._values.attributes import differences
from podrun._values.encoding import fingerprint

# Fingerprints may take this share of an epoch's time.
_MAX_TIME_SHARE = 0.005
_ALWAYS_WATCHED = 8


class EpochChanges:
    def __init__(self, state: State) -> None:
        self._state, self._at_open = state, state.fingerprints()
        self._at_end: Fingerprints | None = self._at_open
        self.before_loop: set[str] | None = None
        """The labels that the run's first start changed before its loop."""
        self.changed: set[str] | None = None
        """What changed before the present epoch's first batch. None if that is not known."""
        self.at_start: Fingerprints = {}
        self.changes_between_epochs: bool | None = None
        """Whether anything has ever changed between two epochs."""
        self.is_for_loop = False
        self._ever_changed: set[str] = set()
        self._inputs_at_end = state.inputs()
        self._inputs: dict[str, Any] = {}
        """The generators and counters, as they were before the start of this epoch used them."""
        self._first_inputs: dict[str, Any] | None = None
        """The generators, as they were before the first start drew from them above its loop."""
        self._inputs_after_step: dict[str, Any] = {}
        self._asks_for_epoch = False
        self._counters: set[str] | None = None
        """The counters that went up before the first epoch, and so do at the start of each."""
        self._count, self._began, self._cost = 0, time.monotonic(), 0.0

    def record(self) -> dict[str, Any]:
        return {
            "before_loop": sorted(self.before_loop or ()),
            "changed": None if self.changed is None else sorted(self.changed),
            "at_start": self.at_start,
            "has_tail": self.changes_between_epochs,
            "ever_changed": sorted(self._ever_changed),
            "inputs": self._inputs if self.is_for_loop else {},
            "first_inputs": self._first_inputs or {},
            "asks_for_epoch": self._asks_for_epoch,
            "counters": sorted(self._counters or ()),
        }

    def end_step(self, is_watched: bool) -> None:
        """Without a `for` statement, a step may begin above the call that takes its batch."""
        is_needed = is_watched and not self.is_for_loop
        self._inputs_after_step = _generators(self._state.inputs()) if is_needed else {}

    def record_of_draws(self) -> dict[str, Any]:
        """Adds the generators that were used since `after_step`, as a resume may do again."""
        if not self._inputs_after_step:
            return {}
        drawn = self._used_inputs(self._inputs_after_step)
        if not drawn:
            return {}
        now = self._state.fingerprints(with_weights=False)
        present = {label: now[label] for label in drawn.keys() & now.keys()}
        return {"inputs": drawn, "at_start": self.at_start | present}

    def load_record(self, record: dict[str, Any]) -> None:
        self.before_loop, self.at_start = set(record["before_loop"]), record["at_start"]
        self.changed = None if record["changed"] is None else set(record["changed"])
        self.changes_between_epochs, self._at_end = record["has_tail"], None
        self._ever_changed, self._counters = set(record["ever_changed"]), set(record["counters"])
        self._inputs, self._first_inputs = record["inputs"], record["first_inputs"]

    def begin_loop(self) -> None:
        self._asks_for_epoch = True
        if self.before_loop is None:
            self._first_inputs = _generators(self._used_inputs(self._inputs_at_end))
            self._at_end = self._state.fingerprints()
            self.before_loop = differences(self._at_open, self._at_end)
            self._inputs_at_end = self._state.inputs()

    def end(self) -> None:
        """Ends an epoch. It makes no collective call, since a `break` or an error may lead here."""
        start = time.monotonic()
        allowed_secs = _MAX_TIME_SHARE * (start - self._began)
        is_cheap = self._count < _ALWAYS_WATCHED or self._cost < allowed_secs
        self._at_end = self._state.fingerprints() if is_cheap else None
        self._cost = time.monotonic() - start if is_cheap else self._cost
        self._inputs_at_end = self._state.inputs()
        for optimizer in self._state.optimizers():
            optimizer.end_epoch()

    def begin(self, is_first: bool) -> None:
        """Begins an epoch. The first may begin several times, until a pass is trained on."""
        self.at_start = {} if self._at_end is None else self._state.fingerprints()
        self.changed = None if self._at_end is None else differences(self._at_end, self.at_start)
        self._inputs = self._used_inputs(self._inputs_at_end)
        if not is_first:
            self._ever_changed |= self.changed or set()
            self.changes_between_epochs = self.changes_between_epochs or bool(self.changed)
            self._at_end, self._count, self._began = None, self._count + 1, time.monotonic()
        for optimizer in self._state.optimizers():
            optimizer.begin_epoch()

    def has_changed_since_end(self) -> bool:
        return self._at_end is not None and self._at_end != self._state.fingerprints()

    def begin_training(self) -> None:
        if self.before_loop is None:
            self.before_loop, self._first_inputs = self.changed or set(), _generators(self._inputs)
        if self._counters is None:
            self._counters = {label for label, one in self._inputs.items() if type(one) is int}
        self._at_end = None

    def _used_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        now = self._state.inputs()

        def is_used(label: str, before: Any) -> bool:
            if type(before) is int:
                is_counter = self._counters is None or label in self._counters
                return is_counter and type(now[label]) is int and now[label] == before + 1
            return fingerprint(before) != fingerprint(now[label])

        return {label: one for label, one in inputs.items() if label in now and is_used(label, one)}


def _generators(inputs: dict[str, Any]) -> dict[str, Any]:
    return {label: one for label, one in inputs.items() if type(one) is not int}
