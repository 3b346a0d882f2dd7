"""Accounts for statements that do not name what they change.

Those are `totals[key] += value` on an argument or a local variable, and calls of `setattr`. One of
them must have made any change that no other statement explains.
"""

import dis
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from numbers import Number
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor

from podrun._exact.kept_values import kept_by
from podrun._exact.script_code import Updates, may_run_in_micro_batch
from podrun._exact.statements import How, by_setattr, set_in_others, targets_in
from podrun.torch._reachable import MAX_FOLLOWED_LEN, names_in, parts_of

_MAX_NUMEL = 4096
_TABLES = {"__dict__", "vars"}
_HOOKS = re.compile(r".*_step|forward|compute_loss|on_.*|__call__")
_RESETS = re.compile("reset|clear")


@dataclass
class Unnamed:
    of_items: set[How] = field(default_factory=set)
    of_attributes: set[How] = field(default_factory=set)
    of_others: Updates = field(default_factory=Updates)
    """What the code changes in an object other than its `self`, as in `module.count += 1`."""
    set_in_others: set[str] = field(default_factory=set)
    optional: set[str] = field(default_factory=set)
    """The texts in code that calls `getattr` or `hasattr`."""
    assigned: set[str] = field(default_factory=set)
    """The attributes and variables that a statement sets or updates by their name."""
    _by_methods: dict[str, set[str]] = field(default_factory=dict)

    def read(self, function: FunctionType) -> None:
        if not may_run_in_micro_batch(function):
            return
        for code in parts_of(function.__code__):
            self.of_items |= {one.how for one in targets_in(code) if not one.loads}
            for one in (one for one in targets_in(code) if one.attributes and one.holder):
                if one.holder != _self_of(function):
                    self.of_others.add(one.attributes[-1], [], one, True)
            self.set_in_others |= set_in_others(code, _self_of(function))
            if not {"getattr", "hasattr"}.isdisjoint(code.co_names):
                self.optional.update(one for one in code.co_consts if isinstance(one, str))
            self.of_attributes |= by_setattr(code)
            by_name = (one for one in targets_in(code) if _TABLES & {it for _, it in one.loads})
            self.of_attributes |= {one.how for one in by_name}
            pairs = pairwise(dis.get_instructions(code))
            self.assigned |= {str(one.argval) for one, method in pairs if method.argval == "update"}
        if not _RESETS.search(function.__name__):
            stores = "STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"
            own = self._by_methods.setdefault(function.__name__, set())
            is_hook = _HOOKS.fullmatch(function.__name__) or not _self_of(function)
            (self.assigned if is_hook else own).update(names_in(function.__code__, stores))
        if kept_by(function.__code__).has_item_from_old:
            self.of_items.add("others")

    def finish(self, called: set[str]) -> None:
        """A method that only `__init__` calls explains no change."""
        self.assigned.update(*(self._by_methods.get(name, ()) for name in called))

    def completed(self, updates: Updates, entries: Mapping[str, Any]) -> Updates:
        """If those statements are of several kinds, a change is one that podrun cannot join."""
        updates = updates.with_those(self.of_others, entries.keys() & self.of_others.names)
        if not (self.of_items | self.of_attributes) - {"written"}:
            return updates
        found = replace(updates, added={*updates.added}, others={*updates.others})
        for key in entries.keys() - updates.names:
            name, kinds = key.rpartition(".")[2], self._kinds_for(entries[key])
            if kinds - {"written"} and name not in self.assigned and not name.startswith("_"):
                (found.added if kinds == {"added"} else found.others).add(key)
        return found

    def _kinds_for(self, value: object) -> set[How]:
        if isinstance(value, Tensor | np.ndarray):
            is_small = np.prod(value.shape) <= _MAX_NUMEL
            return self.of_attributes | (self.of_items if is_small and value.ndim else set())
        if isinstance(value, dict | list):
            return self.of_items if len(value) <= MAX_FOLLOWED_LEN else set()
        return self.of_attributes if isinstance(value, Number) else set()


def _self_of(function: FunctionType) -> str | None:
    is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
    return next(iter(function.__code__.co_varnames), None) if is_method else None
