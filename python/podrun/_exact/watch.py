"""Finds what a micro-batch has changed in a script's attributes or variables, and undoes that."""

import copy
import io
import operator
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import compress, filterfalse, islice
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import podrun
from podrun._exact import meters
from podrun._exact.changes import Change, Kind, is_data, is_made, is_moved, is_plain, is_real_number
from podrun._exact.recorders import Appends, Feeds, takes_feeds
from podrun._exact.rules import CONTAINERS, MAX_LEN, Rules, Scope
from podrun._exact.script_code import is_of_script
from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun._training import messages
from podrun._values import kinds

_MAX_DEPTH = 4
_SCALARS = {int, float, bool, str, type(None)}


class Watch:
    def __init__(self, path: tuple[Any, ...], scope: Scope, is_in_order: bool) -> None:
        self._path, self._entries = path, scope.entries
        self._rules = rules = Rules(path, scope, is_in_order)
        entries, self._size = scope.entries, len(scope.entries)
        self._large: tuple[dict[Any, Any], list[int]] | None = None
        """The items of a large dictionary, and their lengths."""
        if rules.is_top:
            held = {key: one for key, one in entries.items() if key not in BUILT_IN_ATTRIBUTES}
        elif self._size <= MAX_LEN:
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
            if len(path) <= _MAX_DEPTH and (isinstance(one, dict) or rules.has_inner(key, one)):
                self.below[*path, key] = scope._replace(entries=one)
            if isinstance(one, list | set | deque | Tensor | np.ndarray):
                self._note(key, one)
            elif type(one) is io.StringIO and not one.closed:
                self._before[key] = one.tell()
            elif rules.is_top and rules.is_changed(key) and kinds.is_table(one):
                self._copies[key] = one.copy()
            elif rules.name(key) in scope.updates.fed and _is_of_library(one):
                self._copies[key] = Feeds(one)
        entries.update(self._copies)

    def _held_of_large(self) -> dict[Any, Any]:
        """A loop in Python over its items would take longer than many a micro-batch."""
        rules = self._rules
        if not (rules.is_changed(None) or rules.name(None) in rules.updates.appended):
            return {}
        items = dict(self._entries)
        slow = (dict, set, deque, *(list, Tensor, np.ndarray) * self._rules.is_added(None))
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

    def _note(self, key: Any, one: Any) -> None:
        rules = self._rules
        if isinstance(one, Tensor | np.ndarray) and rules.is_too_large(key, one):
            self._before |= {key: one._version} if isinstance(one, Tensor) else {}
        elif type(one) is list:
            is_whole = len(one) <= MAX_LEN or rules.is_changed(key)
            self._before[key] = len(one), one[:] if is_whole else one[-1:]
        elif type(one) is set and (
            rules.shares_assignments or rules.name(key) in rules.updates.fed
        ):
            self._before[key] = one.copy()
        elif type(one) is deque:
            self._copies[key] = recording = Appends(one, one.maxlen)
            recording.appended = []
        # A copy of a weight would get no gradient.
        elif isinstance(one, Tensor) and not (one.requires_grad and one.is_leaf):
            if rules.is_changed(key):
                self._copies[key] = one.detach().clone()
            elif rules.shares_assignments and not one.is_inference():
                self._before[key] = one._version
        elif isinstance(one, np.ndarray) and rules.is_changed(key):
            self._copies[key] = copy.copy(one)

    def changes(self) -> Iterator[Change]:
        entries = self._entries
        known = self._large[0] if self._large else self._held
        if self._large:
            self._find_in_large(*self._large)
        if self._rules.is_top:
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
            if key not in entries and not self._rules.is_top and self._rules.shares_assignments:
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

    def _of_new(self, key: Any, new: Any) -> tuple[Kind, Any] | None:
        rules = self._rules
        is_added, is_list = rules.is_added(key), type(new) is list
        if rules.is_tally(key, new) and not is_added:
            rules.check_independent(key)
            return "set", self._entries.pop(key)
        if rules.is_first_only(key) and is_data(new) and not isinstance(new, dict | list):
            del self._entries[key]
            return "first", new
        if rules.grows(key) and key not in rules.updates.defaults and is_made(new):
            del self._entries[key]
            return rules.made(key, new)
        if rules.is_top and key in rules.updates.defaults:
            del self._entries[key]
            return "count", (rules.updates.defaults[key], new)
        if rules.is_top:
            is_shared = rules.shares_assignments or rules.is_result(key, new)
            is_result = is_shared and is_plain(new, is_first=True)
            is_result = is_result or (rules.is_kept(key) and is_data(new))
            is_result = is_result or rules.is_awaited(key, new)
        else:
            is_item = rules.is_table and is_plain(new, is_first=False)
            is_result = rules.shares_assignments or is_added or is_list or is_item
        if not is_result:
            return ("lazy", new) if rules.is_lazy(key, new) else None
        if not rules.is_top and rules.shares_assignments:
            rules.check_independent(key)
        del self._entries[key]
        # Code that podrun has not read may append to it.
        is_assigned = rules.is_top or rules.name(key) in rules.updates.written
        return ("set", new) if is_assigned and not is_added else rules.made(key, new)

    def _of_assigned(self, key: Any, old: Any, new: Any) -> tuple[Kind, Any] | None:
        rules = self._rules
        if rules.is_tally(key, new) and not rules.is_added(key):
            rules.check_independent(key)
            self._entries[key] = old
            return "set", new
        if rules.is_top and rules.is_first_only(key) and is_data(new):
            self._entries[key] = old
            return "first", new
        is_from_old = old is not None and rules.name(key) in rules.updates.others
        # `is_moved` comes last, since it compares tensors.
        if is_from_old and (
            rules.shares_assignments
            or isinstance(old, float)
            or (rules.is_kept(key) and not is_moved(old, new))
        ):
            rules.check_independent(key)
        if old is None and rules.grows(key) and is_made(new):
            self._entries[key] = None
            return rules.made(key, new)
        if rules.is_added(key) and isinstance(old, str | bytes | tuple) and _starts_with(new, old):
            self._entries[key] = old
            return "add", new[len(old) :]
        if rules.is_added(key) and isinstance(old, Number | Tensor | np.ndarray):
            self._entries[key] = old
            return "add", new - old
        if rules.is_top and key in rules.updates.extremes and old is not None:
            return self._of_extreme(key, old, new)
        if rules.is_top and key in rules.updates.compared and isinstance(new, float | Tensor):
            rules.check_independent(
                key, follows_old=rules.shares_assignments or is_real_number(new)
            )
        is_first = old is None or rules.name(key) in rules.updates.others
        is_shared = rules.shares_assignments or rules.is_table or rules.is_result(key, new)
        is_result = is_shared and (is_plain(new, is_first) or rules.is_rebuilt(key, new))
        is_result = is_result or rules.is_awaited(key, new)
        if not (is_result or (rules.is_kept(key) and (new is None or is_data(new)))):
            return ("lazy", new) if rules.is_lazy(key, new) else None
        self._entries[key] = old
        return "set", new

    def _of_extreme(self, key: Any, old: Any, new: Any) -> tuple[Kind, Any] | None:
        self._entries[key] = old
        has_risen, has_fallen = (bool(torch.as_tensor(one).any()) for one in (new > old, new < old))
        if has_risen and has_fallen:
            self._rules.check_independent(key, follows_old=True)
            return "set", new
        return ("max" if has_risen else "min", new) if has_risen or has_fallen else None

    def _is_flushed(self, key: Any, new: Any) -> bool:
        """Whether it is a buffer that has been emptied because it was long enough."""
        rules = self._rules
        was_filled = type(self._held[key]) is list and self._before.get(key, [0])[0]
        is_empty = type(new) is list and not new
        is_flushed = was_filled and is_empty and rules.name(key) in rules.updates.measured
        if is_flushed and not rules.is_in_order:
            raise podrun.Error(
                f"a micro-batch empties `{rules.shown(key)}` once that is long enough, and does "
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
            self._rules.check_independent(key, follows_old=True)
            return "set", new
        # A NaN that was there before is no change.
        differs = (new != old) & ((new == new) | (old == old))
        if not differs.any():
            return None
        self._rules.check_independent(key)
        if self._rules.is_added(key):
            return "add", new - old
        if getattr(new, "requires_grad", False):
            return None
        places = differs.nonzero(as_tuple=True) if isinstance(new, Tensor) else differs.nonzero()
        return "write", (places, new[places]) if new.ndim else (..., new)

    def _of_deque(self, key: Any, old: deque[Any], new: Appends) -> tuple[Kind, Any] | None:
        if not _are_same(new, deque([*old, *new.appended], old.maxlen)):
            self._rules.check_independent(key)
            return "set", deque(new, old.maxlen)
        return ("extend", new.appended) if new.appended else None

    def _of_container(self, key: Any, now: Any, before: Any) -> list[Change]:
        rules = self._rules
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
                f"a micro-batch changes `{rules.shown(key)}` in a way that podrun cannot join, so "
                f"each instance has its own; write to it as `{rules.shown(key)}[index] = values`"
            )
        return []

    def _of_list(self, key: Any, now: list[Any], length: int, last: list[Any]) -> list[Change]:
        """`last` are the items that it ended with."""
        rules = self._rules
        if rules.name(key) in rules.updates.heaps and not _are_same(now, last):
            new, now[:] = now[:], last
            return self._at(key, self._of_heap(key, last, new))
        if _are_same(now[length - len(last) : length], last):
            new = now[length:]
            del now[length:]
            return self._at(key, ("extend", new) if new else None)
        if not (rules.shares_assignments or rules.is_changed(key) or rules.is_window(key, now)):
            return []
        rules.check_independent(key)
        new = now[:]
        if len(last) < length or not is_plain(new, is_first=rules.is_changed(key)):
            return []
        now[:] = last
        if len(new) != length or rules.name(key) in rules.updates.others:
            return self._at(key, ("refill", new))
        is_added, pairs = rules.is_added(key), enumerate(zip(last, new, strict=True))
        return [
            Change((*self._path, key, at), *(("add", one - old) if is_added else ("set", one)))
            for at, (old, one) in pairs
            if one is not old
        ]

    def _of_heap(self, key: Any, old: list[Any], new: list[Any]) -> tuple[Kind, Any]:
        if self._rules.name(key) in self._rules.updates.others:
            self._rules.check_independent(key)
            return "refill", new
        items = {id(one): one for one in new}
        pushed = Counter(map(id, new)) - Counter(map(id, old))
        return "push", [items[one] for one in pushed.elements()]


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
    if is_of_script(type(value)) or isinstance(value, (*CONTAINERS, nn.Module, type)):
        return False
    return takes_feeds(value) and not meters.is_meter(value)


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
