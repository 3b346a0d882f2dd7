"""Follows the user's loop, and saves at a point from which a resume goes on alike.

A resume enters the loop at its top. So a save at `after_step` is right only if the program changes
nothing from there to its next batch. Where it does, the save waits until the loop asks for that
batch. At an epoch's last step it waits for the next epoch, since the code between them would
otherwise be skipped, or run on an epoch of no batches.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

import podrun
from podrun._data import loader as loaders
from podrun._data.loader import BaseLoader
from podrun._data.position import Pass
from podrun._saving.epochs import Epochs
from podrun._saving.parts import Marks
from podrun._saving.resume import Resume
from podrun._saving.state import State
from podrun._training import alike, notes
from podrun._training.batch import Batch
from podrun._values.attributes import differences

Point: TypeAlias = Literal["step", "batch", "pass", "use", "end"]
"""At `after_step`; as the loop asks for a batch, or for an epoch's first; as it trains on one;
or where the program itself asks for a save."""
_FIRST_WATCHED = 16
# So many steps may a save wait for an inner loop to end, or for the optimizer to step.
_LONGEST_WAIT = 64


class Store(Protocol):
    @property
    def step(self) -> int: ...

    def _is_stopping(self) -> bool: ...

    def _is_due_next(self) -> bool: ...

    def _write(self, record: dict[str, Any], is_temporary: bool = False) -> None: ...


class Loop:
    def __init__(self, job: podrun.Job, state: State, store: Store, resume: Resume | None) -> None:
        self._job, self._state, self._store, self._resume = job, state, store, resume
        self.thread = threading.get_ident()
        marks = state.marks()
        self._epochs = Epochs(state, marks)
        record = resume.record if resume else {}
        if resume:
            resume.begin(marks)
        if record:
            self._epochs.go_on_from(record)
        else:
            for loader in state.listed_loaders():
                loader._position.hold()
        self._is_late: bool = record.get("is_late", False)
        """Whether the program has changed its state after `after_step`."""
        self._counts_first: bool = record.get("counts_first", False)
        """Whether `after_step` stands above the step."""
        self._is_counted = self._is_first_claimed = self._is_new_epoch = False
        self._unsure_step = store.step if record.get("point") == "step" else 0
        self._first_step, self._has_trained = store.step, False
        self._in_step: list[BaseLoader] = []
        self._in_last_step: list[BaseLoader] = []
        self._watched: Marks | None = None
        """The state at the last `after_step` or `save`, until the loop goes on."""
        self._written_at: list[Any] | None = None
        """The loaders' positions, if that state has been written."""
        self._after_step: set[str] = set()
        self.is_wanted = self._is_temporary_wanted = self._is_at_end = False
        self._is_saved_in_step = self._is_written_temporary = self._has_written_for_stop = False
        self._waited = 0
        self._unchanged_record: dict[str, Any] = {}
        """That of the resumed checkpoint, for a run that saves before its first step."""
        for other in loaders.followers:
            other.end_resume()
        loaders.followers.append(self)

    def close(self) -> None:
        with suppress(ValueError):
            loaders.followers.remove(self)
        self._release_loaders()
        self._resume = None

    def before_count(self) -> None:
        """The last chance to save a step that was counted before it was made."""
        self._end_counted_step()
        if self._counts_first and self._has_trained:
            self._go_on("use")

    def after_step(self, is_due: bool) -> None:
        # A save in mid-step has this step's weights, and not yet its number.
        self.is_wanted |= is_due or (self._written_at is not None and self._is_saved_in_step)
        if self._counts_first:
            self._is_counted = True
        else:
            self._end_step()

    def _end_counted_step(self) -> None:
        if self._is_counted and self._in_step:
            self._is_counted = False
            self._end_step()

    def _end_step(self) -> None:
        trained, self._in_step = self._in_step or self._claim_batches(), []
        self.end_resume()
        self._in_last_step = trained
        self._watched, self._written_at, self._after_step = None, None, set()
        self._is_saved_in_step = self._is_at_end = self._is_new_epoch = False
        if not trained:
            if self.is_wanted:
                self._write("step")
            return
        self._tell_parts(trained)
        count = self._store.step - self._first_step
        self._is_temporary_wanted = self._store._is_due_next() and any(
            one._is_next_the_last() for one in trained
        )
        is_saved = self.is_wanted or self._is_temporary_wanted
        if is_saved or (not self._is_late and (count <= _FIRST_WATCHED or alike.is_due(count))):
            self._watched = self._state.marks()
        if is_saved:
            self._is_at_end = any([one._is_at_end() for one in trained])  # noqa: C419 - each is collective
            if not (self._is_late or self._store.step == 1):
                self._save_if_ready("step")

    def save(self, write: Callable[[dict[str, Any]], None], is_last: bool) -> None:
        """Where the program asks for it, which may be anywhere."""
        self.end_resume(is_untouched=not self._has_trained)
        if is_last and not self._in_step:
            self._leave_finished_epochs()
        self._state.modes.is_in_loop = False
        try:
            self.is_wanted = False
            write(self._record("end"))
        finally:
            self._state.modes.is_in_loop = self._has_trained
        if not is_last and self._has_trained and self._store.step:
            self._watched, self._written_at = self._state.marks(), self._places()
            self._is_saved_in_step = bool(self._in_step)

    def end_resume(self, is_untouched: bool = False) -> None:
        if resume := self._resume:
            self._resume = None
            resume.finish()
            self._unchanged_record = resume.record if is_untouched else {}

    def on_access(self, loader: BaseLoader, is_epoch_read: bool = False) -> None:
        if self._state.unlisted.is_expected(loader):
            self._note_unlisted(loader)
        if is_epoch_read and not self._has_trained:
            self._epochs.begin_loop()
            if self._resume:
                self._resume.begin_loop()

    def lists(self, loader: BaseLoader) -> bool:
        return loader in self._state.listed_loaders()

    def before_pass(self, loader: BaseLoader) -> None:
        if self._resume:
            self._resume.before_pass(loader)

    def on_pass(self, loader: BaseLoader, begun: Pass, is_by_for: bool) -> None:
        if not self._has_trained:
            if self._resume:
                self._resume.on_pass(loader, begun, is_by_for)
            if not (self._resume and self._resume.is_in_epoch):
                self._epochs.begin(is_first=True)
            return
        self._end_counted_step()
        position = loader._position
        is_next_epoch = begun.is_expected and position.is_trained and not self._in_step
        if is_next_epoch and not position.has_untrained_batches():
            self._begin_epoch(loader, begun, "pass")

    def on_batch(self, loader: BaseLoader) -> None:
        self._end_counted_step()
        # With `zip`, the loop asks one loader before it learns that another has ended.
        if not (self._in_step or self._is_at_end):
            self._go_on("batch")

    def after_pass(self, loader: BaseLoader, ended: Pass) -> None:
        # What cannot be saved is refused at the next save, where the error can be raised.
        with suppress(TypeError):
            self._epochs.end()
        is_at_end = ended.is_exhausted and ended.handed_out == ended.trained and not self._in_step
        if is_at_end and self._is_late and self.is_wanted and self._store._is_stopping():
            self._write("batch", is_temporary=True)

    def on_training(self, loader: BaseLoader, of_pass: Pass, batch: Batch) -> None:
        if not self._has_trained:
            self.on_access(loader)
            if self._resume:
                self._resume.on_training(loader, of_pass, batch)
            self._begin_training()
        if self._is_first_claimed:
            self._is_first_claimed = False
            if batch._step < of_pass.trained:
                self._counts_first = self._is_counted = self._is_late = True
        if not self._in_step:
            if (
                of_pass is not loader._position.current
                and not of_pass.is_announced
                and self._in_last_step
            ):
                self._note_unlisted(loader)
                of_pass.is_expected, loader._position.place = True, (of_pass.epoch, batch._step)
                self._begin_epoch(loader, of_pass, "use")
            else:
                self._go_on("use", is_repeat=loader._repeats.is_last(of_pass, batch))
            self._state.optimizer_steps.begin_step()
        if loader not in self._in_step:
            self._note_unlisted(loader)
            self._in_step.append(loader)

    def _note_unlisted(self, loader: BaseLoader) -> None:
        if not any(one.lists(loader) for one in loaders.followers):
            self._state.unlisted.add(loader)

    def _begin_training(self) -> None:
        self.end_resume()
        self._has_trained, self._unchanged_record = True, {}
        self._state.unlisted.last_lasting = loaders.next_serial()
        self._epochs.begin_training()
        self._state.modes.begin_training()
        self._release_loaders()

    def _release_loaders(self) -> None:
        for loader in self._state.listed_loaders():
            loader._position.is_held = False

    def _claim_batches(self) -> list[BaseLoader]:
        """A step in which podrun saw no training has still used the batch that it was given."""
        claimed = []
        for loader in self._state.loaders():
            if found := loader._position.untrained():
                loader._train(*found)
                claimed.append(loader)
        self._is_first_claimed = bool(claimed) and not self._has_trained
        if self._is_first_claimed:
            self._begin_training()
        return claimed

    def _tell_parts(self, trained: list[BaseLoader]) -> None:
        for loader in self._state.loaders():
            if loader in trained:
                loader._repeats.end_step()
            else:
                loader._position.leave_closed_pass()
        if self._state.optimizer_steps.stepped:
            for optimizer in self._state.optimizers():
                optimizer.check_not_superseded()

    def _begin_epoch(self, loader: BaseLoader, begun: Pass, point: Point) -> None:
        begun.is_announced, self._is_at_end, self._is_new_epoch = True, False, True
        for other in self._state.loaders():
            if other is not loader:
                other._position.leave_closed_pass()
        self._state.unlisted.drop_finished(loader)
        self._epochs.begin(is_first=False)
        last = loader._position.current
        self._go_on(point, ended=last and (last.epoch, last.trained))

    def _go_on(self, point: Point, ended: Any = None, is_repeat: bool = False) -> None:
        """The loop has come round, so the state is what the next step starts from."""
        if self._is_counted:
            return
        watched, self._watched = self._watched, None
        written_at, self._written_at = self._written_at, None
        if watched is not None:
            self._after_step = differences(watched, self._state.marks())
            is_changed = self._vote(bool(self._after_step))
            if is_changed and not self._is_new_epoch and not self._is_saved_in_step:
                self._become_late()
            if written_at is not None and (is_changed or written_at != self._places()):
                self._write(point, self._is_written_temporary, ended)
                self._written_at = None
        if self.is_wanted or self._is_temporary_wanted:
            self._save_if_ready(point, ended, is_repeat)
            self._written_at = None

    def _become_late(self) -> None:
        # Code that runs every N steps, and first at step 2N here, was due at the resume too.
        if not self._is_late and self._store.step == 2 * self._unsure_step:
            notes.not_repeatable(
                "the program changes its state after `after_step`, and may have been stopped "
                f"before it did so in step {self._unsure_step}; call `after_step` last in the step"
            )
        self._is_late = True

    def _save_if_ready(self, point: Point, ended: Any = None, is_repeat: bool = False) -> None:
        is_waiting = point == "step" and self._is_at_end
        if not is_waiting and point != "pass" and self._waited < _LONGEST_WAIT:
            is_waiting = self._vote(self._is_in_mid_update(point, is_repeat))
            self._waited += is_waiting and point != "step"
        if self.is_wanted and not is_waiting:
            self._write(point, ended=ended)
        elif not is_waiting or (self._store._is_stopping() and not self._has_written_for_stop):
            # The wait may last longer than the job.
            self._has_written_for_stop = is_waiting
            self._write(point, is_temporary=True, ended=ended)
        self._is_temporary_wanted = False

    def _is_in_mid_update(self, point: Point, is_repeat: bool) -> bool:
        """Whether a resume would lose count of an inner loop, or of accumulated gradients."""
        if point == "step" or is_repeat:
            for loader in self._in_last_step:
                current, repeats = loader._position.current, loader._repeats
                is_open = current is not None and not current.is_closed
                if repeats.has_inner_loop or (is_open and (is_repeat or repeats.is_repeating)):
                    return True
        optimizers = self._state.optimizers()
        is_idle = not any(one.has_stepped() for one in optimizers)
        return is_idle and any(one.waiting_gradients() for one in optimizers)

    def _leave_finished_epochs(self) -> None:
        """After a `break` at an epoch's last step, the code below the loop may not have run."""
        if not self._has_trained:
            for loader in self._state.listed_loaders():
                loader._position.count_held_pass()
        elif self._epochs.has_tail is False or self._vote(self._epochs.has_changed_since_end()):
            for loader in self._in_last_step:
                if loader._is_known_at_end():
                    loader._position.leave_closed_pass()

    def _write(self, point: Point, is_temporary: bool = False, ended: Any = None) -> None:
        if not is_temporary:
            self.is_wanted, self._waited, self._has_written_for_stop = False, 0, False
        self._written_at, self._is_written_temporary = self._places(), is_temporary
        with ExitStack() as stack:
            for loader in self._in_last_step if not self._is_new_epoch else ():
                stack.enter_context(loader._position.in_pass())
            self._store._write(self._record(point, ended), is_temporary)

    def _record(self, point: Point, ended: Any = None) -> dict[str, Any]:
        """A checkpoint that counts no steps, such as one of the best model, is of no loop."""
        if not (self._has_trained and self._store.step):
            return self._unchanged_record
        is_in_epoch = point != "end" or any(
            one._position.place for one in self._in_step or self._in_last_step
        )
        return self._epochs.record() | {
            "point": point,
            "is_in_epoch": is_in_epoch,
            "is_late": self._is_late,
            "counts_first": self._counts_first,
            "after_step": sorted(self._after_step),
            "ended": ended,
        }

    def _places(self) -> list[Any]:
        return [one._position.next for one in self._state.loaders() if one._position.is_trained]

    def _vote(self, own: bool) -> bool:
        return (
            own
            if self._job.num_instances == 1
            else bool(self._job.all_reduce(np.array([int(own)]), "max")[0])
        )
