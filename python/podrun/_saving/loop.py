"""Follows the user's loop: turns what the loaders and `after_step` report into steps and epochs."""

import sys
import threading
import weakref
from contextlib import suppress

import podrun
from podrun import _native, _recovery
from podrun._data import loader as loaders
from podrun._data.loader import BaseLoader
from podrun._data.position import Pass
from podrun._saving.epoch_changes import EpochChanges
from podrun._saving.resume import Resume
from podrun._saving.state import State
from podrun._saving.survival import Survival
from podrun._saving.timing import Point, Record, SaveTiming
from podrun._training import consistency, messages
from podrun._training.batch import Batch


class LoopTracker:
    def __init__(
        self,
        job: podrun.Job,
        state: State,
        native: _native.Checkpoints,
        resume: Resume | None,
        peer_copy_every: int | None,
    ) -> None:
        self._job, self._state, self._resume = job, state, resume
        self.thread = threading.get_ident()
        self._resumed = resume.record if resume else {}
        """The checkpoint's record, until this run has made a step."""
        self._epochs = EpochChanges(state)
        self._timing = SaveTiming(job, state, native, self._resumed, self._record)
        self._survival = Survival(state, native, self._timing, peer_copy_every)
        self._counts_first: bool = self._resumed.get("counts_first", False)
        """Whether the program calls `after_step` above the step, and not below it."""
        self._is_counted = self._is_first_claimed = self._has_trained = False
        self._passes = weakref.WeakSet[Pass]()
        """Those that have begun, or been trained on, since the checkpoints were opened."""
        self._in_step: list[BaseLoader] = []
        """The loaders that have been trained on since the last step ended."""
        if self._resumed:
            self._epochs.load_record(self._resumed)
        else:
            for loader in state.listed_loaders():
                loader._position.await_first_step()
        if loaders.listeners or _recovery.state.saver:
            _recovery.forbid_in_place("the program has several checkpoint directories open")
        loaders.listeners.append(self)
        for one in loaders.listeners:
            one.on_open(max(other.step for other in loaders.listeners))

    @property
    def step(self) -> int:
        return self._timing.step

    @property
    def is_save_waiting(self) -> bool:
        return self._timing.is_wanted

    def close(self) -> None:
        loaders.listeners.remove(self)
        self._release_loaders()
        self._resume = None
        self._survival.close()

    def on_step_read(self) -> None:
        if self._resume:
            self._resume.is_step_read = True

    def before_count(self) -> list[int]:
        """Returns the votes whose greatest `after_step` takes."""
        # This is the last chance for the pending save of a step that was counted early.
        self._end_counted_step()
        if self._counts_first and self._has_trained and not self._is_counted:
            self._timing.before_next_step("use")
        return self._survival.votes()

    def after_step(self, is_due: bool, votes: list[int]) -> None:
        self._timing.step += 1
        self._timing.is_wanted |= is_due
        self._survival.after_step(votes)
        if self._counts_first:
            self._is_counted = True
        else:
            self._end_step()

    def end_if_short(self, is_saved: bool) -> None:
        _recovery.end_if_short(self._survival, self.step if is_saved else None)

    def save(self, is_last: bool) -> None:
        if is_last:
            if self._resume:
                self._resume.end_without_step()
            self._end_resume()
            self._survival.meet()
        elif self._in_step and self.step and sys.exception():
            messages.warn_now(
                "the step is half done, so it is not saved; the last checkpoint stands"
            )
            return
        elif self._resume and self._resume.is_unfinished:
            # This step is on the disk, and the state may hold changes that are yet to be undone.
            self._timing.is_wanted = True
            return
        if is_last and not self._in_step:
            self._leave_finished_epochs()
        with self._state.modes.outside_loop():
            self._timing.save(self._in_step, not is_last and self._has_trained and self.step > 0)

    def lists(self, loader: BaseLoader) -> bool:
        return loader in self._state.listed_loaders()

    def on_open(self, latest_step: int) -> None:
        """A program may have several directories, as for its best model. The latest one resumes."""
        if self.step < latest_step:
            self._end_resume()
        elif self._resume:
            self._resume.begin(self._state.fingerprints())

    def on_access(self, loader: BaseLoader, is_epoch_read: bool = False) -> None:
        if self._state.unlisted.is_expected(loader):
            self._note_unlisted(loader)
        if is_epoch_read and not loader._position.place:
            self._timing.loader_order.last_asked = loader
        if is_epoch_read and not self._has_trained:
            self._epochs.begin_loop()
            if self._resume:
                self._resume.begin_loop()

    def before_pass(self, loader: BaseLoader) -> None:
        if self._resume:
            self._resume.before_pass(loader)

    def on_pass(self, loader: BaseLoader, begun: Pass, is_for_loop: bool) -> None:
        self._passes.add(begun)
        if begun.is_expected or not self._has_trained:
            self._epochs.is_for_loop = is_for_loop
        if not self._has_trained:
            if self._resume:
                self._resume.on_pass(loader, begun, is_for_loop)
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
        if not (self._in_step or self._is_counted):
            self._timing.on_batch()
            self._survival.on_batch()

    def after_pass(self, loader: BaseLoader, ended: Pass) -> None:
        # The garbage collector may end an earlier training's pass at any time.
        if ended not in self._passes:
            return
        # What cannot be saved is refused at the next save, where the error can be raised.
        with suppress(TypeError):
            self._epochs.end()
        if ended.is_exhausted and ended.delivered == ended.trained and not self._in_step:
            self._timing.after_last_batch()

    def on_training(self, loader: BaseLoader, of_pass: Pass, batch: Batch) -> None:
        self._passes.add(of_pass)
        if not self._has_trained:
            self.on_access(loader)
            if self._resume:
                self._resume.on_training(loader, of_pass, batch)
            self._begin_training()
        self._state.stale_state.on_training(batch._weight)
        if self._is_first_claimed and batch._step < of_pass.trained:
            self._counts_first = self._is_counted = self._timing.changes_after_step = True
        self._is_first_claimed = False
        if loader not in self._in_step:
            self._note_unlisted(loader)
            if not self._in_step:
                self._begin_step(loader, of_pass, batch)
            self._in_step.append(loader)

    def _begin_training(self) -> None:
        self._end_resume()
        self._has_trained, self._resumed = True, {}
        self._state.unlisted.first_temporary_serial = loaders.next_serial()
        self._timing.loader_order.add_resumed(self._state.loaders())
        self._timing.loader_order.last_asked = None
        self._epochs.begin_training()
        self._state.modes.begin_training()
        self._release_loaders()

    def _begin_epoch(self, loader: BaseLoader, begun: Pass, point: Point) -> None:
        begun.is_announced = True
        for other in self._state.loaders():
            if other is not loader:
                other._position.leave_closed_pass()
        self._state.unlisted.drop_finished(loader)
        self._epochs.begin(is_first=False)
        self._timing.begin_epoch(loader)
        if not self._is_counted:
            self._timing.before_next_step(point, has_epoch_changed=self._epochs.changed != set())

    def _begin_step(self, loader: BaseLoader, of_pass: Pass, batch: Batch) -> None:
        is_new = of_pass is not loader._position.current and not of_pass.is_announced
        if is_new and self._timing.last_loaders:
            of_pass.is_expected, loader._position.place = True, (of_pass.epoch, batch._step)
            self._begin_epoch(loader, of_pass, "use")
        else:
            if is_new:
                self._timing.loader_order.begin(loader)
            if not self._is_counted:
                self._timing.before_next_step("use", loader._reuse.is_last(of_pass, batch))
        self._survival.begin_step(loader, of_pass, self._is_counted)
        self._state.optimizer_steps.begin_step()

    def _end_step(self) -> None:
        self._state.optimizer_steps.end_step(is_seen=bool(self._in_step))
        trained, self._in_step = self._in_step or self._claim_batches(), []
        self._end_resume()
        self._resumed = {}
        for loader in self._state.loaders() if trained else ():
            if loader in trained:
                loader._reuse.end_step()
            else:
                loader._position.leave_closed_pass()
        if self._state.optimizer_steps.stepped:
            for optimizer in self._state.optimizers():
                optimizer.check_not_superseded()
        self._timing.end_step(trained)
        self._epochs.end_step(self._timing.is_watching)

    def _end_counted_step(self) -> None:
        if self._is_counted and self._in_step:
            self._is_counted = False
            self._end_step()

    def _end_resume(self) -> None:
        if resume := self._resume:
            self._resume = None
            resume.finish()

    def _claim_batches(self) -> list[BaseLoader]:
        """Marks the delivered batches as trained on, in a step in which podrun saw no training."""
        claimed = []
        for loader in self._state.loaders():
            if found := loader._position.untrained():
                loader._train(*found)
                claimed.append(loader)
        self._is_first_claimed = bool(claimed) and not self._has_trained
        if self._is_first_claimed:
            self._begin_training()
        return claimed

    def _leave_finished_epochs(self) -> None:
        """After a `break` at an epoch's last step, the code below the loop may not have run."""
        epochs = self._epochs
        if not self._has_trained:
            for loader in self._state.listed_loaders():
                loader._position.count_untrained_pass()
        elif consistency.any_true(
            self._job, epochs.changes_between_epochs is False or epochs.has_changed_since_end()
        ):
            for loader in self._timing.last_loaders:
                if loader._is_known_at_end():
                    loader._position.leave_closed_pass()

    def _note_unlisted(self, loader: BaseLoader) -> None:
        if not any(one.lists(loader) for one in loaders.listeners):
            self._state.unlisted.add(loader)

    def _release_loaders(self) -> None:
        for loader in self._state.listed_loaders():
            loader._position.awaits_first_step = False

    def _record(self, of_timing: Record) -> Record:
        """Returns the loop's record. A checkpoint without steps, as of a best model, adds none."""
        if not (self._has_trained and self.step):
            return self._resumed
        record = self._epochs.record() | of_timing | {"counts_first": self._counts_first}
        if record["point"] not in ("step", "end"):
            record |= self._epochs.record_of_draws()
        # The code above `after_step` has run, and its changes cannot be told from the last step's.
        is_unwatched = self._counts_first and record["point"] == "use"
        return record | {"changed": None} if is_unwatched else record
