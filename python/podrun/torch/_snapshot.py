"""Remembers what a function can reach, so that its changes can be found and undone."""

import copy
import operator
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from podrun._bytes import as_bytes
from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun.torch._reachable import MAX_FOLLOWED_LEN, Container, Scope

MISSING: Any = object()
"""The value of a name that does not exist."""
# A write through `.data` shows only in the contents. Those of a small tensor are always compared.
_SMALL_LEN = 4096
# An in-place write can be undone only from a copy. A step copies at most this many bytes.
_USUAL_BYTES, _THOROUGH_BYTES = 4 << 20, 128 << 20
_VALUES = (bool, int, float, str, torch.Size, torch.device, torch.dtype)


@dataclass(eq=False)
class Change:
    """A name has been assigned another value."""

    name: str
    scope: Scope
    key: str
    old: Any
    new: Any

    def undo(self) -> None:
        self._assign(self.old)

    def redo(self) -> None:
        self._assign(self.new)

    def _assign(self, value: Any) -> None:
        if value is not MISSING:
            self.scope.entries[self.key] = value
        elif self.key in self.scope.entries:
            del self.scope.entries[self.key]


@dataclass(eq=False)
class InPlaceWrite(Change):
    """A tensor has been written in place. `old` is MISSING if there was no copy of it."""

    tensor: Tensor

    def _assign(self, value: Any) -> None:
        if value is not MISSING:
            overwrite(self.tensor, value)


@dataclass(eq=False)
class Refill(Change):
    """A container has been given other entries. For a long one, `old` is only the length."""

    content: Any

    def newest(self) -> list[Any]:
        if isinstance(self.new, set):
            return []
        return [*islice(reversed(self.new.values() if isinstance(self.new, dict) else self.new), 4)]

    def _assign(self, value: Any) -> None:
        content = self.content
        if isinstance(value, int):
            while len(content) > value and not isinstance(content, set):
                content.popitem() if isinstance(content, dict) else content.pop()
        elif value is not MISSING:
            content.clear()
            if isinstance(content, dict):
                for key, one in value.items():
                    content[key] = one
            else:
                content.update(value) if isinstance(content, set) else content.extend(value)


def as_tensor(value: Any) -> Any:
    """A NumPy array becomes a tensor that shares its memory, if it can. All else stays."""
    if type(value) is np.ndarray and value.flags.writeable and value.dtype.kind in "bifc":
        with suppress(TypeError, ValueError):
            return torch.from_numpy(value)
    return value


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Writes through `data`, since a running backward pass checks the tensor's version."""
    if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device, copy=True)


class _Tracked(NamedTuple):
    scope: Scope
    key: str
    tensor: Tensor
    version: int
    alias: Tensor | None
    """The storage at the snapshot, in case the function assigns the tensor's `data`."""


