"""Finds what a micro-batch has changed in a script's attributes or variables, and undoes that."""

import copy
import io
import math
import operator
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from itertools import compress, islice, zip_longest
from numbers import Number
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

import podrun
from podrun._exact.script_code import Updates
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun._training import messages
from podrun._values import kinds

# In a larger dictionary or list, only new items are noticed, unless the code changes others.
_MAX_LEN = 64
_MAX_DEPTH = 2
# Larger tensors that a micro-batch assigns are taken for its scratch space, but for the first.
_MAX_NUMEL = 4096
# A table is copied for each micro-batch.
_MAX_TABLE = 1 << 22
VARIABLES = "variables"
Kind: TypeAlias = Literal[
    "extend", "join", "add", "count", "set", "write", "refill", "max", "min", "update", "draw"
]


class Change(NamedTuple):
    path: tuple[Any, ...]
    """The owner's name, its attribute, and the keys below that."""
    kind: Kind
    value: Any


class Scope(NamedTuple):
    entries: MutableMapping[Any, Any]
    updates: Updates
    shares_assignments: bool
    """Below the owners, an assignment is usually part of a cache, which each instance fills."""


def apply(entries: Any, key: Any, kind: Kind, value: Any) -> None:
    is_there = isinstance(entries, list) or key in entries
    if kind == "extend" and is_there:
        (entries[key].write if isinstance(value, str) else entries[key].extend)(value)
    elif kind == "join":
        entries[key] |= value
    elif kind == "count":
        default, new = value
        entries[key] = entries.get(key, default) + (new - default)
    elif kind == "write":
        places, items = value
        with torch.no_grad():
            entries[key][places] = items
    elif kind in ("max", "min"):
        entries[key] = (max if kind == "max" else min)(entries[key], value)
    elif kind == "refill":
        entries[key][:] = value
    else:
        entries[key] = entries[key] + value if kind == "add" and is_there else value


class _Appends(deque[Any]):
    """A full deque does not show how many items it has got."""

    appended: list[Any]

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        super().extend(items := [*items])
        self.appended += items


