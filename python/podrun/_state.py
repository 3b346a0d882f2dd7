"""Turns a tree of Python values into JSON and named tensors, and back. Nothing is pickled.

What JSON has no form for becomes `{"$KIND": CONTENT}`.
"""

import json
import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from podrun._bytes import as_bytes

Tensors: TypeAlias = list[tuple[str, str, list[int], Any]]
"""Each tensor's name, its type in safetensors, its shape and its bytes."""

_TYPES = {
    **{
        f"{kind}{bits}": f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint", "float")
        for bits in (8, 16, 32, 64)
    },
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(tree: Mapping[str, Any]) -> tuple[str, Tensors]:
    encoder = _Encoder()
    content = {name: encoder.encode(value, name) for name, value in tree.items()}
    return json.dumps(content), [(name, *rest) for name, rest in encoder.tensors.items()]


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, tuple[str, list[int], Any]] = {}

    def encode(self, value: Any, path: str) -> Any:
        torch = sys.modules.get("torch")
        if isinstance(value, np.ndarray | np.generic):
            kind = "$array" if isinstance(value, np.ndarray) else "$scalar"
            array = np.asarray(value, value.dtype.newbyteorder("="))
            raw = (
                None
                if array.dtype.hasobject
                else np.ascontiguousarray(array).reshape(-1).view("u1")
            )
            return {kind: self._tensor(path, array.dtype.name, array.shape, raw)}
        if torch and isinstance(value, torch.Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            return {"$tensor": self._tensor(path, dtype, value.shape, as_bytes(value.to_dense()))}
        if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
            if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
                kind = str(jax.random.key_impl(value))
                return {"$jax_key": [self.encode(jax.random.key_data(value), path), kind]}
            return {"$jax": [self.encode(np.asarray(value), path), value.weak_type]}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        # A named tuple would come back without its names.
        if isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields"):
            items = [self.encode(item, f"{path}.{place}") for place, item in enumerate(value)]
            kinds = [name for name, kind in _COLLECTIONS.items() if isinstance(value, kind)]  # type: ignore[arg-type]
            return {f"${kinds[0]}": items} if kinds else items
        return _encode_leaf(value, path)

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        pairs = [
            [self.encode(key, f"{path}.key"), self.encode(item, f"{path}.{key}")]
            for key, item in value.items()
        ]
        if isinstance(value, Counter):
            return {"$counter": pairs}
        # PyTorch keeps the versions of its modules there.
        if metadata := getattr(value, "_metadata", None):
            return {"$state_dict": [pairs, self.encode(metadata, path)]}
        is_plain = all(isinstance(key, str) and not key.startswith("$") for key in value)
        return dict(pairs) if is_plain else {"$dict": pairs}

    def _tensor(self, path: str, dtype: str, shape: tuple[int, ...], raw: Any) -> list[Any]:
        # safetensors has no complex128.
        stored, more = ("F64", [2]) if dtype == "complex128" else (_TYPES.get(dtype), [])
        if stored is None:
            raise TypeError(f"cannot save {path}: its elements are {dtype}; convert it to numbers")
        while path in self.tensors or path == "__metadata__":
            path += "_"
        self.tensors[path] = (stored, [*shape, *more], raw)
        return [path, dtype, list(shape)]


def _encode_leaf(value: object, path: str) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if isinstance(value, int) and abs(value) >= 2**63:
        return {"$int": hex(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, Path):
        return {"$path": str(value)}
    raise TypeError(
        f"cannot save {path}, which is a {type(value).__name__}: a checkpoint holds no code; "
        "convert it to numbers, strings, arrays, tensors, or lists and dictionaries of those"
    )


def decode(text: str, tensors: Tensors) -> dict[str, Any]:
    raw = {name: content for name, _, _, content in tensors}

    def array(name: str, dtype: str, shape: list[int]) -> Any:
        return np.frombuffer(raw[name], dtype).reshape(shape)

    def tensor(name: str, dtype: str, shape: list[int]) -> Any:
        import torch

        flat = torch.from_numpy(np.frombuffer(raw[name], "u1"))
        return (
            torch.empty(len(flat), dtype=torch.uint8)
            .copy_(flat)
            .view(getattr(torch, dtype))
            .view(shape)
        )

    def jax_array(values: Any, is_weak: bool) -> Any:
        import jax

        # One made from a Python number takes on the type of any array that it meets.
        return jax.numpy.array(values.item() if is_weak and values.ndim == 0 else values)

    def jax_key(words: Any, kind: str) -> Any:
        import jax

        return jax.random.wrap_key_data(words, impl=kind)

    def state_dict(pairs: list[Any], metadata: object) -> Any:
        restored: Any = OrderedDict(pairs)
        restored._metadata = metadata
        return restored

    makers: dict[str, Callable[[Any], Any]] = {
        **_COLLECTIONS,
        "array": lambda content: array(*content),
        "scalar": lambda content: array(*content)[()],
        "tensor": lambda content: tensor(*content),
        "jax": lambda content: jax_array(*content),
        "jax_key": lambda content: jax_key(*content),
        "state_dict": lambda content: state_dict(*content),
        "counter": lambda pairs: Counter(dict(pairs)),
        "dict": dict,
        "float": float,
        "int": lambda digits: int(digits, 16),
        "bytes": bytes.fromhex,
        "path": Path,
    }

    def restore(fields: dict[str, Any]) -> Any:
        kind = next(iter(fields), "")
        return makers[kind[1:]](fields[kind]) if kind.startswith("$") else fields

    tree: dict[str, Any] = json.loads(text, object_hook=restore)
    return tree
