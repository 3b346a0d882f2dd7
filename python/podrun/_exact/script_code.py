"""Reads a script's code: which classes are its own, and what it computes from an old value."""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Number
from types import CodeType, FunctionType
from typing import Any

from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from podrun._exact.kept_values import Kept, Name, kept_by
from podrun._exact.statements import Target, targets_in, uses_in
from podrun.torch._reachable import is_of_program, names_in, parts_of

FRAMEWORKS = {"builtins", "lightning", "pytorch_lightning", "torch", "transformers"}
LIBRARIES = FRAMEWORKS | {"accelerate", "peft", "podrun", "trl"}
# These methods never run in a micro-batch.
_OUTSIDE = re.compile(r"__init__|setup|on_(?!.*(_batch_|backward)).*")


def class_of(one: object) -> Any:
    """To mypy, a `type` is no key for a cache."""
    return type(one)


def is_of_script(defined: Any) -> bool:
    """Takes a class or a function."""
    return is_of_program(str(defined.__module__))


def may_change(kind: type) -> bool:
    """Whether a script's training may change such a part of a loader."""
    return is_of_script(kind) or issubclass(kind, WeightedRandomSampler | SubsetRandomSampler)


def package_name(defined: Any) -> str:
    return str(defined.__module__).partition(".")[0]


def is_of_framework(defined: Any) -> bool:
    return package_name(defined) in FRAMEWORKS


@dataclass
class Updates:
    """The attributes or variables that some code changes, by the way that it does."""

    added: set[str] = field(default_factory=set)
    appended: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    """Those in which it replaces items."""
    extremes: set[str] = field(default_factory=set)
    """Those that keep a maximum or a minimum."""
    compared: set[str] = field(default_factory=set)
    measured: set[str] = field(default_factory=set)
    fed: set[str] = field(default_factory=set)
    heaps: set[str] = field(default_factory=set)
    others: set[str] = field(default_factory=set)
    depths: dict[str, set[int]] = field(default_factory=dict)
    """For each, through how many keys it reaches what it changes."""
    carried: set[str] = field(default_factory=set)
    """Those that it assigns for its next call to read."""
    cached: set[str] = field(default_factory=set)
    lazy: set[str] = field(default_factory=set)
    """Those that it assigns only while they are missing."""
    once: set[str] = field(default_factory=set)
    """Those of them that follow from a batch."""
    renewed: set[str] = field(default_factory=set)
    inside: set[str] = field(default_factory=set)
    """The attributes of the objects in them that it adds to, as in `self.totals.loss += x`."""
    written_inside: set[str] = field(default_factory=set)
    """The same for those in which it replaces items, as in `self.sampler.weights[index] = x`."""
    tables: set[str] = field(default_factory=set)
    """In an object whose assignments are taken for a cache, those whose items are shared."""
    defaults: dict[str, Number] = field(default_factory=dict)
    """Of those added to, the ones that start as attributes of the class."""

    @property
    def names(self) -> set[str]:
        ways = self.appended, self.written, self.tables, self.extremes, self.heaps, self.others
        return self.added.union(*ways)

    def add(self, name: str, inside: list[str], target: Target, may_run: bool) -> None:
        """`may_run` is whether that code may run in a micro-batch."""
        how = target.how
        if how in ("added", "appended", "written"):
            self.depths.setdefault([name, *inside][-1], set()).add(target.depth)
            self.depths.setdefault(name, set()).add(target.depth)
        if how == "added":
            self.added.add(name)
            self.inside.update(inside)
        elif may_run:
            getattr(self, how).add(name)
            self.written_inside.update(inside[-1:] if how == "written" else ())

    def with_those(self, other: "Updates", names: set[str]) -> "Updates":
        """Takes over what `other` has for those of `names` that it knows nothing of."""
        if not (names := names - self.names):
            return self
        ways = ("added", "appended", "written", "extremes", "heaps", "others")
        more: Any = {way: getattr(self, way) | (getattr(other, way) & names) for way in ways}
        depths = {name: other.depths[name] for name in names & other.depths.keys()}
        return replace(self, depths=self.depths | depths, **more)

    def add_kept(self, kept: Kept, key: Callable[[Name], str | None]) -> None:
        self.carried.update(filter(None, map(key, kept.carried)))
        self.others.update(filter(None, map(key, kept.from_old)))
        self.cached.update(filter(None, map(key, kept.cached)))
        self.renewed.update(filter(None, map(key, kept.renewed)))
        self.lazy = {*self.lazy, *filter(None, map(key, kept.lazy))} - self.carried - self.renewed
        self.once = {*self.once, *filter(None, map(key, kept.once))} & self.lazy
        self.extremes.update(filter(None, map(key, kept.extremes)))


