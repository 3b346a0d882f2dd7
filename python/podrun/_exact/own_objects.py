"""Gives a checkpoint the plain objects that a training has made, such as a meter for each class."""

import copy
from collections import deque
from dataclasses import dataclass
from typing import Any

from podrun._exact.script_code import is_of_script
from podrun._patches.torch import tree_leaves
from podrun._values import decoding, encoding, kinds

_MAX_DEPTH = 4


@dataclass
class SavedObject:
    kind: list[str]
    fields: dict[str, Any]


def savable(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Returns it with a `SavedObject` in the place of each of them."""
    if depth and _is_plain(value):
        return SavedObject(encoding.class_name(type(value)), dict(vars(value)))
    if depth and isinstance(value, dict | list | deque):
        value = copy.copy(value)
        for key in _keys(value):
            value[key] = savable(value[key], depth - 1)
    return value


def restored(value: Any, depth: int = _MAX_DEPTH) -> Any:
    if isinstance(value, SavedObject):
        kind = decoding.find_class(value.kind, object, path="the script's state")
        vars(one := kind.__new__(kind)).update(value.fields)
        return one
    if depth and isinstance(value, dict | list | deque):
        for key in _keys(value):
            value[key] = restored(value[key], depth - 1)
    return value


def _keys(container: Any) -> list[Any]:
    return [*container] if isinstance(container, dict) else [*range(len(container))]


def _is_plain(value: object) -> bool:
    if type(value).__bases__ != (object,) or not is_of_script(type(value)):
        return False
    leaves = tree_leaves(fields := encoding.attributes_of(value))
    are_data = all(kinds.is_scalar(one) or kinds.is_array(one) for one in leaves)
    return bool(fields) and are_data and not any(getattr(it, "requires_grad", 0) for it in leaves)
