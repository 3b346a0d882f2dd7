"""Collectives for podrun's own messages. They carry plain data, whose decoding runs no code.

That is None, numbers, text, bytes, NumPy arrays, and Python's containers of those. A subclass
arrives as its base, and a path as text. The program's own objects need `all_gather_object`,
which pickles them.
"""

import json
import os
from typing import Any

import numpy as np

from podrun import _native

_SEQUENCES: dict[str, Any] = {one.__name__: one for one in (tuple, list, set, frozenset)}


def broadcast(group: _native.Group, value: Any, root: int = 0) -> Any:
    """The others' `value` is ignored, but it must be plain data too."""
    return decode(_native.broadcast_bytes(group, encode(value), root))


def all_gather(group: _native.Group, value: Any) -> list[Any]:
    return [*map(decode, _native.all_gather_bytes(group, encode(value)))]


def encode(value: Any) -> bytes:
    """Returns JSON, a zero, and the bytes of the arrays."""
    blobs = bytearray()

    def node(one: Any) -> Any:
        if one is None or isinstance(one, int | float | str):
            return one
        if isinstance(one, np.generic):
            return node(one.item())
        if isinstance(one, os.PathLike):
            return node(os.fspath(one))
        if isinstance(one, dict):
            return ["dict", *map(node, one.items())]
        if isinstance(one, bytes):
            blobs.extend(one)
            return ["bytes", len(blobs) - len(one), len(blobs)]
        if isinstance(one, np.ndarray) and not one.dtype.hasobject:
            return ["array", node(one.tobytes()), one.dtype.str, node(one.shape)]
        for name, kind in _SEQUENCES.items():
            if isinstance(one, kind):
                return [name, *map(node, one)]
        raise TypeError(f"a {type(one).__name__} is no plain data")

    return json.dumps(node(value), separators=(",", ":")).encode() + b"\0" + blobs


def decode(message: bytes) -> Any:
    text, _, blobs = message.partition(b"\0")

    def value(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, items = node[0], [*map(value, node[1:])]
        if kind == "bytes":
            return blobs[items[0] : items[1]]
        if kind == "array":
            return np.frombuffer(items[0], items[1]).reshape(items[2]).copy()
        return dict(items) if kind == "dict" else _SEQUENCES[kind](items)

    return value(json.loads(text))
