"""Turns a tree of Python values into JSON and named tensors. Nothing is pickled.

What JSON has no form for becomes `{"$KIND": CONTENT}`. A class is stored as its name.
"""

import argparse
import dataclasses
import functools
import json
import math
import sys
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum, Flag
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from podrun._bytes import as_bytes
from podrun._values import checksums, kinds, sharded, tables


class Stored(NamedTuple):
    name: str
    dtype: str
    """As safetensors names it."""
    shape: list[int]
    read: Callable[[], Any]
    """Returns the bytes."""
    num_bytes: int
    slice_start: int | None = None
    """If those are only this instance's slice, their offset in the whole tensor."""
    tied_to: str | None = None
    """The name of an earlier one that has the same memory."""


_BITS = (8, 16, 32, 64)
_TYPES = {
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint", "float") for n in _BITS},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
    "complex128": "F64",  # safetensors has no such type, so it is stored as pairs.
}
COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, Counter)}
"""The factories that a `defaultdict` gets back by name."""
TEXTS = {"decimal": Decimal, "fraction": Fraction, "complex": complex, "path": Path}
NAMESPACES = (argparse.Namespace, SimpleNamespace)


def encode(tree: Mapping[str, Any]) -> tuple[str, list[Stored]]:
    encoder = _Writer()
    content = {name: encoder.encode(value, name) for name, value in tree.items()}
    return json.dumps(content), [*encoder.tensors.values()]


def fingerprint(
    value: Any, path: str = "", is_thorough: bool = False, reads_slices: bool = True
) -> int:
    """A quick checksum of what `encode` would store. It refuses what `encode` refuses.

    It samples large arrays. If `is_thorough`, it samples only those that look like weights.
    """
    encoder = _Fingerprinter(is_thorough, reads_slices)
    return zlib.crc32(json.dumps(encoder.encode(value, path)).encode())


def is_sharded(value: Any) -> bool:
    """Whether the instance holds only a slice of any tensor in it."""
    finder = _SliceFinder()
    finder.encode(value, "")
    return finder.has_found


def identities(value: Any, path: str) -> dict[str, int]:
    """For each path of a container or an array, a number that changes if it is replaced."""
    finder = _IdentityFinder()
    finder.encode(value, path)
    return finder.found


def is_savable(value: Any) -> bool:
    try:
        fingerprint(value)
    except (TypeError, RecursionError):
        return False
    return True


