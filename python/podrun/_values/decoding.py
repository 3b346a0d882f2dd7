"""Reads back what `encoding` wrote, tensor by tensor, and into the program's own objects.

A class is looked for among those that the program has defined. Nothing is imported for it.
"""

import functools
import json
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, MutableMapping
from datetime import date, datetime, timedelta
from enum import Enum
from typing import Any, Protocol

import numpy as np

from podrun import _native
from podrun._values import encoding, kinds, sharded, tables

_CHUNK_BYTES = 2**24
_PLAIN: dict[str, Callable[[Any], Any]] = {
    **encoding.TEXTS,
    "float": float,
    "int": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": lambda parts: timedelta(*parts),
    "range": lambda parts: range(*parts),
}


class Stored(Protocol):
    @property
    def text(self) -> str: ...

    def read(self, name: str, offset: int, out: Any) -> None: ...
    def read_own(self, name: str, offset: int, out: Any) -> None: ...


class Decoder:
    """All instances decode the same nodes in the same order, since a read may be collective."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self.tree: dict[str, Any] = json.loads(stored.text)
        self.replaced: Collection[str] = ()
        """Paths at which the run had put a new object. The old one may be in use elsewhere."""
        self.filled: set[int] | None = None
        """The arrays that hold a value already, for a checkpoint that does not list `replaced`."""
        self.sharded_like: dict[str, Any] = {}
        """By path, a parameter like which the new tensors of its shape there are to be sharded."""
        self._is_in_state = False

    def decode(self, node: Any, present: Any = None, path: str = "") -> Any:
        """Returns the value of `node`. It fills `present` if that has the same kind and shape."""
        if not isinstance(node, list | dict):
            return node
        if isinstance(node, list):
            return self._refilled(self._items(node, present, path), present, path)
        kind, content = next(iter(node.items()), ("", []))
        if not kind.startswith("$"):
            return self._dict(list(node.items()), present, path)
        if kind[1:] in _PLAIN:
            return _PLAIN[kind[1:]](content)
        if kind[1:] in encoding.COLLECTIONS:
            items = self._items(content, present, path)
            return self._refilled(encoding.COLLECTIONS[kind[1:]](items), present, path)
        return getattr(self, f"_{kind[1:]}")(content, present, path)

    def state_of(self, node: Any, state: Any, path: str) -> Any:
        """Decodes for `load_state_dict`, which may compare with `state`, so fills only arrays."""
        outer, self._is_in_state = self._is_in_state, True
        try:
            return self.decode(node, state, path)
        finally:
            self._is_in_state = outer

    def entries(self, node: Any) -> dict[Any, Any]:
        """The nodes in a dictionary's node, by their keys."""
        kind, content = next(iter(node.items()), ("", []))
        if not kind.startswith("$"):
            return dict(node)
        if kind == "$omegaconf":
            return self.entries(content)
        place = {"$state_dict": 0, "$defaultdict": 0, "$mapping": 1, "$record": 1}.get(kind)
        pairs: list[Any] = content if place is None else content[place]
        return {self.decode(key): item for key, item in pairs}

    def _is_kept(self, present: Any, kind: Any, path: str) -> bool:
        return type(present) is kind and not (self._is_in_state or path in self.replaced)

    def _items(self, nodes: list[Any], present: Any, path: str) -> list[Any]:
        old = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        return [self.decode(node, old.get(at), f"{path}.{at}") for at, node in enumerate(nodes)]

    def _refilled(self, new: Any, present: Any, path: str) -> Any:
        if not (self._is_kept(present, type(new), path) and hasattr(present, "clear")):
            return new
        present.clear()
        (present.update if hasattr(present, "update") else present.extend)(new)
        return present

    def _dict(self, pairs: list[Any], present: Any, path: str, empty: Any = None) -> Any:
        old = present if isinstance(present, Mapping) else {}
        new = {} if empty is None else empty
        for key_node, node in pairs:
            key = self.decode(key_node)
            new[key] = self.decode(node, old.get(key), f"{path}.{key}")
        if not self._is_kept(present, type(new), path):
            return new
        present.clear()
        for key, value in new.items():
            present[key] = value
        return present

    def _counter(self, pairs: list[Any], present: Any, path: str) -> Any:
        return self._dict(pairs, present, path, Counter())

    def _defaultdict(self, content: list[Any], present: Any, path: str) -> Any:
        pairs, name = content
        factory = encoding.FACTORIES.get(name) or getattr(present, "default_factory", None)
        if isinstance(present, defaultdict) and factory and not name:
            # The factory cannot be stored, so let the program's own make the nested dictionaries.
            for key, _ in pairs:
                present[self.decode(key)]
        return self._dict(pairs, present, path, defaultdict(factory))

    def _state_dict(self, content: list[Any], present: Any, path: str) -> Any:
        restored = self._dict(content[0], present, path, OrderedDict())
        restored._metadata = self.decode(content[1])
        return restored

    def _mapping(self, content: list[Any], present: Any, path: str) -> Any:
        kind = find_class(content[0], Mapping, type(present), path)
        if self._is_kept(present, kind, path) and issubclass(kind, MutableMapping):
            entries = self._dict(content[1], dict(present), path)
            present.clear()
            present.update(entries)
            return present
        if issubclass(kind, dict):
            return self._dict(content[1], present, path, kind.__new__(kind))
        return kind(self._dict(content[1], None, path))

    def _deque(self, content: list[Any], present: Any, path: str) -> Any:
        new = deque(self._items(content[0], present, path), content[1])
        fits = getattr(present, "maxlen", 0) == new.maxlen
        return self._refilled(new, present, path) if fits else new

    def _collection(self, content: list[Any], present: Any, path: str) -> Any:
        kind = find_class(content[0], (tuple, list, set, frozenset), type(present), path)
        items = self._items(content[1], present, path)
        return self._refilled(getattr(kind, "_make", kind)(items), present, path)

    def _enum(self, content: list[Any], present: Any, path: str) -> Any:
        kind, member = find_class(content[0], Enum, type(present), path), content[1]
        return kind[member] if isinstance(member, str) else kind(member)

    def _record(self, content: list[Any], present: Any, path: str) -> Any:
        kind = find_class(content[0], object, type(present), path)
        old = dict(encoding.fields(present)) if type(present) is kind else {}
        record = present if self._is_kept(present, kind, path) else kind.__new__(kind)
        if not (hasattr(kind, "__dataclass_fields__") or issubclass(kind, encoding.NAMESPACES)):
            raise _native.CheckpointError(f"the class of {path} is no longer a dataclass")
        for name, value in self._dict(content[1], old, path).items():
            object.__setattr__(record, name, value)
        return record

    def _omegaconf(self, node: Any, present: Any, path: str) -> Any:
        from omegaconf import OmegaConf

        content = self.decode(node, None, path)
        is_same = OmegaConf.is_config(present) and OmegaConf.to_container(present) == content
        return present if is_same else OmegaConf.create(content, flags={"allow_objects": True})

    def _table(self, content: list[Any], present: Any, path: str) -> Any:
        return tables.built(self.decode(content[0], None, path), content[1])

    def _stateful(self, content: list[Any], present: Any, path: str) -> Any:
        if not kinds.is_stateful(present):
            raise _native.CheckpointError(
                f"the checkpoint has a {content[0]} as {path}, and the program has none there; "
                "make it before the checkpoint is opened"
            )
        present.load_state_dict(self.state_of(content[1], present.state_dict(), path))
        return present

    def _generator(self, content: list[Any], present: Any, path: str) -> Any:
        kind, state = find_class(content[0], object, type(present), path), self.decode(content[1])
        if not self._is_kept(present, kind, path):
            present = _new_generator(kind, state, content[2])
        kinds.set_generator_state(present, state)
        return present

    def _array(self, content: list[Any], present: Any, path: str) -> Any:
        name, dtype, shape = content
        fits = isinstance(present, np.ndarray) and present.flags.writeable
        fits = fits and (present.dtype, list(present.shape)) == (dtype, shape)
        target = present if fits and self._may_fill(present, path) else np.empty(shape, dtype)
        packed = target if target.flags.c_contiguous else np.empty(shape, dtype)
        raw = np.asarray(packed).reshape(-1).view("u1")
        for start in range(0, len(raw), _CHUNK_BYTES):
            self._stored.read(name, start, raw[start : start + _CHUNK_BYTES])
        if packed is not target:
            target[...] = packed
        return target

    def _scalar(self, content: list[Any], present: Any, path: str) -> Any:
        return self._array(content, None, path)[()]

    def _tensor(self, content: list[Any], present: Any, path: str, device: str = "cpu") -> Any:
        import torch

        name, dtype, shape = content[0], getattr(torch, content[1]), content[2]
        fits = kinds.is_tensor(present) and present.layout == torch.strided
        fits = fits and (present.dtype, list(present.shape)) == (dtype, shape)
        # An expanded tensor cannot be filled, since many of its elements share one address.
        fits = fits and not (0 in present.stride() or present.is_conj() or present.is_meta)
        if not (fits and self._may_fill(present, path)):
            like = self.sharded_like.get(path, self.sharded_like.get(path.rpartition(".")[0]))
            if like is not None and list(like.shape) == shape:
                present = sharded.empty_like(like, dtype)
            else:
                present = torch.empty(shape, dtype=dtype, device=device)
        if own := sharded.own_slice(present):
            on_host = own.elements.cpu()
            self._stored.read_own(name, own.start * dtype.itemsize, on_host.view(torch.uint8))
            own.elements.copy_(on_host)
            return present
        target = present.detach()
        packed = target if target.is_contiguous() else torch.empty(shape, dtype=dtype)
        raw = packed.as_strided([math.prod(shape)], [1]).view(torch.uint8)
        for start in range(0, len(raw), _CHUNK_BYTES):
            chunk = raw[start : start + _CHUNK_BYTES]
            on_host = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
            self._stored.read(name, start, on_host.numpy())
            chunk.copy_(on_host)
        if packed is not target:
            target.copy_(packed)
        return present

    def _torch(self, content: list[Any], present: Any, path: str) -> Any:
        import torch

        node, is_parameter, is_trained, device = content
        device = device if device == "cuda" and torch.cuda.is_available() else "cpu"
        if "$tensor" in node:
            tensor = self._tensor(node["$tensor"], present, path, device)
        else:
            tensor = self.decode(node, None, path).to(device)
        if is_parameter and tensor is not present:
            return torch.nn.Parameter(tensor, is_trained)
        return tensor.requires_grad_() if is_trained and tensor is not present else tensor

    def _sparse(self, content: list[Any], present: Any, path: str) -> Any:
        import torch

        parts, shape, is_coalesced, layout, blocks = content
        indices, values = self.decode(parts, None, path)
        tensor = torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
        )
        if layout == "sparse_coo":
            return tensor
        return tensor.to_sparse(layout=getattr(torch, layout), blocksize=blocks)

    def _torch_device(self, name: str, present: Any, path: str) -> Any:
        import torch

        # Keep the program's device, since the GPU's index depends on the layout.
        saved = torch.device(name)
        return present if getattr(present, "type", None) == saved.type else saved

    def _torch_dtype(self, name: str, present: Any, path: str) -> Any:
        import torch

        return getattr(torch, name)

    def _jax(self, content: list[Any], present: Any, path: str) -> Any:
        import jax

        values, is_weak = self.decode(content[0]), content[1]
        # A weakly typed array must be made from a Python number to stay weakly typed.
        array = jax.numpy.array(values.item() if is_weak and values.ndim == 0 else values)
        return array.block_until_ready()

    def _jax_key(self, content: list[Any], present: Any, path: str) -> Any:
        import jax

        return jax.random.wrap_key_data(self.decode(content[0]), impl=content[1])

    def _may_fill(self, present: Any, path: str) -> bool:
        # An empty slice has no address, and all instances must decide alike.
        if self.filled is None or sharded.own_slice(present):
            return path not in self.replaced
        if (place := encoding.address(present)) in self.filled:
            return False
        self.filled.add(place)
        return True