def targets_of(function: FunctionType) -> Iterator[tuple[Target, bool]]:
    """Also tells if each may run in a micro-batch, as a hook does that the function defines."""
    for part in parts_of(code := function.__code__):
        is_hook = part is not code and (part.co_name == "<lambda>" or part.co_name.isidentifier())
        yield from ((one, is_hook or may_run_in_micro_batch(function)) for one in targets_in(part))


def may_run_in_micro_batch(function: FunctionType) -> bool:
    return not _OUTSIDE.fullmatch(function.__name__)


@functools.cache
def updates_of(kind: type) -> Updates:
    updates = Updates()
    own = [*methods([base for base in kind.__mro__ if not is_of_framework(base)])]
    codes: dict[str, CodeType] = {one.__name__: inspect.unwrap(one).__code__ for one in own[::-1]}
    for method in own:
        if is_of_script(method) and may_run_in_micro_batch(method):
            kept = kept_by(inspect.unwrap(method).__code__, codes.get)
            updates.add_kept(kept, lambda name: name[1] if name[0] == "LOAD_ATTR" else None)
        for target, may_run in targets_of(inspect.unwrap(method)):
            if names := target.attributes:
                updates.add(names[0], names[1:], target, may_run)
    for name in [*updates.added, *updates.others]:
        if setter := getattr(inspect.getattr_static(kind, name, None), "fset", None):
            way = updates.added if name in updates.added else updates.others
            way.update(names_in(setter.__code__, ("STORE_ATTR",)))
    defaults = {name: inspect.getattr_static(kind, name, None) for name in updates.added}
    updates.defaults = {key: one for key, one in defaults.items() if isinstance(one, Number)}
    return updates


@functools.cache
def written_by(kind: type, names: frozenset[str]) -> set[str]:
    """Returns the attributes in which the methods with those names replace items."""
    called = (
        one for one in methods([*filter(is_of_script, kind.__mro__)]) if one.__name__ in names
    )
    targets = (it for one in called for it in targets_in(inspect.unwrap(one).__code__))
    return {one.attributes[0] for one in targets if one.how == "written" and one.attributes}


def depends_on_its_calls(method: Any) -> bool:
    """Whether it adds to an attribute, and also reads that one."""
    if (code := getattr(method, "__code__", None)) is None or not is_of_script(method):
        return False
    added = [one.attributes[0] for one in targets_in(code) if one.how == "added" and one.attributes]
    uses = [one for part in parts_of(code) for one in dis.get_instructions(part)]
    read = [one.argval for one in uses if one.opname == "LOAD_ATTR"]
    written = {one.argval for one in uses if one.opname == "STORE_ATTR"}
    return any(read.count(name) > added.count(name) for name in written.intersection(added))


def looked_at(classes: Iterable[type], first: Iterable[str]) -> set[str]:
    """Returns the names that the methods `first`, and all that they name, both change and read."""
    changed, read = _uses(classes, set(first).__contains__)
    return changed & read


def read_between_steps(classes: Iterable[type]) -> set[str]:
    """Returns the names that the frameworks' hooks read, and all that those name."""
    return _uses(classes, lambda name: name.startswith("on_"))[1]


def _uses(classes: Iterable[type], is_first: Callable[[str], bool]) -> tuple[set[str], set[str]]:
    own = [base for kind in {*classes} for base in kind.__mro__ if is_of_script(base)]
    functions = [*map(inspect.unwrap, methods(own))]
    waiting = [one for one in functions if is_first(one.__name__)]
    changed, read, seen = set[str](), set[str](), set[FunctionType]()
    while waiting:
        if (function := waiting.pop()) not in seen:
            seen.add(function)
            changed.update(uses_in(function.__code__)[0])
            read.update(uses_in(function.__code__)[1])
            names = names_in(function.__code__, ("_ATTR", "_METHOD"))
            waiting += [one for one in functions if one.__name__ in names]
            named = map(function.__globals__.get, names_in(function.__code__))
            waiting += [one for one in named if type(one) is FunctionType and is_of_script(one)]
    return changed, read


def methods(classes: list[type]) -> Iterator[FunctionType]:
    for member in (one for kind in classes for one in vars(kind).values()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType) and inspect.isfunction(inspect.unwrap(member)):
            yield member
