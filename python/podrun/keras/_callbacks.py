"""Which callbacks run on which instance."""

from typing import Any

import keras
import numpy as np

import podrun
from podrun._patches.keras import private

_kinds = keras.callbacks
# Keras 3.13 does not have the second yet.
SAVERS = _kinds.ModelCheckpoint, getattr(_kinds, "OrbaxCheckpoint", _kinds.ModelCheckpoint)
# These print, write or send. `fit` gives all instances what instance 0 has restored.
_INSTANCE_0_ONLY = (
    _kinds.BackupAndRestore,
    _kinds.CSVLogger,
    *SAVERS,
    _kinds.ProgbarLogger,
    _kinds.RemoteMonitor,
    _kinds.TensorBoard,
)


class _BestScore(keras.callbacks.Callback):  # type: ignore[misc]
    """Keeps a saver's `best` where it does not run, since any instance may write the checkpoint."""

    def __init__(self, saver: Any) -> None:
        super().__init__()
        private.require(saver, "_should_save_on_batch", "_set_monitor_op", "_is_improvement")
        self._saver = saver

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._saver._should_save_on_batch(batch):
            self._note(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._saver.save_freq == "epoch":
            self._note(logs)

    def _note(self, logs: Any) -> None:
        saver = self._saver
        if saver.monitor_op is None:
            saver.set_model(self.model)
            saver._set_monitor_op()
        score = (logs or {}).get(saver.monitor)
        if score is not None and not np.ndim(score) and saver._is_improvement(score, saver.best):
            saver.best = score


def listed(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, _kinds.CallbackList):
        return list(callbacks.callbacks)
    return list(keras.tree.flatten(callbacks)) if callbacks else []


def for_instance(job: podrun.Job, callbacks: Any, verbose: Any, **settings: Any) -> Any:
    """Returns a `CallbackList` of the callbacks that this instance runs."""
    is_first = job.instance == 0
    own = []
    for one in listed(callbacks):
        if is_first or not isinstance(one, _INSTANCE_0_ONLY):
            own.append(one)
        elif isinstance(one, SAVERS) and one.save_best_only:
            own.append(_BestScore(one))
    verbose = verbose if is_first else 0
    return _kinds.CallbackList(own, add_progbar=verbose != 0, verbose=verbose, **settings)