class Snapshot:
    def __init__(
        self,
        scopes: list[Scope],
        containers: list[Container],
        written: Collection[str] = (),
        left_out: Collection[int] = (),
        is_thorough: bool = False,
        has_contents: bool = True,
        copies_weights: bool = True,
    ) -> None:
        """`written` names tensors that are known to change, and `left_out` has tensors' ids.

        Without `copies_weights`, a thorough one only samples the large tensors that are trained.
        """
        self._scopes = [(scope, dict(scope.entries)) for scope in scopes]
        self._hook_counts = [*map(_count_hooks, scopes)]
        self._containers = [(one, _entries(one.content)) for one in containers]
        self._held: dict[int, _Tracked] = {}
        self._copies: dict[int, Tensor] = {}
        self._compared: set[int] = set()
        self._samples: dict[int, Tensor] = {}
        self._left_out, seen = left_out, set[int]()
        for scope, entries in self._scopes if has_contents else ():
            for key, value in entries.items():
                tensor = as_tensor(value) if type(value) is np.ndarray else value
                if isinstance(tensor, Tensor) and id(value) not in seen:
                    seen.add(id(value))
                    self._hold(scope, key, tensor, is_thorough or scope.name(key) in written)
        self._copy(written, is_thorough, copies_weights)

    def _hold(self, scope: Scope, key: str, tensor: Tensor, is_suspect: bool) -> None:
        if id(tensor) not in self._left_out and tensor.grad_fn is None:
            has_alias = (is_suspect or not tensor.requires_grad) and is_dense(tensor)
            alias = tensor.data if has_alias else None
            self._held[id(tensor)] = _Tracked(scope, key, tensor, _version(tensor), alias)

    def _copy(self, written: Collection[str], is_thorough: bool, copies_weights: bool) -> None:
        headroom = _THOROUGH_BYTES if is_thorough else _USUAL_BYTES
        dense = [one for one in self._held.values() if one.alias is not None]
        dense.sort(key=lambda one: (isinstance(one.tensor, nn.Parameter), one.tensor.nbytes))
        for scope, key, tensor, _, alias in dense:
            assert alias is not None
            is_written, is_small = scope.name(key) in written, alias.numel() <= _SMALL_LEN
            is_buffer = scope.kind != "other" and not isinstance(tensor, nn.Parameter)
            is_wanted = is_buffer or (is_thorough and (copies_weights or not tensor.requires_grad))
            if is_written or is_small or (is_wanted and alias.nbytes <= headroom):
                headroom -= 0 if is_written or is_small else alias.nbytes
                self._copies[id(tensor)] = alias.clone()
                # A comparison would wait for a GPU.
                if is_written or is_thorough or (is_small and alias.is_cpu):
                    self._compared.add(id(tensor))
            elif is_thorough and alias.is_contiguous():
                self._samples[id(tensor)] = _sample(alias).clone()

    def changes(self, ignored: Collection[str] = ()) -> list[Change]:
        """Returns the changes, in the order in which they are undone."""
        return [*self._writes(ignored), *self._refills(ignored), *self._assignments(ignored)]

    def restore(self) -> None:
        for change in self.changes():
            change.undo()

    def _writes(self, ignored: Collection[str]) -> Iterator[Change]:
        for identity, (scope, key, tensor, version, alias) in self._held.items():
            is_moved = alias is not None and alias.data_ptr() != tensor.data_ptr()
            is_touched = is_moved or version != _version(tensor)
            if not (is_touched or identity in self._compared or identity in self._samples):
                continue
            name, old = scope.name(key), self._copies.get(identity, MISSING)
            if old is MISSING and is_moved and version == _version(tensor):
                old = alias
            if name in ignored or (old is not MISSING and same_bits(old, tensor)):
                continue
            if old is not MISSING:
                yield InPlaceWrite(name, scope, key, old, tensor.detach().clone(), tensor)
            elif is_touched or not same_bits(self._samples[identity], _sample(tensor)):
                yield InPlaceWrite(name, scope, key, MISSING, MISSING, tensor)

    def _refills(self, ignored: Collection[str]) -> Iterator[Change]:
        for (name, content, is_shared), old in self._containers:
            if isinstance(old, int) or isinstance(content, set | dict):
                is_same = len(content) == (old if isinstance(old, int) else len(old))
            else:
                is_same = len(content) == len(old) and all(map(operator.is_, content, old))
            if not is_same and f"{name}[...]" not in ignored:
                scope = Scope(name, {}, "other", is_shared)
                yield Refill(f"{name}[...]", scope, "", old, copy.copy(content), content)

    def _assignments(self, ignored: Collection[str]) -> Iterator[Change]:
        for scope, old in self._scopes:
            entries = scope.entries
            if len(entries) == len(old) and all(map(operator.is_, entries.values(), old.values())):
                continue
            new = dict(entries)
            for key in {**old, **new}:
                before, after = old.get(key, MISSING), new.get(key, MISSING)
                if scope.kind == "other":
                    # A `Refill` covers the keys that come and go.
                    is_container = any(one.content is entries for one, _ in self._containers)
                    is_covered = is_container and (before is MISSING or after is MISSING)
                else:
                    is_covered = key in BUILT_IN_ATTRIBUTES or id(before) in self._left_out
                if is_covered or _is_same(before, after) or scope.name(key) in ignored:
                    continue
                if not self._marks_new_hooks(scope, after):
                    yield Change(scope.name(key), scope, key, before, after)

    def _marks_new_hooks(self, owner: Scope, value: object) -> bool:
        """Transformers installs hooks behind a flag. Undoing the flag would add them again."""
        pairs = zip(self._scopes, self._hook_counts, strict=True)
        return isinstance(value, bool | RemovableHandle) and any(
            scope.prefix.startswith(owner.prefix) and _count_hooks(scope) > count
            for (scope, _), count in pairs
        )


def _count_hooks(scope: Scope) -> int:
    if scope.kind == "other" or "_forward_hooks" not in scope.entries:
        return 0
    return len(scope.entries["_forward_hooks"]) + len(scope.entries["_forward_pre_hooks"])


def is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def same_bits(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    # The comparison of bytes is for NaNs, which equal nothing.
    return torch.equal(one, other) or torch.equal(as_bytes(one), as_bytes(other))


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _VALUES and one == other)


def _entries(content: Any) -> Any:
    return copy.copy(content) if len(content) <= MAX_FOLLOWED_LEN else len(content)


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1)[:: tensor.numel() // _SMALL_LEN | 1]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