class Watch:
    """With `is_in_order`, each micro-batch sees the changes of all before it."""

    def __init__(self, path: tuple[Any, ...], scope: Scope, is_in_order: bool) -> None:
        self._path, self._is_in_order, self._is_top = path, is_in_order, len(path) == 1
        self._entries, self._updates, self._shares_assignments = scope
        self._is_table = not self._is_top and path[1] in scope.updates.tables
        entries, self._size = scope.entries, len(scope.entries)
        self._large: tuple[dict[Any, Any], list[int]] | None = None
        """The items of a large dictionary, and their lengths."""
        if self._is_top:
            held = {key: one for key, one in entries.items() if key not in BUILT_IN_ATTRIBUTES}
        elif self._size <= _MAX_LEN:
            held = dict(entries)
        else:
            held = self._held_of_large()
        self._held, self.below = held, dict[tuple[Any, ...], Scope]()
        self._before: dict[Any, Any] = {}
        """For each container, what shows its changes."""
        self._copies: dict[Any, Any] = {}
        """The micro-batch changes these in place of the originals."""
        for key, one in held.items():
            if isinstance(one, dict) and len(path) <= _MAX_DEPTH:
                self.below[*path, key] = scope._replace(entries=one)
            elif isinstance(one, list | set | deque | Tensor | np.ndarray):
                self._note(key, one)
            elif type(one) is io.StringIO and not one.closed:
                self._before[key] = one.tell()
            elif self._is_top and self._is_changed(key) and kinds.is_table(one):
                self._copies[key] = one.copy()
        entries.update(self._copies)

    def _held_of_large(self) -> dict[Any, Any]:
        """A loop in Python over its items would take longer than many a micro-batch."""
        if not (self._is_changed(None) or self._name(None) in self._updates.appended):
            return {}
        items = dict(self._entries)
        slow = (dict, set, deque, *(Tensor, np.ndarray) * self._is_added(None))
        if any(issubclass(kind, slow) for kind in {*map(type, items.values())}):
            return items
        self._large = items, [*map(operator.length_hint, items.values())]
        return {}

    def _find_in_large(self, items: dict[Any, Any], lengths: list[int]) -> None:
        now = [*map(self._entries.get, items)]
        assigned = compress(items.items(), map(operator.is_not, items.values(), now))
        self._held.update(assigned)
        have_grown = map(operator.lt, lengths, map(operator.length_hint, now))
        for key, length in compress(zip(items, lengths, strict=True), have_grown):
            self._held[key], self._before[key] = items[key], (length, [])

    def _name(self, key: Any) -> Any:
        return key if self._is_top else self._path[1]

    def _is_changed(self, key: Any) -> bool:
        """Whether the code changes its items."""
        name, updates = self._name(key), self._updates
        is_written = name in updates.written or name in updates.others
        is_shared = name in updates.tables or (is_written and self._shares_assignments)
        return is_shared or self._is_added(key) or name in updates.added

    def _is_kept(self, key: Any) -> bool:
        """Whether the next micro-batch reads it. A cache must match its key, if that is shared."""
        name, updates = self._name(key), self._updates
        return name in updates.carried or (self._shares_assignments and name in updates.cached)

    def _is_too_large(self, key: Any, array: Any) -> bool:
        is_table = self._name(key) in self._updates.tables and not self._is_added(key)
        return is_table and math.prod(array.shape) > _MAX_TABLE

    def _note(self, key: Any, one: Any) -> None:
        if isinstance(one, Tensor | np.ndarray) and self._is_too_large(key, one):
            self._before |= {key: one._version} if isinstance(one, Tensor) else {}
        elif type(one) is list:
            is_whole = len(one) <= _MAX_LEN or self._is_changed(key)
            self._before[key] = len(one), one[:] if is_whole else one[-1:]
        elif type(one) is set and self._shares_assignments:
            self._before[key] = one.copy()
        elif type(one) is deque:
            self._copies[key] = recording = _Appends(one, one.maxlen)
            recording.appended = []
        # A copy of a weight would get no gradient.
        elif isinstance(one, Tensor) and not (one.requires_grad and one.is_leaf):
            if self._is_changed(key):
                self._copies[key] = one.detach().clone()
            elif self._shares_assignments and not one.is_inference():
                self._before[key] = one._version
        elif isinstance(one, np.ndarray) and self._is_changed(key):
            self._copies[key] = copy.copy(one)

    def changes(self) -> Iterator[Change]:
        entries = self._entries
        if self._large:
            self._find_in_large(*self._large)
        if self._is_top:
            known = self._held.keys() | BUILT_IN_ATTRIBUTES
            new_keys = [key for key in entries if key not in known]
        else:
            new_keys = [*islice(reversed(entries), max(len(entries) - self._size, 0))][::-1]
        for key in new_keys:
            yield from self._at(key, self._of_new(key, entries[key]))
        for key, old in self._held.items():
            new = entries.get(key, old)
            if self._is_flushed(key, new):
                yield from self._at(key, ("refill" if new is old else "set", []))
            elif key in self._copies and new is self._copies[key]:
                entries[key] = old
                yield from self._at(key, self._of_copy(key, old, new))
            elif new is not old:
                yield from self._at(key, self._of_assigned(key, old, new))
            elif key in self._before:
                yield from self._of_container(key, old, self._before[key])

    def _at(self, key: Any, found: tuple[Kind, Any] | None) -> list[Change]:
        return [Change((*self._path, key), *found)] if found else []

    def _shown(self, key: Any) -> str:
        return f"{'' if self._path[0] == VARIABLES else 'self.'}{self._name(key)}"

    def _is_added(self, key: Any) -> bool:
        name = self._name(key)
        is_added = name in self._updates.added and name not in self._updates.others
        # A counter's `update` adds.
        return is_added or (type(self._entries) is Counter and name not in self._updates.written)

    def _check_independent(self, key: Any, follows_old: bool = False) -> None:
        if (follows_old or self._name(key) in self._updates.others) and not self._is_in_order:
            raise podrun.Error(
                f"each micro-batch computes `{self._shown(key)}` from its old value, which would "
                "follow the layout; use `+=` on that name for a sum, assign `max(old, new)`, "
                "append to a list or a deque, or update it between steps"
            )

    def _of_new(self, key: Any, new: Any) -> tuple[Kind, Any] | None:
        is_added, is_list = self._is_added(key), type(new) is list
        if self._is_top and key in self._updates.defaults:
            del self._entries[key]
            return "count", (self._updates.defaults[key], new)
        if self._is_top:
            is_result = self._shares_assignments and _is_plain(new, is_first=True)
            is_result = is_result or (self._is_kept(key) and _is_data(new))
        else:
            is_item = self._is_table and _is_plain(new, is_first=False)
            is_result = self._shares_assignments or is_added or is_list or is_item
        if not is_result:
            return None
        if not self._is_top and self._shares_assignments:
            self._check_independent(key)
        del self._entries[key]
        return "extend" if is_list else "add" if is_added else "set", new

    def _of_assigned(self, key: Any, old: Any, new: Any) -> tuple[Kind, Any] | None:
        is_state = isinstance(old, float) or (self._is_kept(key) and not _is_moved(old, new))
        if old is not None and (self._shares_assignments or is_state):
            self._check_independent(key)
        if self._is_added(key) and isinstance(old, Number | Tensor | np.ndarray):
            self._entries[key] = old
            return "add", new - old
        if self._is_top and key in self._updates.extremes and old is not None:
            self._entries[key] = old
            return "max" if new > old else "min", new
        if self._is_top and key in self._updates.compared and isinstance(new, float | Tensor):
            self._check_independent(key, follows_old=self._shares_assignments)
        is_first = old is None or self._name(key) in self._updates.others
        is_result = (self._shares_assignments or self._is_table) and _is_plain(new, is_first)
        if not (is_result or (self._is_kept(key) and (new is None or _is_data(new)))):
            return None
        self._entries[key] = old
        return "set", new

    def _is_flushed(self, key: Any, new: Any) -> bool:
        """Whether it is a buffer that has been emptied because it was long enough."""
        was_filled = type(self._held[key]) is list and self._before.get(key, [0])[0]
        is_empty = type(new) is list and not new
        is_flushed = was_filled and is_empty and self._name(key) in self._updates.measured
        if is_flushed and not self._is_in_order:
            raise podrun.Error(
                f"a micro-batch empties `{self._shown(key)}` once that is long enough, and does "
                "not see what the step's others append; do that between steps"
            )
        return bool(is_flushed)

    def _of_copy(self, key: Any, old: Any, new: Any) -> tuple[Kind, Any] | None:
        if isinstance(new, _Appends):
            return self._of_deque(key, old, new)
        if kinds.is_table(new):
            if new.equals(old):
                return None
            self._check_independent(key, follows_old=True)
            return "set", new
        # A NaN that was there before is no change.
        differs = (new != old) & ((new == new) | (old == old))
        if not differs.any():
            return None
        self._check_independent(key)
        if self._is_added(key):
            return "add", new - old
        if getattr(new, "requires_grad", False):
            return None
        places = differs.nonzero(as_tuple=True) if isinstance(new, Tensor) else differs.nonzero()
        return "write", (places, new[places]) if new.ndim else (..., new)

    def _of_deque(self, key: Any, old: deque[Any], new: _Appends) -> tuple[Kind, Any] | None:
        if not _are_same(new, deque([*old, *new.appended], old.maxlen)):
            self._check_independent(key)
            return "set", deque(new, old.maxlen)
        return ("extend", new.appended) if new.appended else None

    def _of_container(self, key: Any, now: Any, before: Any) -> list[Change]:
        if isinstance(now, list):
            return self._of_list(key, now, *before)
        if isinstance(now, io.StringIO):
            return self._at(key, _taken_text(now, before))
        if isinstance(now, set):
            now -= (members := now - before)
            return self._at(key, ("join", members) if members else None)
        if now._version != before and not now.requires_grad:
            messages.not_repeatable(
                f"a micro-batch changes `{self._shown(key)}` in a way that podrun cannot join, so "
                f"each instance has its own; write to it as `{self._shown(key)}[index] = values`"
            )
        return []

    def _of_list(self, key: Any, now: list[Any], length: int, last: list[Any]) -> list[Change]:
        """`last` are the items that it ended with."""
        if _are_same(now[length - len(last) : length], last):
            new = now[length:]
            del now[length:]
            return self._at(key, ("extend", new) if new else None)
        if not (self._shares_assignments or self._is_changed(key)):
            return []
        self._check_independent(key)
        new = now[:]
        if len(last) < length or not _is_plain(new, is_first=self._is_changed(key)):
            return []
        now[:] = last
        if len(new) != length or self._name(key) in self._updates.others:
            return self._at(key, ("refill", new))
        is_added, pairs = self._is_added(key), enumerate(zip(last, new, strict=True))
        return [
            Change((*self._path, key, at), *(("add", one - old) if is_added else ("set", one)))
            for at, (old, one) in pairs
            if one is not old
        ]


