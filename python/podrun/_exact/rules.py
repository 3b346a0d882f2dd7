"""Says, from what a script's code does to each name, how a micro-batch's change to it is joined."""

import math
from collections import Counter, deque
from collections.abc import Set
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import podrun
from podrun._exact.changes import Kind, is_made, is_plain, is_real_number
from podrun._exact.made import Growth
from podrun._exact.script_code import Updates
from podrun._patches.torch import tree_leaves

# In a larger dictionary or list, only new items are noticed, unless the code changes others.
MAX_LEN = 64
# A table is copied for each micro-batch.
_MAX_TABLE = 1 << 22
# A larger array, such as a batch of images for a log, would slow each step down.
_MAX_AWAITED = 1 << 20
CONTAINERS = dict, list, tuple, set, deque
VARIABLES = "variables"


class Scope(NamedTuple):
    entries: Any
    """A mapping, or below the top also a list or a tuple."""
    updates: Updates
    shares_assignments: bool
    """Below the owners, an assignment is usually part of a cache, which each instance fills."""
    keeps_results: bool = False
    """Whether it is an object below them whose attributes are shared, but for those of a cache."""
    read_by_hooks: Set[str] = frozenset()


class Rules:
    """Those for one container. With `is_in_order`, a micro-batch sees the changes of all before."""

    def __init__(self, path: tuple[Any, ...], scope: Scope, is_in_order: bool) -> None:
        self._path, self.is_in_order, self.is_top = path, is_in_order, len(path) == 1
        self._entries, self.updates, self.shares_assignments, self._keeps_results = scope[:4]
        self._read_by_hooks = scope.read_by_hooks
        self.is_table = not self.is_top and path[1] in scope.updates.tables

    def name(self, key: Any) -> Any:
        return key if self.is_top else self._path[1]

    def is_changed(self, key: Any) -> bool:
        """Whether the code changes its items."""
        name, updates = self.name(key), self.updates
        is_written = name in updates.written or name in updates.others
        is_shared = name in updates.tables or (is_written and self.shares_assignments)
        return is_shared or self.is_added(key) or name in updates.added or name in updates.heaps

    def is_kept(self, key: Any) -> bool:
        """Whether the next micro-batch reads it. A cache must match its key, if that is shared."""
        name, updates = self.name(key), self.updates
        return name in updates.carried or (self.shares_assignments and name in updates.cached)

    def is_awaited(self, key: Any, new: object) -> bool:
        """Whether a hook may change the model by it, as by the last inputs of a codebook."""
        is_read = self.is_top and key in self._read_by_hooks and key not in self.updates.cached
        return is_read and is_plain(new, is_first=False, max_numel=_MAX_AWAITED)

    def is_tally(self, key: Any, new: object) -> bool:
        """As in `best[key] = max(best.get(key, 0), value)`, which is no cache in any object."""
        is_number = isinstance(new, Number) or getattr(new, "ndim", None) == 0
        return not self.is_top and is_number and self.name(key) in self.updates.others

    def is_lazy(self, key: Any, new: object) -> bool:
        return self.is_top and key in self.updates.lazy and is_plain(new, is_first=True)

    def is_window(self, key: Any, items: list[Any]) -> bool:
        """Whether it is a list that the code also shortens, and not the order of a cache's keys."""
        if self.name(key) not in self.updates.others:
            return False
        are_keys = all(isinstance(one, int | str | None) for one in tree_leaves(items))
        return not (are_keys and self.updates.written)

    def is_result(self, key: Any, new: object) -> bool:
        """In a submodule, only a real number is sure to be no part of a cache."""
        is_result = self._keeps_results or is_real_number(new)
        return self.is_top and is_result and key not in self.updates.cached

    def is_too_large(self, key: Any, array: Any) -> bool:
        is_table = self.name(key) in self.updates.tables and not self.is_added(key)
        return is_table and math.prod(array.shape) > _MAX_TABLE

    def shown(self, key: Any) -> str:
        return f"{'' if self._path[0] == VARIABLES else 'self.'}{self.name(key)}"

    def is_added(self, key: Any) -> bool:
        name = self.name(key)
        is_added = name in self.updates.added and name not in self.updates.others
        # A dictionary may have its keys as attributes, as `hparams` does.
        is_added = is_added or (not self.is_top and key in self.updates.inside)
        # A counter's `update` adds.
        return is_added or (type(self._entries) is Counter and name not in self.updates.written)

    def check_independent(self, key: Any, follows_old: bool = False) -> None:
        if (follows_old or self.name(key) in self.updates.others) and not self.is_in_order:
            raise podrun.Error(
                f"each micro-batch computes `{self.shown(key)}` from its old value, which would "
                "follow the layout; use `+=` on that name for a sum, assign `max(old, new)` "
                "to a plain attribute, append to a list or a deque, or update it between steps"
            )

    def is_first_only(self, key: Any) -> bool:
        """Whether the code sets it only while it is missing."""
        name, updates = self.name(key), self.updates
        if self.is_top:
            ways = updates.added, updates.appended, updates.written, updates.fed
            return name in updates.once and not any(name in one for one in ways)
        is_fixed = not (self.is_changed(key) or name in updates.compared)
        return self.shares_assignments and is_fixed and name in updates.appended

    def grows(self, key: Any) -> bool:
        name, updates = self.name(key), self.updates
        is_fed = self.is_added(key) or name in updates.appended or name in updates.fed
        return is_fed and name not in updates.others

    def made(self, key: Any, new: Any) -> tuple[Kind, Any]:
        depths = frozenset(self.updates.depths.get(self.name(key), ()))
        growth = Growth(self.is_added(key), depths, frozenset(self.updates.inside))
        return "make", (new, growth, len(self._path) - 1)

    def is_rebuilt(self, key: Any, new: Any) -> bool:
        """As by `self.rows = self.rows + [row]`, whatever its items are."""
        is_result = isinstance(new, CONTAINERS) or is_made(new)
        return is_result and self.is_in_order and self.name(key) in self.updates.others

    def has_inner(self, key: Any, one: object) -> bool:
        """Whether it is a sequence of containers that may change, such as one for each loader."""
        if not isinstance(one, list | tuple):
            return False
        name, updates = self.name(key), self.updates
        is_plain_list = len(one) > MAX_LEN or name in updates.appended
        if name in updates.others or (is_plain_list and not any(updates.depths.get(name, ()))):
            return False
        return any(issubclass(it, (*CONTAINERS, Tensor, np.ndarray)) for it in {*map(type, one)})
