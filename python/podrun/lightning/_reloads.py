"""Makes a resumed epoch's loader as it was, under `reload_dataloaders_every_n_epochs`.

The script may count its loaders or draw their samples, so each is made from the state of its time.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from podrun._exact.script_state import ScriptState


class Reloads:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop = trainer, trainer.fit_loop
        self.before: dict[str, Any] = {}
        """The state before the present loader was made."""

    def set_up(
        self, original: Callable[[], None], script: ScriptState | None, saved: dict[str, Any]
    ) -> None:
        """Stands in for `setup_data`. `saved` is podrun's part of a checkpoint until the start."""
        trainer, is_first = self._trainer, self._loop._combined_loader is None
        if not trainer.reload_dataloaders_every_n_epochs:
            original()
        elif saved and is_first:
            self.before = saved.get("before_loader", {})
            with self._module_as_before():
                original()
        elif not saved and (is_first or self._loop._should_reload_train_dl):
            self.before = {
                "script": script.saved(is_for_loader=True) if script else {},
                "module": trainer.datamodule and copy.deepcopy(trainer.datamodule.state_dict()),
            }
            original()

    def resume(self, script: ScriptState, epoch: int) -> None:
        """`epoch` is that in which the checkpoint's loader was made."""
        loop = self._loop
        if self._trainer.reload_dataloaders_every_n_epochs and epoch:
            script.restore(self.before.get("script", {}))
            loop._last_train_dl_reload_epoch = float("-inf")
            progress = patch.multiple(loop.epoch_progress.current, processed=epoch, completed=epoch)
            with progress, self._module_as_before():
                type(loop).setup_data(loop)
        loop._last_train_dl_reload_epoch = epoch

    @contextmanager
    def _module_as_before(self) -> Iterator[None]:
        module, earlier = self._trainer.datamodule, self.before.get("module")
        if not earlier:
            yield
            return
        present = copy.deepcopy(module.state_dict())
        module.load_state_dict(copy.deepcopy(earlier))
        yield
        module.load_state_dict(present)