def class_name(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def is_record(value: object) -> bool:
    """Whether it is an object that consists of its fields."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, NAMESPACES)


def fields(record: Any) -> dict[str, Any]:
    if hasattr(record, "__dict__"):
        return attributes_of(record)
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def address(value: Any) -> int:
    """Returns an identity that a tensor shares with its `detach()`."""
    if kinds.is_tensor(value) and str(value.layout) == "torch.strided":
        own = sharded.own_slice(value)
        return int((own.elements if own else value).data_ptr())
    return int(value.ctypes.data) if isinstance(value, np.ndarray) else id(value)


class _Encoder:
    def encode(self, value: Any, path: str) -> Any:
        if type(value) in (str, bool) or value is None:
            return value
        if isinstance(value, Enum):
            # Flags that are combined have no name of their own.
            member = value.value if isinstance(value, Flag) else value.name
            return {"$enum": [class_name(type(value)), member]}
        if isinstance(value, np.ndarray | np.generic):
            kind = "$array" if isinstance(value, np.ndarray) else "$scalar"
            array = np.asarray(value, value.dtype.newbyteorder("="))
            return {kind: self._checked(path, array.dtype.name, array)}
        if isinstance(value, int | float):
            return _number(value)
        if kinds.is_tensor(value):
            return self._tensor(value, path)
        if kinds.is_instance(value, "jax", "Array"):
            return self._jax_array(value, path)
        if kinds.is_generator(value):
            state = self.encode(kinds.generator_state(value), path)
            device = str(getattr(value, "device", ""))
            return {"$generator": [class_name(type(value)), state, device]}
        if kinds.is_stateful(value):
            return {"$stateful": [type(value).__name__, self.encode(value.state_dict(), path)]}
        if kinds.is_instance(value, "omegaconf", "Container"):
            config = sys.modules["omegaconf"].OmegaConf.to_container(value)
            return {"$omegaconf": self.encode(config, path)}
        if kinds.is_table(value):
            return {"$table": [self.encode(tables.parts_of(value), path), value.ndim == 1]}
        if is_record(value):
            return {"$record": [class_name(type(value)), self._pairs(fields(value), path)]}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._collection(value, path)
        return _leaf(value, path)

    def _store(self, path: str, dtype: str, array: Any) -> Any:
        raise NotImplementedError

    def _checked(self, path: str, dtype: str, array: Any) -> Any:
        if dtype not in _TYPES:
            raise TypeError(f"cannot save {path}: its elements are {dtype}; convert it to numbers")
        return self._store(path, dtype, array)

    def _tensor(self, value: Any, path: str) -> Any:
        import torch

        kind = "tensor on the meta device" if value.is_meta else type(value).__name__
        try:
            is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if value.is_meta or not (is_plain or sharded.own_slice(value)):
                raise TypeError("a checkpoint takes plain tensors, and sharded ones; convert it")
        except TypeError as error:
            raise TypeError(f"cannot save {path}, which is a {kind}: {error}") from None
        if value.layout != torch.strided:
            stored = value.detach().to_sparse_coo()
            parts = self.encode([stored._indices(), stored._values()], path)
            layout = str(value.layout).removeprefix("torch.")
            blocks = list(value.values().shape[1:3]) if "_bs" in layout else None
            node = {"$sparse": [parts, list(value.shape), stored.is_coalesced(), layout, blocks]}
        else:
            node = {"$tensor": self._checked(path, str(value.dtype).removeprefix("torch."), value)}
        is_parameter = isinstance(value, torch.nn.Parameter)
        is_trained = value.requires_grad and value.is_leaf
        if is_parameter or is_trained or not value.is_cpu:
            return {"$torch": [node, is_parameter, is_trained, value.device.type]}
        return node

    def _jax_array(self, value: Any, path: str) -> Any:
        import jax

        if kinds.is_typed_key(value):
            kind = str(jax.random.key_impl(value))
            return {"$jax_key": [self.encode(jax.random.key_data(value), path), kind]}
        return {"$jax": [{"$array": self._checked(path, value.dtype.name, value)}, value.weak_type]}

    def _pairs(self, value: Mapping[Any, Any], path: str) -> list[Any]:
        encode = self.encode
        return [[encode(k, f"{path}.key"), encode(one, f"{path}.{k}")] for k, one in value.items()]

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        pairs = self._pairs(value, path)
        if type(value) is Counter:
            return {"$counter": pairs}
        if type(value) is defaultdict:
            names = [name for name, kind in FACTORIES.items() if kind is value.default_factory]
            return {"$defaultdict": [pairs, next(iter(names), None)]}
        # PyTorch keeps the versions of its modules there.
        if isinstance(value, dict) and (metadata := attributes_of(value).get("_metadata")):
            return {"$state_dict": [pairs, self.encode(dict(metadata), path)]}
        if type(value) is not dict:
            return {"$mapping": [class_name(type(value)), pairs]}
        is_plain = all(type(key) is str and not key.startswith("$") for key in value)
        return dict(pairs) if is_plain else {"$dict": pairs}

    def _collection(self, value: Any, path: str) -> Any:
        items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, set | frozenset):
            items.sort(key=repr)
        if isinstance(value, deque):
            return {"$deque": [items, value.maxlen]}
        if type(value) is list:
            return items
        if type(value) in COLLECTIONS.values():
            return {f"${type(value).__name__}": items}
        return {"$collection": [class_name(type(value)), items]}


def attributes_of(value: object) -> dict[str, Any]:
    found = getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else {}


class _Writer(_Encoder):
    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}
        self._names: dict[object, str] = {}

    def _store(self, path: str, dtype: str, array: Any) -> Any:
        while path in self.tensors or path == "__metadata__":
            path += "_"
        shape, own = list(array.shape), sharded.own_slice(array)
        elements, start = array, None
        if own:
            elements = own.elements[: 0 if own.is_copy else None]
            start = own.start * array.itemsize if array.numel() else None
        stored_shape = shape + [2] * (dtype == "complex128")
        read = functools.partial(_raw, elements)
        stored = Stored(path, _TYPES[dtype], stored_shape, read, elements.nbytes, start)
        if kinds.is_tensor(elements) and elements.numel() and not elements.is_conj():
            memory = elements.device, elements.data_ptr(), dtype, array.shape, array.stride()
            if (first := self._names.setdefault(memory, path)) != path:
                stored = stored._replace(tied_to=first)
        self.tensors[path] = stored
        return [path, dtype, shape]


def _raw(array: Any) -> Any:
    if kinds.is_tensor(array):
        return as_bytes(array)
    return np.ascontiguousarray(array).reshape(-1).view("u1")


class _SliceFinder(_Encoder):
    has_found = False

    def _store(self, path: str, dtype: str, array: Any) -> Any:
        self.has_found |= sharded.own_slice(array) is not None


class _Fingerprinter(_Encoder):
    def __init__(self, is_thorough: bool, reads_slices: bool) -> None:
        self._is_thorough, self._reads_slices = is_thorough, reads_slices

    def _store(self, path: str, dtype: str, array: Any) -> Any:
        if own := sharded.own_slice(array):
            return [
                dtype,
                list(array.shape),
                self._reads_slices and checksums.sampled(own.elements),
            ]
        is_whole = self._is_thorough and not getattr(array, "requires_grad", False)
        is_whole = is_whole and not kinds.is_instance(array, "jax", "Array")
        checksum = checksums.whole(array) if is_whole else checksums.sampled(array)
        return [dtype, list(array.shape), checksum]


class _IdentityFinder(_Encoder):
    def __init__(self) -> None:
        self.found: dict[str, int] = {}

    def encode(self, value: Any, path: str) -> Any:
        node = super().encode(value, path)
        if not kinds.is_scalar(value):
            # A parameter stays the model's own when its data moves.
            is_parameter = kinds.is_instance(value, "torch.nn", "Parameter")
            self.found[path] = id(value) if is_parameter else address(value)
        return node

    def _store(self, path: str, dtype: str, array: Any) -> Any:
        return None


def _number(value: float) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return {"$int": hex(value)} if isinstance(value, int) and abs(value) >= 2**63 else value


def _leaf(value: Any, path: str) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    for name, kind in TEXTS.items():
        if isinstance(value, kind):
            return {f"${name}": str(value)}
    # It passes for a date, but has no text of one.
    if kinds.is_instance(value, "pandas.api.typing", "NaTType"):
        return None
    if isinstance(value, date):
        return {"$datetime" if isinstance(value, datetime) else "$date": value.isoformat()}
    if isinstance(value, timedelta):
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, range):
        return {"$range": [value.start, value.stop, value.step]}
    if kinds.is_instance(value, "torch", "device") or kinds.is_instance(value, "torch", "dtype"):
        return {f"$torch_{type(value).__name__}": str(value).removeprefix("torch.")}
    raise TypeError(
        f"cannot save {path}, which is a {type(value).__name__}: a checkpoint holds no code; give "
        "its class `state_dict` and `load_state_dict`, or make it a dataclass, or convert it to "
        "numbers, strings, arrays, tensors, or lists and dictionaries of those"
    )
