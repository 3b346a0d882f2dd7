"""What a checkpoint of Lightning's needs beside its own, so that a resume leaves nothing out."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.nn.utils import prune

from podrun._exact.held import Settings
from podrun._exact.script_state import SETTINGS, ScriptState, by_class, of_data
from podrun._patches.lightning import package_of
from podrun.lightning import _logs
from podrun.lightning._reloads import Reloads

_SETTINGS = ("gradient_clip_val", "check_val_every_n_epoch", "limit_val_batches")


def script_state(trainer: Any, loader: Callable[[], Any]) -> ScriptState:
    """`loader` returns the training's present one."""

    def objects() -> dict[str, object]:
        """One that has a state for Lightning takes care of itself."""
        package, module = package_of(trainer), trainer.datamodule
        usual = package.Callback.state_dict
        own = (one for one in trainer.callbacks if type(one).state_dict is usual)
        is_usual = module and type(module).state_dict is package.LightningDataModule.state_dict
        settings: dict[str, object] = {f"{SETTINGS}trainer": Settings(vars(trainer), _SETTINGS)}
        for name, one in (("model's", trainer.lightning_module), ("data: the module's", module)):
            if hparams := getattr(one, "hparams", None):
                entries = hparams if isinstance(hparams, Mapping) else vars(hparams)
                settings[f"{name} hparams"] = Settings(entries, entries)
        return by_class(own) | of_data(loader().original, module=is_usual and module) | settings

    return ScriptState(trainer.lightning_module, objects, loader)


class Resume:
    """`saved` is podrun's part of the checkpoint."""

    def __init__(self, trainer: Any, saved: dict[str, Any], script: ScriptState) -> None:
        self._trainer, self._saved, self.script = trainer, saved, script
        self._begun_epoch: int | None = None

    def begin(self, reloads: Reloads) -> None:
        """Call it after the hooks for the training's start."""
        self.script.begin()
        if "script" in self._saved:
            reloads.resume(self.script)
            self.script.restore(self._saved["script"])
            if self._tie_pruned_weights():
                self.script.restore(self._saved["script"])
        # A plateau schedule may read one before the next validation.
        self._trainer._logger_connector._callback_metrics.update(self._saved.get("metrics", {}))

    def begin_epoch(self) -> None:
        self._begun_epoch, saved, self._saved = self._trainer.current_epoch, self._saved, {}
        # The hooks may just have begun this epoch for the second time.
        if saved.get("begun_epoch") == self._begun_epoch:
            self.script.restore(saved["script"])
            self._restore_sums(saved.get("sums", []))
            self._continue_averaging()
        self.script.model.note_modes()

    def _continue_averaging(self) -> None:
        """Its callback sets its schedule up as an epoch starts, which a resumed epoch does not."""
        trainer = self._trainer
        kind = package_of(trainer).callbacks.StochasticWeightAveraging
        for one in (one for one in trainer.callbacks if isinstance(one, kind)):
            if one.swa_start <= trainer.current_epoch <= one.swa_end:
                rates = [(group, group["lr"]) for group in trainer.optimizers[0].param_groups]
                kind.on_train_epoch_start(one, trainer, trainer.lightning_module)
                for group, rate in rates:
                    group["lr"] = rate

    def _restore_sums(self, sums: list[dict[str, Any]]) -> None:
        trainer = self._trainer
        _logs.restore(trainer.fit_loop.epoch_loop._results, trainer.lightning_module, sums)
        if sums:
            # Lightning resets them in what it takes for the epoch's first batch.
            trainer._logger_connector._first_loop_iter = False

    def state(self) -> dict[str, Any]:
        loop = self._trainer.fit_loop
        results, epochs = loop.epoch_loop._results, loop.epoch_progress.current
        # Lightning resets the metrics after a save at a loop's end, and would not after a resume.
        is_at_end = epochs.processed > epochs.completed
        ended = [loop.epoch_loop.val_loop._results, *[results] * is_at_end]
        return {
            "sums": [] if is_at_end else _logs.sums(results),
            "begun_epoch": self._begun_epoch,
            "script": self.script.saved(it for one in ended for it in _logs.metrics_in(one)),
        }

    def _tie_pruned_weights(self) -> bool:
        trainer = self._trainer
        # The first pruning ties its copy of the initial weights to the trained ones.
        callbacks = trainer.callbacks if prune.is_pruned(trainer.lightning_module) else ()
        tied = [it for it in callbacks if vars(it).get("_use_lottery_ticket_hypothesis") is True]
        for callback in tied:
            callback.apply_lottery_ticket_hypothesis()
        return bool(tied)
