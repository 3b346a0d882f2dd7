"""Patches Lightning, and names the private parts of its loops that the adapter replaces.

It comes as two packages, `lightning.pytorch` and `pytorch_lightning`, with classes of their own.
"""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from podrun import _versions
from podrun._patches import PrivateNames

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


class Placeholder:
    """What podrun's loaders yield. The hooks for a batch's transfer get its micro-batches."""


def package_of(trainer: object) -> ModuleType:
    modules = (base.__module__ for base in type(trainer).__mro__)
    return sys.modules[
        next(one for name in modules for one in _PACKAGES if name.startswith(f"{one}."))
    ]


def package_of_script() -> ModuleType:
    return importlib.import_module(
        next((one for one in _PACKAGES if one in sys.modules), _PACKAGES[0])
    )


def require(trainer: Any) -> None:
    name = package_of(trainer).__name__.partition(".")[0]
    _versions.require_known(name)
    names, epochs = PrivateNames(name, "exact training"), trainer.fit_loop.epoch_loop
    names.require(trainer, "_logger_connector", "_signal_connector", "_run", "_run_sanity_check")
    names.require(trainer._logger_connector, "_callback_metrics", "_first_loop_iter")
    names.require(
        trainer.fit_loop, "_restarting", "_last_train_dl_reload_epoch", "_should_reload_train_dl"
    )
    names.require(epochs, "_results", "_num_ready_batches_reached")
    names.require(epochs.automatic_optimization, "_make_closure", "_training_step")
    names.require(epochs.val_loop, "_evaluation_step", "_store_dataloader_outputs", "_results")
    names.require(epochs.val_loop, "_last_val_dl_reload_epoch", "_should_reload_val_dl")
    names.require(trainer.predict_loop, "_predict_step", "_get_batch_indices")


@functools.cache
def install(package: ModuleType) -> None:
    module, trainer = package.LightningModule, package.Trainer
    PrivateNames(package.__name__, "exact training").require(module, "_on_before_batch_transfer")
    original = module._on_before_batch_transfer

    def before_transfer(self: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        is_ours = isinstance(batch, Placeholder)
        return batch if is_ours else original(self, batch, *arguments, **options)

    module._on_before_batch_transfer = before_transfer
    for name in ("world_size", "num_devices"):
        setattr(trainer, name, _number_of_processes(getattr(trainer, name).fget))
    # Neither holds: all instances have all logged values, and the loader does resume.
    for text in (
        "It is recommended to use .*sync_dist=True",
        "You're resuming from a checkpoint that",
    ):
        warnings.filterwarnings("ignore", text)


def _number_of_processes(real: Callable[[Any], int]) -> property:
    """Keeps a schedule that a script makes from this number from following the layout."""

    def get(trainer: Any) -> int:
        adapter = getattr(trainer.strategy, "podrun", None)
        return adapter.processes(real(trainer), sys._getframe(1)) if adapter else real(trainer)

    return property(get)
