"""The callback that makes a `fit` resume with the bits of an unbroken one."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from fractions import Fraction
from typing import Any

import keras

import podrun
from podrun import _exchange, _native
from podrun._saving import global_generators
from podrun._saving.parts import Fingerprints, Part
from podrun._values.decoding import Decoder
from podrun.keras import _csv_logs
from podrun.keras._progress import FitProgress, SavedFit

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


class FitCheckpoints(Part):
    """Saves and restores one `fit`. Without the `Checkpoints` callback it does nothing."""

    is_of_weights = True

    def __init__(self, settings: Mapping[str, object], loggers: list[Any]) -> None:
        super().__init__("fit", None)
        self._settings, self._loggers = settings, loggers
        self._log_sizes: list[int] = []
        self.checkpoints: podrun.Checkpoints | None = None
        self._progress: FitProgress | None = None
        self._metrics: Any = None
        self.saved: SavedFit | None = None
        self.generators: dict[str, Any] = {}

    def seed(self, fresh: int) -> int:
        return int(self.saved["data"]["seed"]) if self.saved else fresh

    def follow(self, progress: FitProgress) -> None:
        self._progress = progress
        if self.saved:
            progress.go_to(self.saved)
            is_between_epochs = self.saved["metrics"] is None
            self._restore(progress, self.saved, may_stop=is_between_epochs)
            if is_between_epochs:
                self.saved = None

    def resume_in_epoch(self) -> Any:
        """Undoes the repeated `on_epoch_begin` of a resume. Returns the epoch's metrics so far."""
        if not (self.saved and self._progress):
            return None
        self._restore(self._progress, self.saved, may_stop=True)
        saved, self.saved = self.saved, None
        return saved["metrics"]

    def after_step(self) -> None:
        if self.checkpoints:
            self.checkpoints.after_step()

    def finish(self) -> None:
        if self.checkpoints and not self.saved:
            self.checkpoints.save()

    def _restore(self, progress: FitProgress, saved: SavedFit, may_stop: bool) -> None:
        progress.restore(saved, may_stop)
        global_generators.restore(self.generators)

    def settings(self) -> Mapping[str, object]:
        return self._settings

    def prepare(self) -> None:
        metrics = self._progress.metrics if self._progress else None
        self._metrics = metrics.so_far() if metrics else None
        if self._loggers:
            self._log_sizes = _exchange.broadcast(
                _native.members(), [*map(_csv_logs.size, self._loggers)]
            )

    def content(self) -> Any:
        if not self._progress:
            return {}
        return self._progress.state(self._metrics) | {"log_sizes": self._log_sizes}

    def fingerprints(self) -> Fingerprints:
        """The loop is podrun's own, so there is nothing to watch."""
        return {}

    def restore(
        self, decoder: Decoder, node: Any, extras: Mapping[str, Any], labels: Collection[str] | None
    ) -> None:
        self.saved = SavedFit(decoder, decoder.entries(node))

    def entries(self) -> Mapping[Any, Any]:
        return self._progress.own_of_callbacks() if self._progress else {}

    def set_entries(self, values: Mapping[Any, Any], missing: Collection[Any]) -> None:
        if self.saved:
            self.saved.own, self.saved.missing = values, missing


@contextmanager
def opened(callbacks: list[Any], settings: Mapping[str, object]) -> Iterator[FitCheckpoints]:
    loggers = _csv_logs.loggers(callbacks)
    store = FitCheckpoints(settings, loggers)
    given = [one for one in callbacks if isinstance(one, Checkpoints)]
    if not given:
        yield store
        return
    callback, *more = given
    if more or callback._directory in _finished:
        raise ValueError(
            f"{callback._directory} holds the checkpoints of one `fit`, which a second would take "
            "for its own; give each `fit` one Checkpoints callback, with a directory of its own"
        )
    # The data is replayed with the first run's generators. The saved ones are restored after that.
    at_start = global_generators.capture()
    store.checkpoints = podrun.Checkpoints(callback._directory, {"fit": store}, **callback._options)
    try:
        store.generators = global_generators.capture()
        global_generators.restore(at_start)
        callback._is_open = True
        with ExitStack() as stack:
            sizes = dict(enumerate(store.saved["log_sizes"] or ())) if store.saved else {}
            for index, logger in enumerate(loggers if store.saved else ()):
                stack.enter_context(_csv_logs.resumed(logger, sizes.get(index)))
            yield store
        _finished.add(callback._directory)
    finally:
        callback._is_open = False
        store.checkpoints.close()
