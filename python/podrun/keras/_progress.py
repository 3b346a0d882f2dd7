"""Where a `fit` stands, and all that a checkpoint keeps of it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

import podrun
from podrun._training.feed import Feed, FeedEpochs
from podrun.keras import _variables
from podrun.keras._metrics import Metrics

_kinds = keras.callbacks
# What Keras's own callbacks learn during training.
_LEARNED = {
    _kinds.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    _kinds.History: ("epoch", "history"),
    _kinds.ModelCheckpoint: ("best",),
    _kinds.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    _kinds.SwapEMAWeights: ("_ema_weights_in_model",),
}


class Progress:
    def __init__(
        self,
        model: Any,
        callbacks: list[Any],
        passes: FeedEpochs,
        held_out: Feed | None,
        epoch: int,
    ):
        self._model, self._callbacks, self._passes = model, _variables.unique(callbacks), passes
        self._held_out, self.epoch, self.step = held_out, epoch, 0
        self.metrics: Metrics | None = None
        """None between epochs."""

    def next_epoch(self) -> None:
        self.epoch, self.step, self.metrics = self.epoch + 1, 0, None

    def state(self, metrics: Any) -> dict[str, Any]:
        """`metrics` are those of the epoch so far, over all instances."""
        parts = {name: _named(variables) for name, variables in self._parts().items()}
        return parts | {
            "epoch": self.epoch,
            "step": self.step,
            "has_stopped": bool(self._model.stop_training),
            "data": self._passes.state_dict(),
            "validation": self._held_out.history() if self._held_out else None,
            "metrics": metrics,
            "callbacks": {name: _learned(one) for name, one in self._named_callbacks()},
        }

    def go_to(self, saved: dict[str, Any]) -> None:
        self.epoch, self.step = saved["epoch"], saved["step"]
        self._passes.load_state_dict(saved["data"])
        if self._held_out and saved["validation"]:
            self._held_out.replay(saved["validation"])

    def restore(self, saved: dict[str, Any], may_stop: bool) -> None:
        self._model.stop_training = saved["has_stopped"] and may_stop
        for name, variables in self._parts().items():
            for variable, value in zip(
                variables, _in_order(name, saved[name], variables), strict=True
            ):
                variable.assign(value)
        for name, callback in self._named_callbacks():
            if name not in saved["callbacks"]:
                continue
            if hasattr(callback, "load_state_dict"):
                callback.load_state_dict(saved["callbacks"][name])
            else:
                vars(callback).update(saved["callbacks"][name])

    def _parts(self) -> dict[str, list[Any]]:
        model = self._model
        return {
            "model": _variables.of_layers(model),
            "optimizer": model.optimizer.variables,
            "loss": model._loss_tracker.variables,
        }

    def _named_callbacks(self) -> Iterator[tuple[str, Any]]:
        seen: Counter[str] = Counter()
        for callback in self._callbacks:
            seen[kind := type(callback).__name__] += 1
            yield f"{kind}.{seen[kind]}", callback


def _named(variables: list[Any]) -> dict[str, Any]:
    """By place, since Keras numbers its layers by how many the program has made."""
    pairs = enumerate(zip(variables, _variables.values(variables), strict=True))
    return {f"{place}.{variable.path}": value for place, (variable, value) in pairs}


def _in_order(part: str, saved: dict[str, Any], variables: list[Any]) -> list[Any]:
    values = [saved[name] for name in sorted(saved, key=lambda name: int(name.partition(".")[0]))]
    found = [f"{len(values)} variables", *(f"shape {list(one.shape)}" for one in values)]
    wanted = [f"{len(variables)} variables", *(f"shape {list(one.shape)}" for one in variables)]
    for old, new, name in zip(
        found, wanted, [part, *(one.path for one in variables)], strict=False
    ):
        if old != new:
            raise podrun.CheckpointError(
                f"the checkpoint has {old} for {name}, and the program has {new}; if it is of "
                "another program, choose another directory"
            )
    return values


def _learned(callback: Any) -> Any:
    if hasattr(callback, "load_state_dict"):
        return callback.state_dict()
    names = [
        name for kind, names in _LEARNED.items() if isinstance(callback, kind) for name in names
    ]
    learned = {name: vars(callback)[name] for name in names if name in vars(callback)}
    return keras.tree.map_structure(_savable, learned)


def _savable(value: Any) -> Any:
    is_plain = value is None or isinstance(value, bool | int | float | str | np.generic)
    return value if is_plain else keras.ops.convert_to_numpy(value)
