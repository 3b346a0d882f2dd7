"""Saves at a point from which a resume continues with the same bits.

A resume enters the loop at its top. So a save at `after_step` is right only if the program changes
nothing from there to its next batch. Where it does, the save waits until the loop asks for that
batch. At an epoch's last step it waits for the next epoch, since the code between them would
otherwise be skipped, or run on an epoch of no batches.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import podrun
from podrun import _native, _phases, _recovery
from podrun._data.loader import BaseLoader
from podrun._data.position import EpochStep
from podrun._debug import debug
from podrun._saving import hand_over, resume
from podrun._saving.loader_order import LoaderOrder
from podrun._saving.parts import Fingerprints
from podrun._saving.state import Snapshot, State
from podrun._training import consistency, messages
from podrun._values.attributes import differences

Point: TypeAlias = Literal["step", "batch", "pass", "use", "end"]
"""Where a save is made: at `after_step`; as the loop asks for a batch; as it starts a pass; as it
trains on a batch; or where the program itself calls `save`."""
Record: TypeAlias = dict[str, Any]
"""What a checkpoint keeps of the loop."""
_FIRST_WATCHED = 16
# A save waits at most this many steps for an inner loop to end, or for the optimizer to step.
_MAX_WAIT_STEPS = 64


@dataclass
class _Written:
    places: list[EpochStep]
    is_temporary: bool = False
    is_by_program: bool = False


@dataclass
class _BetweenSteps:
    """What is known from one `after_step` until the next step's training."""

    loaders: list[BaseLoader] = field(default_factory=list)
    """The loaders that the step has trained on."""
    is_at_end: bool = False
    beginning: list[BaseLoader] = field(default_factory=list)
    """The loaders that have begun a new pass since."""
    ended: EpochStep | None = None
    watched: Fingerprints | None = None
    """The state at `after_step` or `save`, until the loop goes on."""
    changed: set[str] = field(default_factory=set)
    written: _Written | None = None
    is_temporary_wanted: bool = False
    is_for_peer: bool = False
    """Whether a temporary save goes to a peer's memory, and not to the disk."""


