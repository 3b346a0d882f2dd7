"""What `Checkpoints` does after a death: it saves, or hands its state to the replacements."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import podrun
from podrun import _native, _recovery
from podrun._data import loader as loaders
from podrun._data.loader import BaseLoader
from podrun._data.position import Pass
from podrun._saving.state import State
from podrun._saving.timing import SaveTiming
from podrun._training import consistency


class Survival(_recovery.Saver):
    def __init__(
        self,
        state: State,
        native: _native.Checkpoints,
        timing: SaveTiming,
        peer_copy_every: int | None,
    ) -> None:
        self._state, self._native, self._timing = state, native, timing
        self._before_step: _BeforeStep | None = None
        self._has_counted, self._peer_copy_every = False, peer_copy_every
        _recovery.on_move.append(self._move)

    def close(self) -> None:
        _recovery.on_move.remove(self._move)
        _recovery.disarm(self)
        if not self._timing.peer_copy_every:
            return
        if not (error := sys.exception() or getattr(sys, "last_value", None)):
            _native.report_can_regroup(_native.members(), False)
        elif self._native.save_peer_copies(str(error)) and sys.exception():
            # A survivor's traceback says nothing of the cause.
            raise SystemExit(1)

    def _move(self) -> None:
        self._native.move_to(_native.members())

    def votes(self) -> list[int]:
        is_watched = _recovery.state.saver is self
        return self._state.likeness.votes(self._timing.step + 1) if is_watched else []

    def after_step(self, votes: list[int]) -> None:
        if votes:
            self._state.likeness.compare(self._timing.step, votes)
        elif not self._has_counted and podrun.init().num_instances > 1:
            self._prepare_for_deaths()
        self._has_counted = True

    def _prepare_for_deaths(self) -> None:
        if self._peer_copy_every and (_recovery.state.is_sharded or self._state.is_sharded()):
            self._timing.peer_copy_every = self._peer_copy_every
            _native.report_can_regroup(_native.members(), True)
        else:
            self._state.watch_likeness(self._timing.step)
            _recovery.arm(self)

    def on_batch(self) -> None:
        if _recovery.state.saver is self:
            self._state.likeness.at_top_of_loop()

    def begin_step(self, loader: BaseLoader, of_pass: Pass, is_counted: bool) -> None:
        self.meet()
        is_known = _recovery.state.saver is self and not is_counted
        self._before_step = _BeforeStep(self._state, loader, of_pass) if is_known else None

    def meet(self) -> None:
        if _recovery.state.pending:
            _recovery.arm(self)
            _recovery.meet((self._timing.changes_after_step, loaders.seeds()), self._agree)

    def _agree(self, found: list[Any]) -> None:
        self._timing.count_anew(any(changes for changes, _ in found))
        # A replacement's loaders have drawn their seeds alone, and those of the others hold.
        loaders.set_seeds(found[_recovery.state.veteran][1])
        self._state.watch_likeness(self._timing.step, is_after_join=True)

    def cannot_save(self) -> str | None:
        return _recovery.SHARDED if self._state.is_sharded() else self._state.lacking()

    def on_regroup(self) -> None:
        self._timing.on_regroup()

    def after_training(self) -> None:
        self._state.likeness.after_training()
        self._before_step = None

    def save_before_step(self) -> None:
        before = self._before_step
        if consistency.any_true(
            _native.members(), before is None or not self._state.likeness.is_as_at_top()
        ):
            return
        assert before
        with before.restored():
            self._timing.save_before_step()


class _BeforeStep:
    """What podrun itself changes as a step begins."""

    def __init__(self, state: State, loader: BaseLoader, of_pass: Pass) -> None:
        position = copy.copy(loader._position)
        position.waiting = [*position.waiting]
        self._values: list[tuple[object, str, Any]] = [
            (loader, "_position", position),
            (loader, "_reuse", copy.copy(loader._reuse)),
            (loader, "_origins", loader._origins),
            (of_pass, "trained", of_pass.trained),
            (state.optimizer_steps, "stepped", state.optimizer_steps.stepped),
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        others = [(owner, name, getattr(owner, name)) for owner, name, _ in self._values]
        for owner, name, value in self._values:
            setattr(owner, name, value)
        self._values = others
