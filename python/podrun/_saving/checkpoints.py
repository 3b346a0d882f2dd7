"""The public `Checkpoints`, built on those of the Rust library."""

import atexit
import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from fractions import Fraction
from typing import Any, NamedTuple, Self

import numpy as np

from podrun import _native, _recovery
from podrun._saving import hand_over
from podrun._saving.loop import LoopTracker
from podrun._saving.resume import Resume
from podrun._saving.signals import StopSignals
from podrun._saving.state import State
from podrun._training import consistency, messages
from podrun._values.decoding import Decoder

_SOFTWARE = {"numpy", "torch", "keras", "tensorflow", "jax", "optax"}


class _Options(NamedTuple):
    start_from: str | None
    every: tuple[int, int] | timedelta
    keep: int
    is_on_all_instances: bool
    settings: dict[str, str]


class Checkpoints:
    """Resumes `state` from the newest whole checkpoint in `directory`, and saves it from then on.

    All instances make it, and call it, alike. Use it in a `with` block, whose end saves once more.
    Inside, Ctrl-C, SIGTERM, SIGUSR1 and the time limit make the next step save, and exit.

    Args:
        state: Names for objects with `state_dict` and `load_state_dict` (a model, an optimizer, a
            scheduler, a `Loader`), for dictionaries of your own values or pytrees, and for arrays.
            Each is restored in place. The global random generators are saved too.
        every: Steps, or a time, from one save to the next. `Fraction(len(loader), 3)` is three
            saves in an epoch.
        keep: How many of the newest to keep. None keeps all.
        all_instances: Whether each instance writes a copy, and not only instance 0.
        start_from: Another run's directory, to resume from while `directory` has no checkpoint.
        peer_copy_every: Steps from one copy of a sharded state in memory to the next. Each
            instance's part goes to a peer, so that the survivors of a death can save it.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        every: int | Fraction | timedelta = timedelta(minutes=10),
        keep: int | None = 3,
        all_instances: bool = False,
        start_from: str | os.PathLike[str] | None = None,
        peer_copy_every: int | None = None,
    ) -> None:
        if not (peer_copy_every is None or _is_count(peer_copy_every)):
            raise ValueError(f"{peer_copy_every=} must be a whole number of steps, from 1")
        steps = every.as_integer_ratio() if isinstance(every, Fraction) else (every, 1)
        period: Any = every if isinstance(every, timedelta) else steps
        keep = sys.maxsize if keep is None else keep
        if not (isinstance(every, timedelta) or all(map(_is_count, steps))) or not _is_count(keep):
            raise ValueError(
                f"{every=} and {keep=} must be whole numbers from 1; every may be a timedelta "
                "or a Fraction"
            )
        self._job, self._pid = _native.members(), os.getpid()
        self._state = State(self._job, state)
        self._signals = StopSignals(_native.init())
        self._loop: LoopTracker | None = None
        with ExitStack() as undo:
            undo.callback(self._state.optimizer_steps.close)
            # What cannot be saved is refused now, and not after hours.
            self._state.fingerprints()
            other = None if start_from is None else os.fspath(start_from)
            options = _Options(other, period, keep, all_instances, self._settings())
            self._native, saved = self._open(os.fspath(directory), options)
            undo.callback(self._native.close)
            self._step = self._native.step()
            is_own = (
                other is None
                or _recovery.state.purpose == "join"
                or self._step not in self.steps(other)
            )
            resumed = Resume(self._job, self._state, Decoder(saved), is_own) if saved else None
            consistency.check_equal(self._job, "their checkpoint", f"step {self._step}")
            self._state.begin()
            self._loop = LoopTracker(self._job, self._state, self._native, resumed, peer_copy_every)
            undo.pop_all()
        atexit.register(self._close_at_exit)
        self._signals.catch()

    def _open(self, directory: str, options: _Options) -> tuple[_native.Checkpoints, Any]:
        if _recovery.state.purpose != "join":
            return _native.Checkpoints.open(self._job, directory, options)
        step, saved = _recovery.take_over(hand_over.receive)
        return _native.Checkpoints.of_replacement(self._job, directory, options, step), saved

    @staticmethod
    def steps(directory: str | os.PathLike[str]) -> list[int]:
        """The steps that are saved in `directory`, in ascending order."""
        return _native.Checkpoints.steps(_native.members(), os.fspath(directory))

    @staticmethod
    def load(
        directory: str | os.PathLike[str], state: Mapping[str, Any], step: int | None = None
    ) -> int | None:
        """Restores `state`, which may be a part of what was saved, and writes nothing.

        It takes `step`, or else the newest. Returns that step, or None if there is no such
        checkpoint that is whole.
        """
        found = _native.Checkpoints.load(_native.members(), os.fspath(directory), step)
        if found is None:
            return None
        with closing((parts := State(_native.members(), state)).optimizer_steps):
            parts.load(Decoder(found[1]))
        return found[0]

    @property
    def step(self) -> int:
        """The steps that have been made, those before a resume included."""
        if self._loop:
            self._loop.on_step_read()
        return self._step

    def after_step(self) -> None:
        """Counts a step. If a save is due, copies the state, and writes it in the background."""
        loop = self._open_loop()
        own = loop.before_count()
        is_due, votes = _recovery.repeat(lambda: self._native.count_step(own))
        self._step += 1
        loop.after_step(is_due, votes)

    def save(self) -> None:
        """Saves now, and returns once that is on the disk."""
        self._open_loop().save(is_last=False)

    def close(self) -> None:
        """Waits for the last write, and gives the directory and the signals back."""
        self._end(is_saved=self._is_save_waiting() and sys.exception() is None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._end(is_saved=error is None or (isinstance(error, SystemExit) and not error.code))

    def _end(self, is_saved: bool) -> None:
        atexit.unregister(self._close_at_exit)
        loop, self._loop = self._loop, None
        with ExitStack() as stack:
            stack.callback(self._signals.restore)
            stack.callback(self._native.close)
            stack.callback(self._state.optimizer_steps.close)
            if loop:
                stack.callback(loop.close)
                if is_saved:
                    loop.save(is_last=True)
                if is_saved or sys.exception() is None:
                    loop.end_if_short(is_saved)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            try:
                has_failed = hasattr(sys, "last_value")
                self._end(is_saved=self._is_save_waiting() and not has_failed)
            except _native.Error as error:
                messages.fail_at_exit(f"podrun.CheckpointError: {error}")

    def _settings(self) -> dict[str, str]:
        settings = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
        for name in _SOFTWARE & sys.modules.keys():
            settings[name] = str(sys.modules[name].__version__)
        for part in self._state.listed():
            settings |= {f"{part.name}'s {key}": str(one) for key, one in part.settings().items()}
        return settings

    def _open_loop(self) -> LoopTracker:
        if self._loop is None:
            raise ValueError("these checkpoints have been closed")
        return self._loop

    def _is_save_waiting(self) -> bool:
        return self._loop is not None and self._loop.is_save_waiting


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and 1 <= int(value) < 2**63