class SaveTiming:
    def __init__(
        self,
        job: podrun.Job,
        state: State,
        native: _native.Checkpoints,
        resumed: Mapping[str, Any],
        record: Callable[[Record], Record],
    ) -> None:
        """`record` adds the loop's own fields to those that this class saves."""
        self._job, self._state, self._native, self._record = job, state, native, record
        self.is_wanted = False
        self.peer_copy_every = 0
        self.changes_after_step: bool = resumed.get("is_late", False)
        """Whether the program has changed its state after `after_step`."""
        self.step = self._first_step = native.step()
        self._unsure_step = self.step if resumed.get("point") == "step" else 0
        self._gap, self._waited, self.loader_order = _BetweenSteps(), 0, LoaderOrder()
        self._stop: SystemExit | None = None
        self._is_saved_in_step = self._has_written_for_stop = False
        self._has_regrouped = self._lacks_copy = self._is_last = False

    @property
    def last_loaders(self) -> list[BaseLoader]:
        return self._gap.loaders

    @property
    def is_watching(self) -> bool:
        return self.changes_after_step or self._gap.watched is not None

    def on_regroup(self) -> None:
        """Only the checkpoints that count the steps hear of it, and not those of a best model."""
        self._is_last = _recovery.state.purpose == "save"
        self._has_regrouped = self._lacks_copy = True
        self.is_wanted |= self._is_last

    def count_anew(self, changes_after_step: bool) -> None:
        """Makes a replacement and the others watch the same steps."""
        self._first_step, self._waited, self.changes_after_step = self.step, 0, changes_after_step

    def save_before_step(self) -> None:
        if not consistency.any_true(self._job, self._is_in_mid_update("use", False)):
            self._write("use", are_changes_known=False)

    def end_step(self, loaders: list[BaseLoader]) -> None:
        # A save in mid-step has this step's weights, and not yet its number.
        self.is_wanted |= self._is_saved_in_step
        self._gap = gap = _BetweenSteps(loaders)
        self._is_saved_in_step, self.loader_order.last_asked = False, None
        gap.is_for_peer = bool(self.peer_copy_every) and self.step % self.peer_copy_every == 0
        if not loaders:
            _recovery.forbid_in_place("a step takes no batch from a podrun loader")
            if self.is_wanted or gap.is_for_peer:
                self._save_if_ready("step")
            return
        is_due_next = self._native.is_due_next()
        is_next_the_last = is_due_next and any(one._is_next_the_last() for one in loaders)
        gap.is_temporary_wanted = is_next_the_last or gap.is_for_peer
        gap.is_for_peer &= not is_next_the_last
        is_saved, count = self.is_wanted or gap.is_temporary_wanted, self.step - self._first_step
        is_sampled = count <= _FIRST_WATCHED or consistency.is_due(count)
        if is_saved or (is_sampled and not self.changes_after_step):
            gap.watched = self._state.fingerprints()
        if is_saved:
            gap.is_at_end = True in [one._is_at_end() for one in loaders]
            if not (self.changes_after_step or self.step == 1):
                self._save_if_ready("step")

    def on_batch(self) -> None:
        # With `zip`, the loop asks one loader before it learns that another has ended.
        if not self._gap.is_at_end:
            self.before_next_step("batch")

    def after_last_batch(self) -> None:
        if self.changes_after_step and self.is_wanted and self._is_stopping():
            self._write("batch", is_temporary=True)

    def begin_epoch(self, loader: BaseLoader) -> None:
        self.loader_order.begin(loader)
        self._gap.beginning.append(loader)
        self._gap.is_at_end, self._gap.ended = False, loader._position.last_trained()

    def before_next_step(
        self, point: Point, is_repeat: bool = False, has_epoch_changed: bool = False
    ) -> None:
        """Runs when the loop is back at its top, so the state is what the next step starts from."""
        gap = self._gap
        if gap.watched is not None:
            gap.changed, gap.watched = differences(gap.watched, self._state.fingerprints()), None
            written = gap.written
            # The program's own save may stand below changes that a resume would make again.
            is_unsure = has_epoch_changed and written is not None and written.is_by_program
            is_changed = consistency.any_true(self._job, bool(gap.changed) or is_unsure)
            if is_changed and not gap.beginning:
                self._note_change_after_step()
            if written and (is_changed or written.places != self._places()):
                self._write(point, written.is_temporary)
        if self.is_wanted or gap.is_temporary_wanted:
            self._save_if_ready(point, is_repeat)
        if self._has_regrouped and _recovery.is_short():
            self._while_short(point, is_repeat)
        gap.written = None

    def _while_short(self, point: Point, is_repeat: bool) -> None:
        if point != "pass" and consistency.any_true(
            self._job, self._is_in_mid_update(point, is_repeat)
        ):
            return
        if _recovery.is_hand_over_due():
            self._write(point, is_temporary=True, is_handed_over=True)
        elif self._lacks_copy and _recovery.is_short():
            # The program may yet make a call that needs all instances.
            self._write(point, is_temporary=True)
        elif self.is_wanted:
            self._save_if_ready(point, is_repeat)

    def save(self, in_step: list[BaseLoader], is_watched: bool) -> None:
        """Saves where the program asks for it, which may be anywhere in the loop."""
        if _recovery.state.purpose == "join":
            return
        self.is_wanted = self._is_last
        active = [one for one in in_step or self._gap.loaders if one._position.place]
        finished = self.loader_order.finished(active)
        try:
            with _at(finished):
                take = functools.partial(self._snapshot, "end", bool(active), bool(finished))
                _recovery.repeat(lambda: self._native.save(*take()))
        except SystemExit as stop:
            self._stop = stop
        if self._stop and not is_watched:
            raise self._stop
        if is_watched:
            # A stop waits for the code between here and the next step, which a resume would skip.
            self.is_wanted = self._stop is not None or self._is_last
            self._gap.watched = self._state.fingerprints()
            self._gap.written = _Written(self._places(), is_by_program=True)
            self._is_saved_in_step = bool(in_step)

    def _note_change_after_step(self) -> None:
        # Code that runs every N steps, and is first seen at step 2N, was due at the resume's N too.
        if not self.changes_after_step and self.step == 2 * self._unsure_step:
            messages.not_repeatable(
                "the program changes its state after `after_step`, and may have been stopped "
                f"before it did so in step {self._unsure_step}; call `after_step` last in the step"
            )
        self.changes_after_step = True

    def _save_if_ready(self, point: Point, is_repeat: bool = False) -> None:
        is_waiting = point == "step" and self._gap.is_at_end
        if not is_waiting and point != "pass" and self._waited < _MAX_WAIT_STEPS:
            is_waiting = consistency.any_true(self._job, self._is_in_mid_update(point, is_repeat))
            is_last_look = point != "step" or not self._gap.loaders
            self._waited += is_waiting and is_last_look and self.is_wanted
        debug("a save is due at the point %r; it waits for the loop: %s", point, is_waiting)
        self._gap.is_temporary_wanted = is_waiting and self._gap.is_for_peer
        if not is_waiting:
            self._write(point, is_temporary=not self.is_wanted)
        elif self._is_stopping() and not (self._has_written_for_stop or self._has_own_gradients()):
            # The job may be killed before the wait ends, so write a temporary checkpoint.
            self._has_written_for_stop = True
            self._write(point, is_temporary=True)

    def _is_in_mid_update(self, point: Point, is_repeat: bool) -> bool:
        """Whether a resume would lose count of an inner loop, or of accumulated gradients."""
        for loader in self._gap.loaders if point == "step" or is_repeat else ():
            current, reuse = loader._position.current, loader._reuse
            is_open = current is not None and not current.is_closed
            if reuse.has_inner_loop or (is_open and (is_repeat or reuse.is_repeating)):
                return True
        optimizers = self._state.optimizers()
        is_idle = not any(one.has_stepped() for one in optimizers)
        return is_idle and any(one.may_accumulate() for one in optimizers)

    def _has_own_gradients(self) -> bool:
        """Whether the instances may differ in gradients that wait. Only the first's are saved."""
        is_unseen = self._state.optimizer_steps.is_unseen and podrun.init().num_instances > 1
        return is_unseen and self._is_in_mid_update("use", False)

    def _write(
        self,
        point: Point,
        is_temporary: bool = False,
        are_changes_known: bool = True,
        is_handed_over: bool = False,
    ) -> None:
        if _recovery.state.purpose == "join":
            return
        if not is_temporary:
            self.is_wanted, self._waited, self._has_written_for_stop = False, 0, False
        debug("saving at the point %r of the loop; temporary: %s", point, is_temporary)
        self._gap.written = _Written(self._places(), is_temporary)
        gap = self._gap
        within = {} if gap.beginning else {one: one._position.last_trained() for one in gap.loaders}
        finished = self.loader_order.finished(gap.beginning or gap.loaders)
        take = functools.partial(
            self._snapshot, point, True, bool(finished) or not are_changes_known
        )

        def write() -> Callable[[], Snapshot]:
            prepared = take()
            if is_temporary and gap.is_for_peer and not self._is_stopping():
                self._native.copy_to_peer(prepared[0])
            else:
                self._native.write(*prepared, is_temporary)
            if self._is_last:
                self._native.flush()
            return prepared[0]

        with _at(within | finished), _phases.saving():
            snapshot, self._lacks_copy = _recovery.repeat(write), False
            if is_handed_over and _recovery.is_short():
                _recovery.hand_over(functools.partial(hand_over.send, self.step, snapshot))
        if self._is_last and not is_temporary:
            _recovery.end(self.step)
        if self._stop and not is_temporary:
            raise self._stop

    def _is_stopping(self) -> bool:
        return self._is_last or self._stop is not None or self._native.is_stopping()

    def _snapshot(
        self, point: Point, is_in_epoch: bool, is_unknown: bool
    ) -> tuple[Callable[[], Snapshot], bool]:
        """Prepares a save. See `State.prepare`."""
        if self._has_own_gradients():
            messages.not_repeatable(
                "the optimizer has not applied the last gradients, and a checkpoint cannot hold "
                "each instance's own; let it step before a save, or use `Replicas`"
            )
        own: Record = {"point": point, "is_in_epoch": is_in_epoch}
        own["is_late"] = self.changes_after_step
        # A resume also runs the code around the earlier loaders, whose changes are not known.
        own |= {"changed": None} if is_unknown else {}
        own |= {"after_step": sorted(self._gap.changed), "ended": self._gap.ended}
        return self._state.prepare({resume.NAME: self._record(own)}, bool(self.peer_copy_every))

    def _places(self) -> list[EpochStep]:
        return [one._position.next for one in self._state.loaders() if one._position.is_trained]


@contextmanager
def _at(places: Mapping[BaseLoader, EpochStep | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for loader, place in places.items():
            stack.enter_context(loader._position.at(place))
        yield
