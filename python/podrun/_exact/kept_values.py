"""Tells the values that code keeps for its next call from those that it needs in one call only.

A cache is assigned if a test of it fails. Any other value that is read before it is assigned, such
as the last batch's embeddings, is carried to the next call.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import TypeAlias

from podrun._exact.loop_code import contents_read, nodes_in_file, places_in

Name: TypeAlias = tuple[str, str]
"""The instruction that loads an attribute of `self` or a variable, and its name."""
_DRAWS = re.compile(r"\brand|\.(normal_?|uniform_?|bernoulli_?|r?sample|permutation)\(")
_CONVERSIONS = re.compile(r"\.(item|detach|clone|cpu)\(\)|^float\((.*)\)$")
_SIZES = re.compile("len$|length|size|shape|device|dtype|dim|height|width")
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


@dataclass
class Kept:
    carried: set[Name] = field(default_factory=set)
    cached: set[Name] = field(default_factory=set)
    lazy: set[Name] = field(default_factory=set)
    """Those of the second that it assigns while they are missing."""
    once: set[Name] = field(default_factory=set)
    """The same, if any follows from the batch, such as the first one's mean."""
    renewed: set[Name] = field(default_factory=set)
    """Those of the second that it assigns when they are not missing."""
    extremes: set[Name] = field(default_factory=set)
    """As in `if loss > worst: worst = loss`."""
    from_old: set[Name] = field(default_factory=set)
    """Those of the first that are computed from their old values, through another variable."""
    has_item_from_old: bool = False
    """Whether that is so for an item of a local variable."""


def kept_by(code: CodeType, method: Callable[[str], CodeType | None] = lambda _: None) -> Kept:
    """`method` finds those that the code calls on `self`."""
    reader = _Reader(method)
    reader.call(code, set())
    return reader.finished()


@functools.cache
def _definition(code: CodeType) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    functions = (one for one in nodes_in_file(code) if isinstance(one, _FUNCTIONS))
    own = (one for one in functions if one.name == code.co_name)
    # The code starts at its first decorator.
    below = (one for one in own if one.lineno >= code.co_firstlineno)
    return min(below, key=lambda one: one.lineno, default=None)


class _Reader:
    def __init__(self, method: Callable[[str], CodeType | None]) -> None:
        self._kept, self._method = Kept(), method
        self._has_random_cache = self._is_once_from_data = False
        self._unguarded: dict[str, Name] = {}
        self._keys: set[str] = set()
        """The places that a test compares with another value."""
        self._from_data: set[tuple[CodeType, str]] = set()
        self._read_first: set[str] = set()
        self._assigned: set[str] = set()
        self._called: set[CodeType] = set()
        self._sources: dict[tuple[CodeType, str], set[str]] = {}
        """For a local variable, the places whose old values it has been computed from."""

    def call(self, code: CodeType, tested: set[str]) -> None:
        if code not in self._called and (definition := _definition(code)):
            self._called.add(code)
            arguments = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
            self._from_data.update((code, one) for one in arguments if not _SIZES.search(one))
            self._block(code, definition.body, tested, self._stored_from(code, set()))

    def finished(self) -> Kept:
        kept = self._kept
        kept.carried |= {name for at, name in self._unguarded.items() if at in self._read_first}
        kept.lazy = kept.cached - {*self._unguarded.values()}
        kept.once = kept.lazy if self._is_once_from_data else set()
        # Each instance would draw another one, so it is shared, with its key.
        kept.carried |= kept.cached if self._has_random_cache else set()
        return kept

    def _stored_from(self, code: CodeType, seen: set[CodeType]) -> set[str]:
        """A cache is often filled by a method of its own."""
        if code in seen or not (definition := _definition(code)):
            return set()
        seen.add(code)
        called = self._methods_in(code, _loaded([definition]))
        return _stored(definition).union(*(self._stored_from(one, seen) for one in called))

    def _methods_in(self, code: CodeType, places: Iterable[str]) -> Iterator[CodeType]:
        parts = (one.partition(".") for one in places)
        names = (name for holder, _, name in parts if (holder,) == code.co_varnames[:1])
        return filter(None, map(self._method, names))

    def _block(self, code: CodeType, body: list[ast.stmt], tested: set[str], own: set[str]) -> None:
        """`own` are the places that the function assigns, and `tested` those that guard `body`."""
        for one in map(_as_if, body):
            match one:
                case ast.If(test, [ast.Assign([target], value)], []) if _is_record(
                    test, target, value
                ) and (name := _name_of(ast.unparse(target), code)):
                    self._load(code, [test], tested)
                    self._kept.extremes.add(name)
                case ast.If(test, first, second):
                    self._load(code, [test], tested)
                    self._keys.update(() if _asks_if_missing(test) else _loaded([test]))
                    guarded = tested | (own & {*_loaded([test])})
                    before, after = {*self._assigned}, []
                    for branch in (first, second):
                        self._assigned = {*before}
                        self._block(code, branch, guarded, own)
                        after.append(self._assigned)
                    self._assigned = after[0] & after[1]
                    # `if is_cached: return ...` guards all that follows.
                    if isinstance(first[-1], ast.Return) and not _stored(one):
                        tested = guarded
                case ast.For(iter=head) | ast.While(head) | ast.With([ast.withitem(head), *_]):
                    self._load(code, [head], tested)
                    self._block(code, one.body, tested, own)
                case ast.Try(inner):
                    self._block(code, inner, tested, own)
                case ast.Assign(targets, value):
                    self._load(code, [value], tested)
                    self._has_random_cache |= bool(tested and _DRAWS.search(ast.unparse(value)))
                    self._follow(code, targets, value, tested)
                    self._store(code, targets, value, tested)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._load(code, [value], tested)
                    self._store(code, [target], value, tested)
                case _ if not isinstance(one, (*_FUNCTIONS, ast.AugAssign)):
                    self._load(code, [one], tested)

    def _load(self, code: CodeType, trees: list[ast.AST], tested: set[str]) -> None:
        loaded = [*_loaded(trees)]
        self._read_first |= {*loaded} - self._assigned
        for called in self._methods_in(code, loaded):
            self.call(called, tested)

    def _follow(
        self, code: CodeType, targets: list[ast.expr], value: ast.expr, tested: set[str]
    ) -> None:
        direct = {*_loaded([value])}
        called = filter(None, map(_definition, self._methods_in(code, direct)))
        returned = [it for one in called for it in ast.walk(one) if isinstance(it, ast.Return)]
        indirect = {*_loaded(returned)} & self._read_first
        indirect = indirect.union(*(self._sources.get((code, one), ()) for one in direct))
        # The reading of bytecode misses these.
        inner = (one for one in ast.walk(value) if hasattr(one, "generators"))
        indirect |= {*_loaded(inner), *(direct - {*places_in(value)})} - self._assigned
        for place in places_in(*targets, use=ast.Store):
            if place.isidentifier() and place in code.co_varnames:
                self._sources[code, place] = indirect | (direct - self._assigned)
            elif place in indirect and not (tested or _is_sum_from_zero(value)):
                self._kept.from_old.update(filter(None, [name := _name_of(place, code)]))
                self._kept.has_item_from_old |= not name and place.endswith("]")

    def _store(
        self, code: CodeType, targets: list[ast.expr], value: ast.expr, tested: set[str]
    ) -> None:
        is_from_data = any((code, one) in self._from_data for one in contents_read(value))
        for place in places_in(*targets, use=ast.Store):
            self._assigned.add(place)
            if is_from_data:
                self._from_data.add((code, place))
            if not (name := _name_of(place, code)):
                continue
            if not tested:
                self._unguarded[place] = name
                continue
            self._kept.cached.add(name)
            if tested.isdisjoint(self._keys) and place not in _loaded([value]):
                self._is_once_from_data |= is_from_data
            else:
                self._kept.renewed.add(name)


