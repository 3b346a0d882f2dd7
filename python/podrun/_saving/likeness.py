"""Watches the program's own values, to tell whether the survivors of a death can save them."""

import time
from collections.abc import Callable

import podrun
from podrun import _exchange, _recovery
from podrun._saving.parts import Fingerprints
from podrun._training import consistency
from podrun._values.attributes import differences

# Each of the two watches may take this share of the time, and so leaves out some fast steps.
_MAX_TIME_SHARE = 0.005
_ALWAYS_WATCHED = 4
_MAX_INTERVAL = 256


class Likeness:
    """`take` returns fingerprints of the values that are not weights."""

    def __init__(self, job: podrun.Job, take: Callable[[], Fingerprints]) -> None:
        self._job, self._take = job, take
        self.own: set[str] = set()
        """The entries that an instance changes in its own way."""
        self._base: Fingerprints = {}
        self._changed: Fingerprints = {}
        self._cost, self._watched_at, self._num_watched = 0.0, 0.0, 0
        self._compared, self._next_step = (0, 0.0), 0
        self._at_top: Fingerprints | None = None
        self._changes_in_step: bool | None = None

    def begin(self, step: int) -> None:
        """Values that differ now are in the last gather of the instances' state."""
        self._base = self._timed()
        self._compared, self._next_step = (step, time.monotonic()), step + 1

    def changed(self) -> Fingerprints:
        now = self._timed()
        return {label: now.get(label, 0) for label in differences(self._base, now)}

    def votes(self, step: int) -> list[int]:
        """Call it as each step ends. If there are any, give `compare` the greatest of all."""
        if step < self._next_step or self.own:
            return []
        self._changed, (last_step, last_time) = self.changed(), self._compared
        secs = (time.monotonic() - last_time) / max(step - last_step, 1)
        digest = consistency.digest(sorted(self._changed.items()))
        return [digest, -digest, min(int(self._cost / (_MAX_TIME_SHARE * secs)), _MAX_INTERVAL)]

    def compare(self, step: int, votes: list[int]) -> None:
        """It is a collective call if the instances differ."""
        most, least, interval = votes
        if most != -least:
            first, *others = _recovery.repeat(
                lambda: _exchange.all_gather(self._job, self._changed)
            )
            self.own |= {label for other in others for label in differences(first, other)}
        self._next_step, self._compared = step + 1 + interval, (step, time.monotonic())

    def at_top_of_loop(self) -> None:
        is_cheap = 2 * self._cost < _MAX_TIME_SHARE * (time.monotonic() - self._watched_at)
        is_due = is_cheap or self._num_watched < _ALWAYS_WATCHED
        self._at_top = self._timed() if is_due else None

    def after_training(self) -> None:
        if self._at_top is not None:
            self._changes_in_step = self._changes_in_step or self._at_top != self._timed()
            self._at_top, self._watched_at = None, time.monotonic()
            self._num_watched += 1

    def is_as_at_top(self) -> bool:
        """For a step that was not watched, it goes by those that were."""
        if self._at_top is None:
            return self._changes_in_step is False
        return self._at_top == self._take()

    def _timed(self) -> Fingerprints:
        start, found = time.monotonic(), self._take()
        self._cost = time.monotonic() - start
        return found