def _new_generator(kind: Any, state: Any, device: str) -> Any:
    if kind is np.random.Generator or kind is np.random.RandomState:
        return kind(find_class(["numpy.random", state["bit_generator"]], np.random.BitGenerator)())
    if not (hasattr(kind, "getrandbits") or hasattr(kind, "manual_seed")):
        raise _native.CheckpointError(f"{kind.__name__} is no random generator")
    return kind(device.partition(":")[0]) if device else kind()


def find_class(saved: list[str], base: Any, present: Any = None, path: str = "") -> Any:
    module, name = saved
    if present is not None and present.__qualname__ == name and issubclass(present, base):
        return present
    for is_fresh in (False, True):
        if is_fresh:
            _classes.cache_clear()
        found = [kind for kind in _classes().get(name, ()) if issubclass(kind, base)]
        # A script's module is `__main__` only while it is the one that runs.
        found = [kind for kind in found if kind.__module__ == module] or found * (len(found) == 1)
        if found:
            return found[-1]
    raise _native.CheckpointError(
        f"the checkpoint has a {module}.{name} as {path}; define or import that class before the "
        "checkpoint is opened"
    )


@functools.cache
def _classes() -> dict[str, list[type]]:
    found: dict[str, list[type]] = {}
    waiting, seen = [object], set()
    while waiting:
        for kind in type.__subclasses__(waiting.pop()):
            if id(kind) not in seen:
                seen.add(id(kind))
                found.setdefault(kind.__qualname__, []).append(kind)
                waiting.append(kind)
    return found
