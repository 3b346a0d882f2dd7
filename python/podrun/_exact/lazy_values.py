"""Gives a layer's lazily built value to the instances that have not run that layer.

They would otherwise build it in a later step, and from other weights.
"""

from collections import Counter
from typing import Any

from podrun import _native
from podrun._exact.changes import Change
from podrun.torch._packing import packed


class LazyValues:
    def __init__(self) -> None:
        self._built: dict[tuple[Any, ...], Any] = {}

    def held_back(self, change: Change) -> Change:
        """Usually all instances build it, so at first only its name travels."""
        if change.kind != "lazy":
            return change
        self._built[change.path] = change.value
        return change._replace(value=None)

    def missing(self, changes: list[Change]) -> list[Change]:
        """All instances call it with the changes of all. Returns those that this one needs."""
        job, built, self._built = _native.members(), self._built, {}
        counts = Counter(one.path for one in changes if one.kind == "lazy")
        if not (rare := {path for path, count in counts.items() if count < job.num_instances}):
            return []
        parts = job.all_gather_object({path: packed(built[path]) for path in rare & built.keys()})
        found = {path: value for part in parts[::-1] for path, value in part.items()}
        return [Change(path, "set", value) for path, value in found.items() if path not in built]