def _as_if(statement: ast.stmt) -> ast.stmt:
    """Rewrites `old = new if test else old`, its mirror image, and `old = old or new`."""
    match statement:
        case ast.Assign([target], ast.IfExp(test, first, second)):
            values = [first, second]
        case ast.Assign([target], ast.BoolOp(ast.Or(), [test, second])):
            values = [test, second]
        case _:
            return statement
    new = [one for one in values if ast.unparse(one) != ast.unparse(target)]
    return ast.If(test, [ast.Assign([target], new[0])], []) if len(new) == 1 else statement


def _is_sum_from_zero(value: ast.expr) -> bool:
    match value:
        case ast.BinOp(ast.Call(ast.Name("getattr"), [_, _, ast.Constant(0)]), ast.Add()):
            return True
    return False


def _asks_if_missing(test: ast.expr) -> bool:
    comparisons = (one for one in ast.walk(test) if isinstance(one, ast.Compare))
    constants = (it for one in comparisons for it in one.comparators)
    return all(isinstance(one, ast.Constant) and not one.value for one in constants)


def _is_record(test: ast.expr, target: ast.expr, value: ast.expr) -> bool:
    match test:
        case ast.Compare(left, [ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
            first, second = (
                {_CONVERSIONS.sub(r"\2", ast.unparse(one)) for one in pair}
                for pair in ((left, right), (target, value))
            )
            return first == second
    return False


def _stored(tree: ast.AST) -> set[str]:
    """A counter that decides when to assign is no cache's key."""
    assignments = (one for one in ast.walk(tree) if isinstance(one, ast.Assign))
    return {place for one in assignments for place in places_in(*one.targets, use=ast.Store)}


def _loaded(trees: Iterable[ast.AST]) -> Iterator[str]:
    for tree in trees:
        yield from places_in(tree, use=ast.Load)
        for one in ast.walk(tree):
            match one:
                case ast.Call(ast.Name("getattr" | "hasattr"), [holder, ast.Constant(name), *_]):
                    yield f"{ast.unparse(holder)}.{name!s}"


def _name_of(place: str, code: CodeType) -> Name | None:
    """Takes `self.last`, `last` or an item of one by a fixed key."""
    tree = ast.parse(place, mode="eval").body
    while isinstance(tree, ast.Subscript) and isinstance(tree.slice, ast.Constant):
        tree = tree.value
    match tree:
        case ast.Attribute(ast.Name(holder), name) if (holder,) == code.co_varnames[:1]:
            return "LOAD_ATTR", name
        case ast.Name(name) if name not in (*code.co_varnames, *code.co_cellvars):
            return "LOAD_DEREF" if name in code.co_freevars else "LOAD_GLOBAL", name
    return None
