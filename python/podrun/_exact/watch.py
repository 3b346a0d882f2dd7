"""Finds what a micro-batch has changed in a script's attributes or variables, and undoes that."""

import copy
import io
import math
import operator
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import compress, filterfalse, islice
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

import podrun
from podrun._exact import meters
from podrun._exact.changes import Change, Kind, is_data, is_made, is_moved, is_plain
from podrun._exact.made import Growth
from podrun._exact.recorders import Appends, Feeds
from podrun._exact.script_code import Updates, class_of, is_of_script
from podrun._exact.statements import FEEDS
from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun._training import messages
from podrun._values import kinds

# In a larger dictionary or list, only new items are noticed, unless the code changes others.
_MAX_LEN = 64
_MAX_DEPTH = 4
# A table is copied for each micro-batch.
_MAX_TABLE = 1 << 22
_CONTAINERS = dict, list, tuple, set, deque
_SCALARS = {int, float, bool, str, type(None)}
VARIABLES = "variables"


class Scope(NamedTuple):
    entries: Any
    """A mapping, or below the top also a list or a tuple."""
    updates: Updates
    shares_assignments: bool
    """Below the owners, an assignment is usually part of a cache, which each instance fills."""
    keeps_results: bool = False
    """Whether it is an object below them whose attributes are shared, but for those of a cache."""


