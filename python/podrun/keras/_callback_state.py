"""The state that callbacks build up during training, for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import keras

from podrun._values import encoding, kinds
from podrun.keras._callbacks import SAVERS

_kinds = keras.callbacks
_OF_KERAS = {
    _kinds.EarlyStopping: ("best", "best_epoch", "best_weights", "stopped_epoch", "wait"),
    _kinds.History: ("epoch", "history"),
    SAVERS: ("best",),
    _kinds.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    _kinds.SwapEMAWeights: ("_ema_weights_in_model",),
}


class CallbackState:
    """One callback's state. For a user's class, that is the attributes changed in training."""

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._first = self._fingerprints()
        self._restored: set[str] = set()

    def state(self) -> Any:
        callback = self._callback
        if hasattr(callback, "load_state_dict"):
            return callback.state_dict()
        known = (names for kind, names in _OF_KERAS.items() if isinstance(callback, kind))
        names = [name for group in known for name in group if name in vars(callback)]
        return {name: _plain(vars(callback)[name]) for name in names} | self.own()

    def own(self) -> dict[str, Any]:
        return {
            name: _plain(vars(self._callback)[name])
            for name, fingerprint in self._fingerprints().items()
            if name in self._restored or fingerprint != self._first.get(name)
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        if hasattr(self._callback, "load_state_dict"):
            self._callback.load_state_dict(saved)
            return
        self._restored |= saved.keys()
        attributes = vars(self._callback)
        for name, value in saved.items():
            attributes[name] = _filled(attributes.get(name), value)

    def _fingerprints(self) -> dict[str, int]:
        kind = type(self._callback)
        is_built_in = kind.__module__.partition(".")[0] in ("keras", "podrun")
        if is_built_in or hasattr(kind, "load_state_dict"):
            return {}
        attributes = vars(self._callback).items()
        values = {name: _plain(one) for name, one in attributes if name not in ("_model", "params")}
        return {k: encoding.fingerprint(one, k) for k, one in values.items() if _is_value(one)}


def _is_value(value: Any) -> bool:
    """A model or an optimizer that a callback refers to is saved by itself."""
    return not kinds.is_stateful(value) and encoding.is_savable(value)


def _is_variable(value: object) -> bool:
    return isinstance(value, keras.Variable) or kinds.is_instance(value, "tensorflow", "Variable")


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    is_of_backend = _is_variable(value) or kinds.is_instance(value, "tensorflow", "Tensor")
    return keras.ops.convert_to_numpy(value) if is_of_backend else value


def _filled(present: Any, saved: Any) -> Any:
    """Restores in place where it can, since others may hold the callback's variables and lists."""
    if _is_variable(present):
        present.assign(saved)
    elif kinds.is_generator(present) and type(present) is type(saved):
        kinds.set_generator_state(present, kinds.generator_state(saved))
    elif type(present) is type(saved) is list:
        old = dict(enumerate(present))
        present[:] = [_filled(old.get(index), one) for index, one in enumerate(saved)]
    elif type(present) is type(saved) is dict:
        entries = {key: _filled(present.get(key), one) for key, one in saved.items()}
        present.clear()
        present.update(entries)
    else:
        return saved
    return present
