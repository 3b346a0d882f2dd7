"""Gives a checkpoint the plain objects that a training has made or swapped in.

Those are a meter for each class, a loss without weights, a distribution, or an activation function.
"""

import copy
import inspect
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributions import Distribution

import podrun
from podrun._exact.script_code import is_of_script
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun._values import decoding, encoding, kinds

_MAX_DEPTH = 4


@dataclass
class SavedObject:
    kind: list[str]
    fields: dict[str, Any]


@dataclass
class SavedFunction:
    module: str
    name: str


def is_plain_module(value: object) -> bool:
    """One that has a `state_dict` of its own, as a metric does, is left to that."""
    is_usual = isinstance(value, nn.Module) and type(value).state_dict is nn.Module.state_dict
    return is_usual and not (vars(value)["_modules"] or vars(value)["_parameters"])


def savable(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Returns it with a `SavedObject` or a `SavedFunction` in the place of each of them."""
    if inspect.isroutine(value):
        saved = SavedFunction(str(value.__module__), value.__name__)
        return saved if _function(saved) is value else value
    if is_plain_module(value):
        own = {key: one for key, one in vars(value).items() if key not in BUILT_IN_ATTRIBUTES}
        own["_buffers"] = value._buffers
        return SavedObject(encoding.class_name(type(value)), own)
    if _is_plain(value):
        return SavedObject(encoding.class_name(type(value)), dict(vars(value)))
    if depth and isinstance(value, dict | list | deque):
        value = copy.copy(value)
        for key in _keys(value):
            value[key] = savable(value[key], depth - 1)
    return value


def restored(value: Any, present: object = None, depth: int = _MAX_DEPTH) -> Any:
    if isinstance(value, SavedFunction):
        if (function := _function(value)) is None:
            raise podrun.CheckpointError(
                f"the saved run had swapped in the function {value.module}.{value.name}; define "
                "it before the training starts"
            )
        return function
    if isinstance(value, SavedObject):
        kind = decoding.find_class(value.kind, object, path="the script's state")
        one = present if type(present) is kind and is_plain_module(present) else kind.__new__(kind)
        if isinstance(one, nn.Module) and one is not present:
            nn.Module.__init__(one)
        vars(one).update(value.fields)
        return one
    if depth and isinstance(value, dict | list | deque):
        for key in _keys(value):
            value[key] = restored(value[key], None, depth - 1)
    return value


def _function(saved: SavedFunction) -> object:
    """A checkpoint may name only the script's functions and PyTorch's operators."""
    found = getattr(sys.modules.get(saved.module), saved.name, None)
    is_operator = inspect.isbuiltin(found) and saved.module in ("torch", "torch._C._nn")
    if inspect.isfunction(found) and found.__module__ == saved.module:
        is_operator = saved.module == "torch.nn.functional" or is_of_script(found)
    return found if is_operator else None


def _keys(container: Any) -> list[Any]:
    return [*container] if isinstance(container, dict) else [*range(len(container))]


def _is_plain(value: object) -> bool:
    is_own = type(value).__bases__ == (object,) and is_of_script(type(value))
    if not (is_own or isinstance(value, Distribution)):
        return False
    leaves = tree_leaves(fields := encoding.attributes_of(value))
    are_data = all(kinds.is_scalar(one) or kinds.is_array(one) for one in leaves)
    return bool(fields) and are_data and not any(getattr(it, "requires_grad", 0) for it in leaves)