class Watch:
    """With `is_in_order`, each micro-batch sees the changes of all before it."""

    def __init__(self, path: tuple[Any, ...], scope: Scope, is_in_order: bool) -> None:
        self._path, self._is_in_order, self._is_top = path, is_in_order, len(path) == 1
        self._entries, self._updates, self._shares_assignments, self._keeps_results = scope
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
            if type(one) in _SCALARS:
                continue
            if len(path) <= _MAX_DEPTH and (isinstance(one, dict) or self._has_inner(key, one)):
                self.below[*path, key] = scope._replace(entries=one)
            if isinstance(one, list | set | deque | Tensor | np.ndarray):
                self._note(key, one)
            elif type(one) is io.StringIO and not one.closed:
                self._before[key] = one.tell()
            elif self._is_top and self._is_changed(key) and kinds.is_table(one):
                self._copies[key] = one.copy()
            elif self._name(key) in scope.updates.fed and _is_of_library(one):
                self._copies[key] = Feeds(one)
        entries.update(self._copies)

    def _has_inner(self, key: Any, one: object) -> bool:
        """Whether it is a sequence of containers that may change, such as one for each loader."""
        if not isinstance(one, list | tuple):
            return False
        name, updates = self._name(key), self._updates
        is_plain_list = len(one) > _MAX_LEN or name in updates.appended
        if name in updates.others or (is_plain_list and not any(updates.depths.get(name, ()))):
            return False
        return any(issubclass(it, (*_CONTAINERS, Tensor, np.ndarray)) for it in {*map(type, one)})

    def _held_of_large(self) -> dict[Any, Any]:
        """A loop in Python over its items would take longer than many a micro-batch."""
        if not (self._is_changed(None) or self._name(None) in self._updates.appended):
            return {}
        items = dict(self._entries)
        slow = (dict, set, deque, *(list, Tensor, np.ndarray) * self._is_added(None))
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

    def _is_result(self, key: Any) -> bool:
        return self._is_top and self._keeps_results and key not in self._updates.cached

    def _is_too_large(self, key: Any, array: Any) -> bool:
        is_table = self._name(key) in self._updates.tables and not self._is_added(key)
        return is_table and math.prod(array.shape) > _MAX_TABLE

    def _note(self, key: Any, one: Any) -> None:
        if isinstance(one, Tensor | np.ndarray) and self._is_too_large(key, one):
            self._before |= {key: one._version} if isinstance(one, Tensor) else {}
        elif type(one) is list:
            is_whole = len(one) <= _MAX_LEN or self._is_changed(key)
            self._before[key] = len(one), one[:] if is_whole else one[-1:]
        elif type(one) is set and (
            self._shares_assignments or self._name(key) in self._updates.fed
        ):
            self._before[key] = one.copy()
        elif type(one) is deque:
            self._copies[key] = recording = Appends(one, one.maxlen)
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
        known = self._large[0] if self._large else self._held
        if self._large:
            self._find_in_large(*self._large)
        if self._is_top:
            new_keys = [*filterfalse((known.keys() | BUILT_IN_ATTRIBUTES).__contains__, entries)]
        elif len(known) == self._size:
            new_keys = [*filterfalse(known.__contains__, entries)]
        else:
            new_keys = [*islice(reversed(entries), max(len(entries) - self._size, 0))][::-1]
        for key in new_keys:
            yield from self._at(key, self._of_new(key, entries[key]))
        for key, old in self._held.items():
            new = entries.get(key, old)
            if new is old and type(old) in _SCALARS and key in entries:
                continue
            if key not in entries and not self._is_top and self._shares_assignments:
                entries[key] = old
                yield from self._at(key, ("delete", None))
            elif self._is_flushed(key, new):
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
        # A dictionary may have its keys as attributes, as `hparams` does.
        is_added = is_added or (not self._is_top and key in self._updates.inside)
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
        if self._is_first_only(key) and is_data(new) and not isinstance(new, dict | list):
            del self._entries[key]
            return "first", new
        if self._grows(key) and key not in self._updates.defaults and is_made(new):
            del self._entries[key]
            return self._made(key, new)
        if self._is_top and key in self._updates.defaults:
            del self._entries[key]
            return "count", (self._updates.defaults[key], new)
        if self._is_top:
            is_shared = self._shares_assignments or self._is_result(key)
            is_result = is_shared and is_plain(new, is_first=True)
            is_result = is_result or (self._is_kept(key) and is_data(new))
        else:
            is_item = self._is_table and is_plain(new, is_first=False)
            is_result = self._shares_assignments or is_added or is_list or is_item
        if not is_result:
            return None
        if not self._is_top and self._shares_assignments:
            self._check_independent(key)
        del self._entries[key]
        # Code that podrun has not read may append to it.
        is_assigned = self._is_top or self._name(key) in self._updates.written
        return ("set", new) if is_assigned and not is_added else self._made(key, new)

    def _is_first_only(self, key: Any) -> bool:
        """Whether the code sets it only while it is missing."""
        name, updates = self._name(key), self._updates
        if not self._shares_assignments or self._is_changed(key) or name in updates.compared:
            return False
        return name in (updates.cached if self._is_top else updates.appended)

    def _grows(self, key: Any) -> bool:
        name, updates = self._name(key), self._updates
        is_fed = self._is_added(key) or name in updates.appended or name in updates.fed
        return is_fed and name not in updates.others

    def _made(self, key: Any, new: Any) -> tuple[Kind, Any]:
        depths = frozenset(self._updates.depths.get(self._name(key), ()))
        growth = Growth(self._is_added(key), depths, frozenset(self._updates.inside))
        return "make", (new, growth, len(self._path) - 1)

    def _of_assigned(self, key: Any, old: Any, new: Any) -> tuple[Kind, Any] | None:
        is_state = isinstance(old, float) or (self._is_kept(key) and not is_moved(old, new))
        if old is not None and (self._shares_assignments or is_state):
            self._check_independent(key)
        if old is None and self._grows(key) and is_made(new):
            self._entries[key] = None
            return self._made(key, new)
        if old is None and self._is_top and self._is_first_only(key) and is_data(new):
            self._entries[key] = None
            return "first", new
        if self._is_added(key) and isinstance(old, str | bytes | tuple) and _starts_with(new, old):
            self._entries[key] = old
            return "add", new[len(old) :]
        if self._is_added(key) and isinstance(old, Number | Tensor | np.ndarray):
            self._entries[key] = old
            return "add", new - old
        if self._is_top and key in self._updates.extremes and old is not None:
            self._entries[key] = old
            return "max" if new > old else "min", new
        if self._is_top and key in self._updates.compared and isinstance(new, float | Tensor):
            self._check_independent(key, follows_old=self._shares_assignments)
        is_first = old is None or self._name(key) in self._updates.others
        is_shared = self._shares_assignments or self._is_table or self._is_result(key)
        is_result = is_shared and (is_plain(new, is_first) or self._is_rebuilt(key, new))
        if not (is_result or (self._is_kept(key) and (new is None or is_data(new)))):
            return None
        self._entries[key] = old
        return "set", new

    def _is_rebuilt(self, key: Any, new: Any) -> bool:
        """As by `self.rows = self.rows + [row]`, whatever its items are."""
        is_result = isinstance(new, _CONTAINERS) or is_made(new)
        return is_result and self._is_in_order and self._name(key) in self._updates.others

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
        if isinstance(new, Appends):
            return self._of_deque(key, old, new)
        if isinstance(new, Feeds):
            return ("call", new.calls) if new.calls else None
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

    def _of_deque(self, key: Any, old: deque[Any], new: Appends) -> tuple[Kind, Any] | None:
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
            new, gone = now - before, before - now
            now ^= new | gone
            return self._at(key, ("join", (new, gone)) if new or gone else None)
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
        if len(last) < length or not is_plain(new, is_first=self._is_changed(key)):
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


