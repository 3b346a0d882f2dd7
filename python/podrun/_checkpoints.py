"""Checkpoints of the user's objects, on those of the Rust library."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Mapping
from datetime import timedelta
from fractions import Fraction
from typing import Any, Self

import numpy as np

from podrun import _global_generators, _holders, _native, _state

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_GENERATORS = "podrun.generators"
_SOFTWARE = {"numpy", "torch", "keras", "tensorflow", "jax", "optax"}


class Checkpoints:
    """Resumes `state` from the newest whole checkpoint in `directory`, and saves it from then on.

    All instances make it, and call it, alike. Use it in a `with` block, whose end saves once more.
    Inside, Ctrl-C, SIGTERM, SIGUSR1 and the time limit make the next `after_step` save, and exit.

    Args:
        state: Names for objects with `state_dict` and `load_state_dict` (a model, an optimizer, a
            scheduler, a `Loader`), for dictionaries of your own values or pytrees, and for arrays.
            Each is restored in place. The global random generators are saved too.
        every: Steps, or a time, from one save to the next. `Fraction(len(loader), 3)` is three
            saves in an epoch.
        keep: How many of the newest to keep. None keeps all.
        all_instances: Whether each instance writes a copy, and not only instance 0.
        start_from: Another run's directory, to resume from while `directory` has no checkpoint.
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
    ) -> None:
        steps = every.as_integer_ratio() if isinstance(every, Fraction) else (every, 1)
        period: Any = every if isinstance(every, timedelta) else steps
        keep = sys.maxsize if keep is None else keep
        if not (isinstance(every, timedelta) or all(map(_is_count, steps))) or not _is_count(keep):
            raise ValueError(
                f"{every=} and {keep=} must be whole numbers from 1; every may be a timedelta "
                "or a Fraction"
            )
        self._job, self._state, self._pid = _native.init(), state, os.getpid()
        # What cannot be saved is refused now, and not after hours.
        self._snapshot()
        other = None if start_from is None else os.fspath(start_from)
        self._native, saved = _native.Checkpoints.open(
            self._job, os.fspath(directory), other, period, keep, all_instances, self._settings()
        )
        self._step = self._native.step()
        self._handlers: dict[int, Any] = {}
        atexit.register(self._close_at_exit)
        try:
            if saved:
                tree = _decode(saved)
                _holders.restore(state, tree)
                _global_generators.restore(tree[_GENERATORS])
        except BaseException:
            self.close()
            raise
        if threading.current_thread() is threading.main_thread():
            usual = (signal.SIG_DFL, signal.default_int_handler)
            free = [number for number in _SIGNALS if signal.getsignal(number) in usual]
            self._handlers = {number: signal.signal(number, self._on_signal) for number in free}

    @staticmethod
    def steps(directory: str | os.PathLike[str]) -> list[int]:
        """The steps that are saved in `directory`, in ascending order."""
        return _native.Checkpoints.steps(_native.init(), os.fspath(directory))

    @staticmethod
    def load(
        directory: str | os.PathLike[str], state: Mapping[str, Any], step: int | None = None
    ) -> int | None:
        """Restores `state`, which may be a part of what was saved, and writes nothing.

        It takes `step`, or else the newest. Returns that step, or None if there is no such
        checkpoint that is whole.
        """
        found = _native.Checkpoints.load(_native.init(), os.fspath(directory), step)
        if found is None:
            return None
        _holders.restore(state, _decode(found[1]))
        return found[0]

    @property
    def step(self) -> int:
        """The steps that have been made, those before a resume included."""
        return self._step

    def after_step(self) -> None:
        """Counts a step. If a save is due, copies the state, and writes it in the background."""
        self._step += 1
        if self._native.count_step():
            self._prepare()
            self._native.write(self._snapshot)

    def save(self) -> None:
        """Saves now, and returns once that is on the disk."""
        self._prepare()
        self._native.save(self._snapshot)

    def close(self) -> None:
        """Waits for the last write, and gives the directory and the signals back."""
        atexit.unregister(self._close_at_exit)
        try:
            self._native.close()
        finally:
            while self._handlers:
                signal.signal(*self._handlers.popitem())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                self.save()
        finally:
            self.close()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            try:
                self.close()
            except _native.Error as error:
                # Python ignores an exception here, and would exit with 0.
                print(f"podrun.CheckpointError: {error}", file=sys.stderr, flush=True)
                os._exit(1)

    def _on_signal(self, number: int, _: object) -> None:
        if os.getpid() == self._pid:
            if _native.request_stop(self._job, number) and number == signal.SIGINT:
                raise KeyboardInterrupt
            if number == signal.SIGINT and self._job.instance == 0:
                os.write(2, b"\npodrun: saving after this step; another Ctrl-C does not wait\n")
        # A forked worker must outlive Ctrl-C for the last step, but obey its pool's SIGTERM.
        elif number == signal.SIGTERM:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _settings(self) -> dict[str, str]:
        settings = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}"}
        for name in _SOFTWARE & sys.modules.keys():
            settings[name] = str(sys.modules[name].__version__)
        for name, holder in self._state.items():
            of_holder = getattr(holder, "_podrun_settings", {})
            settings |= {f"{name}'s {setting}": str(value) for setting, value in of_holder.items()}
        return settings

    def _prepare(self) -> None:
        """Runs on all instances before a save; `_snapshot` only on those that write."""
        for holder in self._state.values():
            getattr(holder, "_podrun_prepare", lambda: None)()

    def _snapshot(self) -> tuple[str, _state.Tensors]:
        tree = {name: _holders.content(name, holder) for name, holder in self._state.items()}
        return _state.encode({**tree, _GENERATORS: _global_generators.capture()})


def _decode(saved: _native.Saved) -> dict[str, Any]:
    tensors: _state.Tensors = []
    for name, size in saved.sizes().items():
        saved.read(name, 0, content := bytearray(size))
        tensors.append((name, "", [], content))
    return _state.decode(saved.text, tensors)


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and 1 <= int(value) < 2**63
