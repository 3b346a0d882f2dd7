"""One call that logs to the run record, MLPerf's log, Weights & Biases and TensorBoard."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, Self, SupportsFloat

from podrun import _native, _recovery
from podrun._checks import check_int
from podrun._log.tensorboard import TensorBoard
from podrun._log.wandb import WeightsAndBiases


class _Dashboard(Protocol):
    def add(self, step: int, metrics: dict[str, float]) -> None: ...
    def close(self, has_failed: bool) -> None: ...


class Log:
    """Logs a run. All instances make it, and call it, alike, and only instance 0 writes.

    Args:
        mlperf: Whether events are printed, as `:::MLLOG` lines.
        wandb: Whether metrics go to Weights & Biases; or arguments for `wandb.init`. Without a
            login or a connection, the run is kept offline.
        tensorboard: A directory for TensorBoard's files.
        settings: The run's hyperparameters, for those two.
    """

    def __init__(
        self,
        *,
        mlperf: bool = False,
        wandb: bool | Mapping[str, Any] = False,
        tensorboard: str | os.PathLike[str] | None = None,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        self._job, self._prints_events = _native.init(), mlperf
        if mlperf:
            _recovery.forbid_in_place("MLPerf's events wait for all instances")
        self._dashboards: list[_Dashboard] = []
        self._step, self._is_closed = 0, False
        if self._job.instance != 0:
            return
        plain = _plain(settings or {})
        if tensorboard:
            self._dashboards.append(TensorBoard(tensorboard, plain))
        if isinstance(wandb, Mapping) or wandb:
            arguments = wandb if isinstance(wandb, Mapping) else {}
            self._dashboards.append(WeightsAndBiases(self._job, dict(arguments), plain))

    def metrics(self, step: int, /, **metrics: SupportsFloat) -> None:
        """Adds named numbers to the run record and the dashboards. Steps must not go down."""
        if self._is_closed:
            raise ValueError("this log has been closed")
        self._step = step = check_int("step", step, least=self._step)
        numbers = {name: float(value) for name, value in metrics.items()}
        _native.report_at(self._job, step, list(numbers.items()), is_automatic=False)
        for dashboard in self._dashboards:
            dashboard.add(step, numbers)

    def event(self, key: str, /, value: object = None, **metadata: object) -> None:
        """An event of MLPerf. `init_stop`, `run_start` and `run_stop` wait for all instances."""
        if self._prints_events:
            details = json.dumps(_plain([value, metadata]))
            if line := _native.mlperf_line(self._job, key, details):
                print(line, flush=True)

    @contextmanager
    def interval(self, name: str, /, **metadata: object) -> Iterator[None]:
        """The events `name_start` and `name_stop`, around a block."""
        self.event(f"{name}_start", **metadata)
        yield
        self.event(f"{name}_stop", **metadata)

    def close(self) -> None:
        """Waits until all is written. The end of a `with` block does that too."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        has_failed = bool(error.code) if isinstance(error, SystemExit) else error is not None
        self._is_closed = True
        with ExitStack() as closings:
            while self._dashboards:
                closings.callback(self._dashboards.pop().close, has_failed)


def _plain(value: Any) -> Any:
    """Converts to what JSON can hold. Arrays become lists, and unknown objects their text."""
    if isinstance(value, Mapping):
        return {str(key): _plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
