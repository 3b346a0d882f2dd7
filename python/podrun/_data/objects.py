"""The user's objects in the data's path: data sets, samplers, transforms and collators.

They have state that decides which samples come, and seldom a `state_dict`. Some of it the loop
changes, as in a curriculum. Some changes as they are read: a generator, but also a cache or an open
file, which a checkpoint must leave alone.
"""

import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import podrun
from podrun._values import attributes, encoding, kinds

_MOST_OBJECTS = 512
_LONGEST_LIST = 64
_DEPTH = 5
_NO_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Objects:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = {name: root for name, root in roots.items() if root is not None}
        self._attributes = attributes.Attributes(self._owners)
        self._after_reading = self._attributes.first
        self._num_open = 0
        self._by_loop: set[str] = set()
        self._by_reading: set[str] = set()
        self._expected: dict[str, str] = {}
        """What the loop had set in the saved run, and a checkpoint cannot hold."""

    def has_generator(self, roots: tuple[str, ...]) -> bool:
        present = self._attributes.present().items()
        return any(key.startswith(roots) and kinds.is_generator(value) for key, value in present)

    def begin_pass(self, epoch: int, takers: Iterable[Any]) -> bool:
        """Calls `set_epoch` on the `takers`. Returns whether anything has changed since."""
        self._check_expected()
        marks = self._note_changes()
        is_changed = marks != self._after_reading
        takers = [one for one in takers if hasattr(one, "set_epoch")]
        if takers:
            # A loop that calls `set_epoch` itself may count in its own way.
            present = self._attributes.present()
            chosen = {key: present[key] for key in self._by_loop if key in present}
            for one in takers:
                one.set_epoch(epoch)
            self._attributes.restore(chosen)
        self._after_reading = self._attributes.marks() if takers else marks
        return is_changed or self._after_reading != marks

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around a pass's first read, in which files are opened and samplers draw."""
        before = self._attributes.marks()
        yield
        self._after_reading = self._attributes.marks()
        self._by_reading |= attributes.differences(before, self._after_reading)

    @contextmanager
    def open_pass(self) -> Iterator[None]:
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1
            self._after_reading = self._attributes.marks()

    def own_state(self, roots: tuple[str, ...]) -> dict[str, Any]:
        """What the reading itself has changed below `roots`, less caches and open files."""

        def keeps(key: str, value: Any) -> bool:
            first = self._attributes.first.get(key, "None")
            if not key.startswith(roots) or kinds.is_generator(value):
                return key.startswith(roots)
            if isinstance(value, attributes.CONTAINERS):
                return first.startswith(f"{len(value)} [")
            return first != "None" and not isinstance(value, bool)

        return self._attributes.changed(keeps)

    def state(self, is_replayed: bool = False) -> dict[str, Any]:
        """With `is_replayed`, only what the loop has changed: the reading is done again."""
        self._note_changes()

        def keeps(key: str, value: Any) -> bool:
            if kinds.is_generator(value):
                return not is_replayed
            is_set_in_pass = (
                not is_replayed and kinds.is_scalar(value) and key not in self._by_reading
            )
            return key in self._by_loop or key.startswith("sampler") or is_set_in_pass

        values, present = self._attributes.changed(keeps), self._attributes.present()
        unsaved = {
            key: attributes.mark(present[key])
            for key in sorted(self._by_loop & present.keys() - values.keys())
            if self._attributes.first.get(key, "None")
            not in ("None", attributes.mark(present[key]))
        }
        state = {
            "values": values,
            "by_loop": sorted(self._by_loop),
            "unsaved": self._expected | unsaved,
        }
        return {name: content for name, content in state.items() if content}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.assign(state.get("values", {}))
        self._by_loop |= set(state.get("by_loop", ()))
        self._expected = dict(state.get("unsaved", {}))

    def assign(self, values: Mapping[str, Any]) -> None:
        if values:
            self._attributes.restore(values)
            marks = self._attributes.marks()
            self._after_reading = self._after_reading | {
                key: marks[key] for key in values.keys() & marks.keys()
            }

    def _note_changes(self) -> attributes.Marks:
        marks = self._attributes.marks()
        if not self._num_open:
            self._by_loop |= attributes.differences(self._after_reading, marks)
        return marks

    def _check_expected(self) -> None:
        expected, self._expected = self._expected, {}
        marks = self._attributes.marks() if expected else {}
        for key, mark in expected.items():
            if marks.get(key) != mark:
                raise podrun.CheckpointError(
                    f"the saved run had set {key.replace(':', '.')} to {mark}, which a checkpoint "
                    "cannot hold, and this run has not; set it in every epoch that is to have it "
                    "(`if epoch >= 5`, and not `==`)"
                )

    def _owners(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        seen: set[int] = set()
        level, most = list(self._roots.items()), _MOST_OBJECTS + len(self._roots)
        for _ in range(_DEPTH):
            below: list[tuple[str, Any]] = []
            for name, one in level:
                if isinstance(one, list | tuple) and len(one) <= _LONGEST_LIST:
                    below += [(f"{name}.{place}", item) for place, item in enumerate(one)]
                elif len(found) < most and id(one) not in seen and _is_object(one):
                    seen.add(id(one))
                    found[name] = vars(one)
                    below += [(f"{name}.{key}", item) for key, item in vars(one).items()]
            level = below
        return found


def _is_object(value: Any) -> bool:
    is_value = kinds.is_array(value) or kinds.is_generator(value) or kinds.is_scalar(value)
    # A logger leads to every other, and a loader keeps its own state.
    is_foreign = type(value).__module__.partition(".")[0] in (
        "logging",
        "podrun",
        "enum",
        "threading",
    )
    is_plain = not (is_value or is_foreign or isinstance(value, _NO_DATA))
    return is_plain and bool(encoding.vars_of(value))
