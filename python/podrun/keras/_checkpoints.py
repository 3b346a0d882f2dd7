"""The callback that makes a `fit` resume with the bits of an unbroken one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from fractions import Fraction
from typing import Any

import keras

import podrun
from podrun import _global_generators
from podrun.keras._progress import Progress

_finished: set[str] = set()


class Checkpoints(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` from the newest whole checkpoint in `directory`, and saves it from then on.

    The arguments are those of `podrun.Checkpoints`. Each `fit` needs a directory of its own.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every: int | Fraction | timedelta = timedelta(minutes=10),
        keep: int | None = 3,
        all_instances: bool = False,
        start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self._directory = os.path.abspath(directory)
        self._options: dict[str, Any] = {
            "every": every,
            "keep": keep,
            "all_instances": all_instances,
            "start_from": start_from,
        }
        self._is_open = False

    def on_train_begin(self, logs: object = None) -> None:
        if not self._is_open:
            raise ValueError("this callback needs a model that podrun.keras.distribute has seen")


class Store:
    """A `fit`'s side of the checkpoints. Without the callback it does nothing."""

    def __init__(self, settings: Mapping[str, object]) -> None:
        self._podrun_settings = settings
        self.checkpoints: podrun.Checkpoints | None = None
        self._progress: Progress | None = None
        self._metrics: Any = None
        self.saved: dict[str, Any] = {}
        self.generators: dict[str, Any] = {}

    def seed(self, fresh: int) -> int:
        return int(self.saved["data"]["seed"]) if self.saved else fresh

    def follow(self, progress: Progress) -> None:
        self._progress = progress
        if self.saved:
            progress.go_to(self.saved)
            is_between_epochs = self.saved["metrics"] is None
            self._restore(progress, may_stop=is_between_epochs)
            if is_between_epochs:
                self.saved = {}

    def resume_in_epoch(self) -> Any:
        """Undoes what the epoch's second beginning has done. Returns its metrics so far."""
        if not (self.saved and self._progress):
            return None
        self._restore(self._progress, may_stop=True)
        saved, self.saved = self.saved, {}
        return saved["metrics"]

    def after_step(self) -> None:
        if self.checkpoints:
            self.checkpoints.after_step()

    def finish(self) -> None:
        if self.checkpoints and not self.saved:
            self.checkpoints.save()

    def _restore(self, progress: Progress, may_stop: bool) -> None:
        progress.restore(self.saved, may_stop)
        _global_generators.restore(self.generators)

    def _podrun_prepare(self) -> None:
        metrics = self._progress.metrics if self._progress else None
        self._metrics = metrics.so_far() if metrics else None

    def state_dict(self) -> dict[str, Any]:
        return self._progress.state(self._metrics) if self._progress else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.saved = state


@contextmanager
def opened(callbacks: list[Any], settings: Mapping[str, object]) -> Iterator[Store]:
    store, given = Store(settings), [one for one in callbacks if isinstance(one, Checkpoints)]
    if not given:
        yield store
        return
    callback, *more = given
    if more or callback._directory in _finished:
        raise ValueError(
            f"{callback._directory} holds the checkpoints of one `fit`, which a second would take "
            "for its own; give each `fit` one Checkpoints callback, with a directory of its own"
        )
    # Until the data has been read up to its place, the program runs as it did the first time.
    at_start = _global_generators.capture()
    store.checkpoints = podrun.Checkpoints(callback._directory, {"fit": store}, **callback._options)
    try:
        store.generators = _global_generators.capture()
        _global_generators.restore(at_start)
        for logger in callbacks:
            if store.saved and isinstance(logger, keras.callbacks.CSVLogger):
                logger.append = True
        callback._is_open = True
        yield store
        _finished.add(callback._directory)
    finally:
        callback._is_open = False
        store.checkpoints.close()