class _ItemsWatch(Watch):
    """Finds changes inside the items of a list or a tuple. Its holder's watch finds the rest."""

    def __init__(self, path: tuple[Any, ...], scope: Scope, is_in_order: bool) -> None:
        self._items, entries = scope.entries, dict(enumerate(scope.entries))
        if isinstance(self._items, tuple):
            entries = {at: one for at, one in entries.items() if type(one) in (dict, list, set)}
        super().__init__(path, scope._replace(entries=entries), is_in_order)
        for at, one in self._copies.items():
            self._items[at] = one

    def changes(self) -> Iterator[Change]:
        if originals := {id(one): self._held[at] for at, one in self._copies.items()}:
            self._items[:] = [originals.get(id(one), one) for one in self._items]
        return super().changes()


def watches_of(scopes: Mapping[str, Scope], is_in_order: bool) -> list[Watch]:
    """Returns the innermost first. A container with several names has the one that is changed."""
    level, found = {(name,): one for name, one in scopes.items()}, dict[int, Watch]()
    levels: list[list[Watch]] = []
    while level:
        levels.insert(0, [])
        for path in sorted(level, key=lambda path: level[path].updates.names.isdisjoint(path[1:2])):
            if id(entries := level[path].entries) not in found:
                kind = _ItemsWatch if isinstance(entries, list | tuple) else Watch
                found[id(entries)] = kind(path, level[path], is_in_order)
                levels[0].append(found[id(entries)])
        level = {path: scope for one in levels[0] for path, scope in one.below.items()}
    return [one for watches in levels for one in watches]


def _is_of_library(value: object) -> bool:
    """The script's own objects, meters and TorchMetrics are joined in other ways."""
    kind = class_of(value)
    if is_of_script(kind) or isinstance(value, (*_CONTAINERS, nn.Module, type)):
        return False
    has_feed = any(hasattr(kind, name) for name in FEEDS)
    return has_feed and not meters.is_meter(value)


def _taken_text(buffer: io.StringIO, start: int) -> tuple[Kind, Any] | None:
    if buffer.closed or buffer.tell() <= start:
        return None
    buffer.seek(start)
    text = buffer.read()
    buffer.truncate(buffer.seek(start))
    return "extend", text


def _starts_with(new: Any, old: Any) -> bool:
    if type(new) is not type(old):
        return False
    return _are_same(new[: len(old)], old) if isinstance(old, tuple) else bool(new.startswith(old))


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
