"""Finds the attributes that a run has changed, on objects that have no `state_dict` for them.

Only those are saved, so that a resumed program is free to give the others new values.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable, Mapping
from enum import Enum
from itertools import islice
from typing import Any, TypeAlias

from podrun._values import checksums, encoding, kinds, sharded

Summaries: TypeAlias = dict[str, str]
"""For each `OWNER:NAME`, a short text that changes when the value does."""
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ITEMS_SAMPLED = 8
_DEPTH = 3


class Attributes:
    def __init__(
        self, owners: Callable[[], Mapping[str, dict[str, Any]]], ignored: Container[str] = ()
    ) -> None:
        """`owners` gives each object's `vars`, by a name that is the same in every run."""
        self._owners, self._ignored = owners, ignored
        self.first = self.summaries()
        self._restored: set[str] = set()

    def present(self) -> dict[str, Any]:
        return {
            f"{owner}:{name}": value
            for owner, attributes in self._owners().items()
            for name, value in attributes.items()
            if name not in self._ignored
        }

    def summaries(self) -> Summaries:
        return {key: summarize(value) for key, value in self.present().items()}

    def changed(self, keeps: Callable[[str, Any], bool]) -> dict[str, Any]:
        """Returns savable changes that `keeps` wants, and generators, which may be unseeded."""
        changed = {}
        for key, value in self.present().items():
            is_wanted = key in self._restored or (
                keeps(key, value)
                and (kinds.is_generator(value) or summarize(value) != self.first.get(key))
            )
            if is_wanted and not kinds.is_stateful(value) and encoding.is_savable(value):
                changed[key] = value
        return changed

    def restore(self, values: Mapping[str, Any]) -> None:
        owners = self._owners()
        for key, value in values.items():
            owner, _, name = key.rpartition(":")
            if owner not in owners:
                continue
            self._restored.add(key)
            present = owners[owner].get(name)
            if kinds.is_generator(value) and type(present) is type(value):
                kinds.set_generator_state(present, kinds.generator_state(value))
            else:
                owners[owner][name] = value


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> set[str]:
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def summarize(value: Any, depth: int = _DEPTH) -> str:
    if isinstance(value, str | bytes):
        return f"{len(value)} {value[:256]!r}"
    if kinds.is_scalar(value) or isinstance(value, Enum):
        return repr(value)
    if kinds.is_array(value):
        is_plain = not kinds.is_tensor(value) or encoding.is_savable(value)
        is_plain = is_plain and not sharded.own_slice(value)
        return f"{list(value.shape)} {checksums.sampled(value) if is_plain else ''}"
    if kinds.is_table(value):
        return f"{list(value.shape)} {checksums.of_table(value)}"
    if kinds.is_generator(value):
        return str(encoding.fingerprint(value))
    if isinstance(value, CONTAINERS):
        items = [summarize(item, depth - 1) for item in _sample_items(value)] if depth else []
        return f"{len(value)} [{', '.join(items)}]"
    name = str(getattr(value, "__qualname__", "")) if callable(value) else ""
    return name or type(value).__name__


def _sample_items(container: Any) -> Iterable[Any]:
    if isinstance(container, list | tuple):
        return container[:: len(container) // (4 * _ITEMS_SAMPLED) + 1]
    values = container.values() if isinstance(container, dict) else container
    return islice(values, _ITEMS_SAMPLED)
