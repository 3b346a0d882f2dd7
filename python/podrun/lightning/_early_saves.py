"""Writes a checkpoint again that a callback has saved before its step's work was all done.

Callbacks save before the plateau schedules and the module's hooks.
"""

from collections.abc import Callable
from typing import Any

from podrun._exact.script_code import is_of_framework
from podrun.lightning._progress import num_validated


class EarlySaves:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._validated: dict[Any, int] = {}
        """The checkpoints since the last step, with the validation's batches before each."""
        self._before_hook: set[Any] = set()
        """Those of them that a hook of the script's module follows."""

    def note(self, path: Any) -> None:
        trainer = self._trainer
        progress = trainer.fit_loop.epoch_loop.batch_progress.current
        # One from before the optimizer's step must keep its weights.
        if progress.processed != progress.ready:
            return
        self._validated[path] = num_validated(trainer)
        name = "on_validation_end" if trainer.validating else "on_train_batch_end"
        is_due = trainer.validating or progress.completed < progress.processed
        if is_due and not is_of_framework(getattr(trainer.lightning_module, name)):
            self._before_hook.add(path)

    def remove(self, original: Callable[[Any], None], path: Any) -> None:
        self._validated.pop(path, None)
        original(path)

    def clear(self) -> None:
        self._validated.clear()
        self._before_hook.clear()

    def write_again(self) -> None:
        trainer = self._trainer
        has_plateau = any(one.reduce_on_plateau for one in trainer.lr_scheduler_configs)
        for path, validated in [*self._validated.items()]:
            is_stale = trainer.early_stopping_callback and validated != num_validated(trainer)
            if has_plateau or is_stale or path in self._before_hook:
                trainer.save_checkpoint(path)
        self.clear()
