"""Finds what a training loop's body adds to in each of its turns."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType

from podrun._exact.loop_code import (
    divisions_in,
    has_length,
    loop_at,
    nodes_of,
    places_in,
    value_of,
)
from podrun.torch._loop_guard import variables_of


@dataclass
class Body:
    sums: dict[str, ast.expr] = field(default_factory=dict)
    """The targets of `+=` and `append` that podrun can join, by their text."""
    counters: dict[str, ast.expr] = field(default_factory=dict)
    """Those that get a constant."""
    indices: list[str] = field(default_factory=list)
    """The variable that `enumerate` sets."""
    tested: set[str] = field(default_factory=set)
    """The counters, and the index of `enumerate`, that an `if` in the loop looks at."""
    derived: set[str] = field(default_factory=set)
    """The sums, and the variables that the function computes from them."""
    is_counted: bool = False
    """Whether the loop would notice if a step had fewer turns than the script's accumulation."""
    obstacle: str | None = None
    """Why a step cannot have more turns than that, and what to do."""

    def note_own(self, name: str) -> None:
        self.sums.pop(name, None)
        self.is_counted = True
        self.obstacle = (
            f"`{name}` collects from each turn in a way that podrun cannot join; add to a plain "
            "variable, once in a turn and on all instances, and read it only below that line"
        )

    def note_bound(self, count: str) -> None:
        self.is_counted = True
        self.obstacle = (
            f"`{count}` counts the turns; loop over the loader itself, and count steps or leave "
            "the loop only `if accelerator.sync_gradients`"
        )


def body_of(frame: FrameType, loader: object, accumulation: int) -> Body:
    body, loop = Body(), loop_at(frame)
    if loop is None:
        return body
    assigned, body.indices = places_in(loop, use=ast.Store), _indices(loop, frame)
    statements = [*_in_each_turn(loop.body, variables_of(frame), assigned)]
    for at, statement in enumerate(statements):
        for part in _in_each_turn(statement.body, {}, []) if type(statement) is ast.For else ():
            if (added := _added(part)) and not _is_new(added[0], loop, part):
                body.note_own(ast.unparse(added[0]))
        if not (added := _added(statement)) or _is_new(added[0], loop, statement):
            continue
        (target, term), name = added, ast.unparse(added[0])
        is_list = isinstance(statement, ast.Expr)
        if not _is_fixed(target):
            body.note_own(name)
        elif not is_list and isinstance(term, ast.Constant):
            body.counters[name] = target
        elif name in places_in(*statements[:at], term) or (
            is_list and _is_divided_by_turns(name, frame, loader, body.indices)
        ):
            body.note_own(name)
        else:
            body.sums[name] = target
    counts = {*body.counters, *body.indices}
    tests = (one.test for one in ast.walk(loop) if isinstance(one, ast.If))
    body.tested = counts.intersection(places_in(*tests))
    body.is_counted |= not counts.isdisjoint(places_in(*loop.body))
    if isinstance(loop, ast.For) and re.search(r"range\(|islice\(", ast.unparse(loop.iter)):
        body.note_bound(ast.unparse(loop.iter))
    elif accumulation == 1 and (count := _count_that_leaves(statements, counts)):
        body.note_bound(count)
    body.derived = _derived({*body.sums}, frame)
    return body


def _in_each_turn(
    statements: list[ast.stmt], variables: Mapping[str, object], assigned: list[str]
) -> Iterator[ast.stmt]:
    """It enters an `if` on a setting, such as `args.with_tracking`."""
    for one in statements:
        if isinstance(one, ast.With | ast.Try):
            yield from _in_each_turn(one.body, variables, assigned)
        elif not isinstance(one, ast.If):
            yield one
        elif _is_for_last_turn(one) and any(type(it) is ast.Continue for it in ast.walk(one)):
            return
        elif _is_for_last_turn(one) or ast.unparse(one.test) in assigned:
            yield one
        elif value_of(one.test, variables) is True:
            yield from _in_each_turn(one.body, variables, assigned)
        else:
            yield one


def _is_for_last_turn(statement: ast.If) -> bool:
    return bool(re.search(r"sync_gradients|%", ast.unparse(statement.test)))


def _added(statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    """Returns the target and the term of `a += b`, `a = a + b` or `a.append(b)`."""
    match statement:
        case ast.AugAssign(target, ast.Add(), term):
            return target, term
        case ast.Assign([target], ast.BinOp(left, ast.Add(), term)):
            return (target, term) if ast.unparse(left) == ast.unparse(target) else None
        case ast.Expr(ast.Call(ast.Attribute(target, "append" | "extend"), [term])):
            return target, term
    return None


def _is_new(target: ast.expr, loop: ast.stmt, statement: ast.stmt) -> bool:
    """Whether each turn makes it anew, as it does the `loss` in `loss += penalty`."""
    nodes = [one for one in ast.walk(loop) if getattr(one, "lineno", 0) < statement.lineno]
    sums = {id(added[0]) for one in nodes if isinstance(one, ast.stmt) and (added := _added(one))}
    stores = (one for one in nodes if type(getattr(one, "ctx", None)) is ast.Store)
    names = {ast.unparse(one) for one in stores if id(one) not in sums}
    return any(re.match(rf"{re.escape(one)}($|[.\[])", ast.unparse(target)) for one in names)


def _is_fixed(target: ast.expr) -> bool:
    """Whether it is the same place in each turn."""
    match target:
        case ast.Attribute(holder) | ast.Subscript(holder, ast.Constant()):
            return _is_fixed(holder)
    return isinstance(target, ast.Name)


def _indices(loop: ast.stmt, frame: FrameType) -> list[str]:
    match loop:
        case ast.For(ast.Tuple([ast.Name(name), _])) if _is_enumerated(loop.iter, frame):
            return [name]
    return []


def _is_enumerated(items: ast.expr, frame: FrameType) -> bool:
    """They may have a name, as after `bar = tqdm(enumerate(loader))`."""
    assignments = (one for one in nodes_of(frame.f_code) if isinstance(one, ast.Assign))
    sources = (one.value for one in assignments if ast.unparse(items) in places_in(*one.targets))
    return "enumerate" in places_in(items, *sources)


def _is_divided_by_turns(name: str, frame: FrameType, loader: object, indices: list[str]) -> bool:
    divisors = (by for one, by in divisions_in(frame.f_code) if name in places_in(one))
    return any(has_length(by, frame, loader) or {*indices} & {*places_in(by)} for by in divisors)


def _count_that_leaves(statements: list[ast.stmt], counts: set[str]) -> str | None:
    """Above the backward pass, a loop is left in a step's first turn, which does no harm."""
    is_below = False
    for one in statements:
        if is_below and isinstance(one, ast.If) and "sync_gradients" not in ast.unparse(one):
            has_exit = any(isinstance(it, ast.Break | ast.Return) for it in ast.walk(one))
            if has_exit and (names := counts.intersection(places_in(one.test))):
                return min(names)
        is_below |= "backward(" in ast.unparse(one)
    return None


def assigned_by(frame: FrameType) -> set[str]:
    """Returns the variables that the loop in `frame` sets, and those that follow from them."""
    return _derived({*places_in(*filter(None, [loop_at(frame)]), use=ast.Store)}, frame)


def _derived(names: set[str], frame: FrameType) -> set[str]:
    assignments = (one for one in nodes_of(frame.f_code) if isinstance(one, ast.Assign))
    for one in sorted(assignments, key=lambda one: one.lineno):
        if not names.isdisjoint(places_in(one.value)):
            names.update(places_in(*one.targets, use=ast.Store))
    return names
