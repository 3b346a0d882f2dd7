"""Where training stands in a loader's data.

A loader hands out more than is trained on: a wrapper reads ahead, a loop breaks at its top, and an
evaluation makes a pass of its own. So the position moves when a batch is trained on. Only a loader
that has never been trained on, such as one for validation, counts every pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import podrun
from podrun._data.source import Reading
from podrun._training.batch import Batch

Place: TypeAlias = tuple[int, int]
"""An epoch and a step in it."""
_VARYING = 0
_MOST_PASSES_AHEAD = 16


@dataclass(eq=False)
class Pass:
    epoch: int
    first_step: int
    site: int
    """Of the code that began it."""
    is_expected: bool = False
    """Whether it is taken for an epoch, also before it is trained on."""
    is_announced: bool = False
    """Whether the checkpoints have taken it for the start of an epoch."""
    handed_out: int = 0
    trained: int = 0
    """This and `handed_out` are the steps after the last such batch, or 0."""
    is_evaluated: bool = False
    is_exhausted: bool = False
    is_closed: bool = False
    is_cycled: bool = False
    """Whether `itertools.cycle` reads it, after a resume."""
    reading: Reading | None = None
    ahead: Batch | None = None
    """Read to see whether the stream goes on."""


class Position:
    def __init__(self) -> None:
        self.start: Place = (0, 0)
        """Where the next pass starts."""
        self.place: Place | None = None
        """The next batch, during a pass and after a `break` out of one."""
        self._chosen: Place = (0, 0)
        """What `start` was last set to from outside."""
        self.resumed_at: Place | None = None
        self.is_trained = False
        self.is_held = False
        """Whether checkpoints wait for the first step. Passes before that are no epochs."""
        self.current: Pass | None = None
        """The last that was trained on."""
        self.waiting: list[Pass] = []
        """Those that began after it."""
        self.sites: set[int] = set()
        self.reads_ahead = False
        self.cut: int | None = None
        """The step at which the loop ends every epoch early, as `islice` does."""
        self.unsure: tuple[int, int] | None = None
        """The steps of a resumed pass that ran while the cut was unknown."""

    @property
    def next(self) -> Place:
        return self.place or self.start

    @property
    def counts_all(self) -> bool:
        return not (self.is_trained or self.is_held)

    def go_to(self, start: Place) -> None:
        self.start = self._chosen = start
        self.place = None

    def hold(self) -> None:
        self.is_held = True
        if not self.is_trained:
            self.go_to(self._chosen)

    def count_held_pass(self) -> None:
        """For a program that ends without a step: it has used what it has read."""
        last = self.waiting[-1] if self.is_held and not self.is_trained and self.waiting else None
        if last and not last.is_evaluated:
            done = max(last.handed_out, last.first_step)
            self.go_to((last.epoch + 1, 0) if last.is_exhausted else (last.epoch, done))

    def begin(self, site: int, is_evaluation: bool) -> Pass:
        if self.counts_all:
            begun = Pass(*self.start, site, is_expected=True)
            self.place, self.start = self.start, (begun.epoch + 1, 0)
        elif is_evaluation:
            return Pass(self.next[0], 0, site, is_evaluated=True)
        else:
            last = self.waiting[-1] if self.waiting else None
            # A wrapper may read whole epochs before the first of their batches is trained on.
            is_read_whole = last and last.is_exhausted and not (last.is_evaluated or self.sites)
            if last and is_read_whole and (last.site, last.epoch) == (site, self.start[0]):
                last.is_expected, self.start = True, (last.epoch + 1, 0)
            begun = Pass(*self.start, site, is_expected=site in self.sites)
            if begun.is_expected:
                self._learn_cut(site)
                self.place = None
        expected = [one for one in self.waiting if one.is_expected and not one.is_evaluated]
        self.waiting = [*expected[-_MOST_PASSES_AHEAD:], begun]
        return begun

    def hand_out(self, one: Pass, step: int) -> None:
        one.handed_out = step + 1
        if self.counts_all:
            self.place = (one.epoch, step + 1)

    def end(self, one: Pass) -> None:
        one.is_closed = True
        if self.counts_all:
            if one.is_exhausted or one.is_evaluated:
                self.place = None
        elif one.is_exhausted and (one is self.current or not one.is_evaluated):
            is_empty_rest = one.first_step > 0 and not one.handed_out
            if one is self.current or one.is_expected or is_empty_rest:
                self.place = None
                if one is not self.current and self.start[0] == one.epoch:
                    self.start = (one.epoch + 1, 0)

    def train(self, one: Pass, step: int) -> None:
        if one is not self.current:
            self._learn_cut(one.site)
            if self.start[0] <= one.epoch:
                self.start = (one.epoch + 1, 0)
            if one in self.waiting:
                del self.waiting[: self.waiting.index(one) + 1]
            self.current, self.is_trained = one, True
            self.sites.add(one.site)
        self.reads_ahead |= one.handed_out > step + 1 or one.is_closed
        one.trained = step + 1
        self.place = (
            None if one.is_exhausted and one.trained == one.handed_out else (one.epoch, step + 1)
        )

    def last_trained(self) -> Place | None:
        """The place after the last batch that was trained on, within that batch's epoch."""
        return (self.current.epoch, self.current.trained) if self.current else None

    def end_of_pass(self) -> Place | None:
        """None while the loop is still in that pass, or has begun another."""
        is_over = (
            self.current and self.current.is_closed and all(one.is_closed for one in self.waiting)
        )
        return self.last_trained() if is_over else None

    @contextmanager
    def at(self, place: Place | None) -> Iterator[None]:
        """For a save before the code below the loop has run, also if the pass has been read out."""
        present, self.place = self.place, place or self.place
        try:
            yield
        finally:
            self.place = present

    def leave_closed_pass(self) -> None:
        """Training goes on, so nothing comes back to a pass that the loop has left."""
        last = self.waiting[-1] if self.counts_all and self.waiting else self.current
        is_held_back = last and self.reads_ahead and last.handed_out > last.trained
        if last and last.is_closed and not is_held_back and self.next[0] == last.epoch:
            self.place = None

    def untrained(self) -> tuple[Pass, int] | None:
        """The oldest batch that has been handed out and not used, unless a wrapper holds it."""
        for one in filter(None, (self.current, *self.waiting[-1:])):
            step = max(one.trained, one.first_step)
            if one.handed_out > step and not (one.is_evaluated or self.reads_ahead):
                return one, step
        return None

    def has_untrained_batches(self) -> bool:
        """Whether a wrapper holds batches from before the newest pass."""
        earlier = [one for one in (self.current, *self.waiting[:-1]) if one]
        return self.reads_ahead and any(one.handed_out > one.trained for one in earlier)

    def unfinished(self) -> list[tuple[Pass, int]]:
        """The passes that a resume makes again, each with the steps that are done."""
        passes = [one for one in (self.current, *self.waiting) if one]
        expected = [one for one in passes if one is self.current or one.is_expected]
        epoch, step = self.next
        return [(one, step if one.epoch == epoch else 0) for one in expected if one.epoch >= epoch]

    def resumed_steps(self) -> tuple[int, int] | None:
        """The first step and the end of a resumed pass whose cut is unknown."""
        last, earlier = self.current, self.unsure
        if self.cut is not None or last is None or not last.first_step or last.is_cycled:
            return earlier
        is_longer = earlier is None or earlier[1] < last.trained
        return (last.first_step, last.trained) if is_longer else earlier

    def _learn_cut(self, site: int) -> None:
        last = self.current
        if last is None or last.site != site or last.is_cycled:
            return
        if last.first_step:
            self.unsure = self.resumed_steps()
            return
        steps = _VARYING if last.is_exhausted else last.trained
        self.cut = steps if self.cut in (None, steps) else _VARYING
        first, end = self.unsure or (0, 0)
        self.unsure = None
        if self.cut and end > self.cut >= end - first:
            raise podrun.CheckpointError(
                f"the loop ends each epoch after {self.cut} batches, and after the resume it "
                f"counted them from the middle of one, so that epoch had {end}; count with "
                "`checkpoints.step`, or give the loader a sampler of that length, and start anew"
            )