def watches_of(scopes: Mapping[str, Scope], is_in_order: bool) -> list[Watch]:
    """A dictionary may have several names. It is watched under the one that the code changes."""
    level, found = {(name,): one for name, one in scopes.items()}, dict[int, Watch]()
    while level:
        below: dict[Any, Scope] = {}
        for path in sorted(level, key=lambda path: level[path].updates.names.isdisjoint(path[1:2])):
            if id(level[path].entries) not in found:
                found[id(level[path].entries)] = watch = Watch(path, level[path], is_in_order)
                below |= watch.below
        level = below
    return [*found.values()]


def _taken_text(buffer: io.StringIO, start: int) -> tuple[Kind, Any] | None:
    if buffer.closed or buffer.tell() <= start:
        return None
    buffer.seek(start)
    text = buffer.read()
    buffer.truncate(buffer.seek(start))
    return "extend", text


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_moved(old: object, new: object) -> bool:
    """As by `self.table = self.table.to(device)`."""
    return all(
        first is second
        or (
            isinstance(first, Tensor)
            and isinstance(second, Tensor)
            and (
                (first.device, first.dtype) != (second.device, second.dtype) or first.equal(second)
            )
        )
        for first, second in zip_longest(tree_leaves(old), tree_leaves(new))
    )


def _is_data(value: object) -> bool:
    """A key that is no text may be an `id`."""
    if kinds.is_table(value):
        return True
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        return False
    leaves = [one for one in tree_leaves(value) if one is not None]
    return bool(leaves) and all(isinstance(it, Number | str | Tensor | np.ndarray) for it in leaves)


def _is_plain(value: object, is_first: bool) -> bool:
    """A tensor with a graph is scratch space at any size."""
    arrays = [one for one in tree_leaves(value) if isinstance(one, Tensor | np.ndarray)]
    is_small = is_first or sum(math.prod(one.shape) for one in arrays) <= _MAX_NUMEL
    has_graph = any(getattr(one, "requires_grad", False) for one in arrays)
    return is_small and not has_graph and _is_data(value)
