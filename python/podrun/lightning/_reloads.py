"""Makes a resumed training's loaders as they were, also under `reload_dataloaders_every_n_epochs`.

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
        self._trainer = trainer
        self.loops = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
        self.made: dict[str, dict[str, Any]] = {}
        """For each loop's present loader, the state before it was made. The older comes first."""
        self.script: ScriptState | None = None
        """It is known once the training has begun."""

    def set_up(self, name: str, original: Callable[[], None], saved: dict[str, Any]) -> None:
        """Stands in for `setup_data`. `saved` is podrun's part of a checkpoint until the start."""
        loop, module = self.loops[name], self._trainer.datamodule
        is_first = loop._combined_loader is None
        if saved and is_first:
            self.made = saved.get("loaders", {})
            with self._module_as_before(name):
                original()
        elif not saved and (is_first or getattr(loop, f"_should_reload_{name}_dl")):
            before = {
                "script": self.script.saved(is_for_loader=True) if self.script else {},
                "module": module and copy.deepcopy(module.state_dict()),
            }
            original()
            if loop._combined_loader is not None:
                self.made.pop(name, None)
                self.made[name] = before | {"epoch": getattr(loop, _last_reload(name))}

    def make_first_for_validation(self) -> None:
        """A resume leaves out the sanity check, in which the training has made that one."""
        with self._stage("val"):
            self.loops["val"].setup_data()

    def resume(self, script: ScriptState) -> None:
        for name, before in self.made.items():
            loop, epoch = self.loops[name], before["epoch"]
            if before["script"]:
                script.restore(before["script"])
                loop._combined_loader, now = None, self._trainer.fit_loop.epoch_progress.current
                progress = patch.multiple(now, processed=epoch, completed=epoch)
                with progress, self._stage(name), self._module_as_before(name):
                    type(loop).setup_data(loop)
            setattr(loop, _last_reload(name), epoch)

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._trainer.validating = name == "val"
        yield
        self._trainer.training = True

    @contextmanager
    def _module_as_before(self, name: str) -> Iterator[None]:
        """Without reloads, a module's own state may be meant for the loader of a resume."""
        module, earlier = self._trainer.datamodule, self.made.get(name, {}).get("module")
        if not (earlier and self._trainer.reload_dataloaders_every_n_epochs):
            yield
            return
        present = copy.deepcopy(module.state_dict())
        module.load_state_dict(copy.deepcopy(earlier))
        yield
        module.load_state_dict(present)


def _last_reload(name: str) -> str:
    return f"_last_{name}_dl_reload_epoch"
