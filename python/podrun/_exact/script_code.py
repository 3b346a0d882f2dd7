"""Reads a script's code: which classes are its own, and what it computes from an old value."""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from podrun._patches.torch import BUILT_IN_ATTRIBUTES
from podrun._values.encoding import NAMESPACES
from podrun.torch._reachable import MAX_FOLLOWED_LEN, is_of_program, parts_of

FRAMEWORKS = {"builtins", "lightning", "pytorch_lightning", "torch", "transformers"}
LIBRARIES = FRAMEWORKS | {"accelerate", "peft", "podrun", "trl"}
_LOADS = {f"STORE_{place}": f"LOAD_{place}" for place in ("ATTR", "GLOBAL", "DEREF")}


def class_of(one: object) -> Any:
    """To mypy, a `type` is no key for a cache."""
    return type(one)


def is_of_script(defined: Any) -> bool:
    """Takes a class or a function."""
    return is_of_program(str(defined.__module__))


def package_name(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]


def is_of_framework(defined: Any) -> bool:
    return package_name(defined) in FRAMEWORKS


def held_objects(name: str, entries: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Yields the objects in attributes, and in small dictionaries there."""
    for key, held in entries.items():
        is_small = isinstance(held, dict) and len(held) <= MAX_FOLLOWED_LEN
        if key not in BUILT_IN_ATTRIBUTES:
            for inner, one in held.items() if is_small else [(None, held)]:
                if _may_collect(class_of(one)) and hasattr(one, "__dict__"):
                    yield f"{name}.{key}[{inner}]", one


@functools.cache
def _may_collect(kind: type) -> bool:
    if type in kind.__mro__ or is_of_framework(kind):
        return False
    return kind in NAMESPACES or is_of_script(kind) or bool(updates_of(kind).added)


@dataclass
class Updates:
    """The attributes or variables that some code computes from their own old value."""

    added: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    inside: set[str] = field(default_factory=set)
    """The attributes of the objects in them that it adds to, as in `self.totals.loss += x`."""
    defaults: dict[str, Number] = field(default_factory=dict)
    """Of those added to, the ones that start as attributes of the class."""

    def add(self, name: str, inside: list[str], is_added: bool) -> None:
        (self.added if is_added else self.others).add(name)
        self.inside.update(inside)


@functools.cache
def updates_of(kind: type) -> Updates:
    updates = Updates()
    for method in methods([base for base in kind.__mro__ if not is_of_framework(base)]):
        for target in targets_in(inspect.unwrap(method).__code__):
            if names := target.attributes:
                updates.add(names[0], names[1:], target.is_added)
    defaults = {name: inspect.getattr_static(kind, name, None) for name in updates.added}
    updates.defaults = {key: one for key, one in defaults.items() if isinstance(one, Number)}
    return updates


def depends_on_its_calls(method: Any) -> bool:
    """Whether it adds to an attribute, and also reads that one."""
    if (code := getattr(method, "__code__", None)) is None or not is_of_script(method):
        return False
    added = [one.attributes[0] for one in targets_in(code) if one.is_added and one.attributes]
    uses = [one for part in parts_of(code) for one in dis.get_instructions(part)]
    read = [one.argval for one in uses if one.opname == "LOAD_ATTR"]
    written = {one.argval for one in uses if one.opname == "STORE_ATTR"}
    return any(read.count(name) > added.count(name) for name in written.intersection(added))


def methods(classes: list[type]) -> Iterator[FunctionType]:
    for member in (one for kind in classes for one in vars(kind).values()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType) and inspect.isfunction(inspect.unwrap(member)):
            yield member


class Target(NamedTuple):
    loads: list[tuple[str, str]]
    """The instructions and the names by which a statement reaches it, but for a local variable."""
    is_added: bool

    @property
    def attributes(self) -> list[str]:
        return [name for load, name in self.loads if load == "LOAD_ATTR"]


@functools.cache
def targets_in(code: CodeType) -> list[Target]:
    """Reads the code, since two values do not tell `total += x` from `last = x`."""
    lines = defaultdict[object, list[dis.Instruction]](list)
    for instruction in dis.get_instructions(code):
        lines[instruction.positions and instruction.positions.lineno].append(instruction)
    found = []
    for line in lines.values():
        read = [one for one in line if one.opname in _LOADS.values()]
        # A target starts where its statement does, so `loss += self.term` does not add to `term`.
        starts = {_column(one) for one in line if one.argrepr in ("+=", "-=")}
        for start in starts:
            loads = [(one.opname, one.argval) for one in read if _column(one) == start]
            found += [Target(loads, True)] * bool(loads)
        if not starts:
            written = {(_LOADS[one.opname], one.argval) for one in line if one.opname in _LOADS}
            again = written.intersection((one.opname, one.argval) for one in read)
            found += [Target([one], False) for one in again]
    return found


def _column(instruction: dis.Instruction) -> int | None:
    return instruction.positions.col_offset if instruction.positions else None
