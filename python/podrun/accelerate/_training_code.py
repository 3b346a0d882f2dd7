"""Finds what a training loop carries from one turn to the next."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import TypeGuard

from podrun._exact.loop_code import (
    contents_read,
    derived,
    divisions_in,
    frames_of_script,
    has_length,
    loop_at,
    nodes_of,
    places_in,
    stored_in_loop,
    targets_of,
    value_of,
)
from podrun.accelerate._combined import line_of_own_collective, wholes_in
from podrun.accelerate._statements import (
    GATHER,
    Update,
    assignments_in,
    follows,
    grows_with_batch,
    is_bounded,
    is_fixed,
    is_item,
    is_made_anew,
    is_move,
    keeps_gathered,
    keys_of,
    reads_of,
    stored_by,
    update_in,
)
from podrun.accelerate._updated import Updated
from podrun.torch._loop_guard import variables_of

_OF_RANK = re.compile(r"main_process|process_index|rank")


@dataclass
class Body:
    sums: dict[str, ast.expr] = field(default_factory=dict)
    """The sums, lists and meters that podrun can join, by their text."""
    containers: set[str] = field(default_factory=set)
    """Those of them that get the items or the calls of all micro-batches."""
    of_samples: set[str] = field(default_factory=set)
    """The sums that grow with a batch's size, so that a short step must add less to them."""
    of_gathered: set[str] = field(default_factory=set)
    """The sums of gathered values."""
    of_steps: set[str] = field(default_factory=set)
    """The sums of gradients, rates or weights, which only a step's last turn has updated."""
    of_data: set[str] = field(default_factory=set)
    """The variables that follow from the batch."""
    counters: dict[str, ast.expr] = field(default_factory=dict)
    """The variables whose changes do not depend on the data."""
    bars: list[ast.expr] = field(default_factory=list)
    """The objects that get `update(1)`."""
    logged: list[str] = field(default_factory=list)
    """The variables that get data above the backward pass, and that a last turn reads."""
    index: str | None = None
    """The variable that `enumerate` sets."""
    derived: set[str] = field(default_factory=set)
    """The sums, and the variables that the function computes from them."""
    wholes: set[str] = field(default_factory=set)
    """Those of them that are no process's share."""
    is_counted: bool = False
    """Whether the loop would notice if a step had fewer turns than the script's accumulation."""
    keeps_gathered: bool = False
    """Whether it gives gathered samples, or their sum, to a list or a meter."""
    sets_trigger: bool = False
    obstacle: str | None = None
    """Why the loop can run only on the script's own number of processes, and what to do."""

    def note_own(self, name: str, line: int) -> None:
        self.sums.pop(name, None)
        self.obstacle = (
            f"line {line} keeps in `{name}` what podrun cannot join; add to a plain variable or "
            "append to a list, once in each turn and under no condition, read that only below "
            "this line, and divide a list's sum by its own length"
        )

    def note_carried(self, name: str, line: int) -> None:
        self.sums.pop(name, None)
        self.obstacle = (
            f"line {line} keeps data in `{name}` for a later micro-batch, which may be another "
            "instance's; let the data set give each sample all that its loss needs, or change "
            "that between epochs"
        )

    def note_updated(self, name: str, line: int) -> None:
        self.obstacle = (
            f"line {line} keeps a gradient, a rate or a weight in `{name}`, and only a step's "
            "last turn has updated those; do that only `if accelerator.sync_gradients`"
        )

    def note_combined(self, name: str, line: int) -> None:
        self.sums.pop(name, None)
        self.obstacle = (
            f"line {line} combines `{name}` over the instances; use `accelerator.reduce` or "
            "`accelerator.gather_for_metrics`, which know what podrun has joined"
        )

    def note_call(self, name: str, is_of_first_batch: bool) -> None:
        self.obstacle = (
            f"a function that it calls sets `{name}` from each instance's first micro-batch; set "
            "that above the loop, from the same samples on all instances"
            if is_of_first_batch
            else f"a function that it calls changes `{name}` in every turn; hand the value to the "
            "loop and add it there, or if once in a step will do, make that change only `if "
            "accelerator.sync_gradients`"
        )

    def note_count(self, count: str, line: int) -> None:
        self.obstacle = (
            f"in line {line}, `{count}` counts the turns; count steps, and act on that count, only "
            "`if accelerator.sync_gradients`"
        )


class _Reader:
    def __init__(self, frame: FrameType, loop: ast.For | ast.While, loader: object) -> None:
        self.body, self._frame, self._loop, self._loader = Body(), frame, loop, loader
        self._variables = variables_of(frame)
        self._assignments = [*assignments_in(loop)]
        self.body.index = _index_of(loop, frame)
        self._updated = Updated(loop, self._variables)
        # A batch comes from the loop's header, or from `next` in the line that is running.
        sources = [one for one in self._assignments if one is loop or one.lineno == frame.f_lineno]
        batch = {it for one in sources for it in places_in(*targets_of(one))} - {self.body.index}
        self._data = derived(derived({*filter(None, batch)}, self._assignments), self._assignments)

    def read(self, accumulation: int) -> Body:
        body, loop = self.body, self._loop
        statements = [*self._in_turn(loop.body, [])]
        for at, (statement, tests) in enumerate(statements):
            update = update_in(statement)
            if update and not is_made_anew(update.target, loop, statement):
                self._sort(update, tests, [_head(one) for one, _ in statements[:at]])
            elif isinstance(statement, ast.Assign) and self._is_below_backward(statement):
                self._check_kept(statement, tests)
            if isinstance(statement, ast.Assign):
                self._check_carried(statement, [_head(one) for one, _ in statements[: at + 1]])
            body.sets_trigger |= "set_trigger()" in ast.unparse(_head(statement))
        # Until a step's end, a sum has only this instance's terms.
        for name in [*filter(self._is_in_loss, body.sums)]:
            body.note_carried(name, body.sums[name].lineno)
        for name in [*body.sums]:
            if line := line_of_own_collective(self._frame.f_code, name, name in body.containers):
                body.note_combined(name, line)
        body.of_data = self._data | body.sums.keys()
        body.of_samples = {name for name in body.of_samples if not self._is_divided_by_turns(name)}
        counts = {*body.counters, *filter(None, [body.index])}
        body.is_counted = not counts.isdisjoint(places_in(*loop.body))
        for statement, _ in statements:
            if isinstance(statement, ast.If):
                self._check_test(statement, counts, accumulation)
        if is_bounded(loop):
            body.note_count(ast.unparse(loop.iter), loop.lineno)
        body.logged = self._logged()
        body.derived = derived({*body.sums}, nodes_of(self._frame.f_code))
        numbers = derived(body.sums.keys() - body.containers, nodes_of(self._frame.f_code))
        body.wholes = wholes_in(self._frame.f_code, body.sums.keys() & body.containers) - numbers
        return body

    def _logged(self) -> list[str]:
        tests = (one for one in ast.walk(self._loop) if isinstance(one, ast.If))
        last = (one for one in tests if "sync_gradients" in ast.unparse(one.test))
        read = places_in(*filter(self._is_below_backward, last), use=ast.Load)
        above = (one for one in self._assignments if not self._is_below_backward(one))
        own = {it for one in above for it in places_in(*targets_of(one), use=ast.Store)}
        own -= {*self.body.sums, *self.body.counters}
        return sorted(filter(str.isidentifier, own & self._data & {*read}))

    def _in_turn(
        self, statements: list[ast.stmt], tests: list[ast.expr]
    ) -> Iterator[tuple[ast.stmt, list[ast.expr]]]:
        """Yields what any turn may run, with its conditions."""
        for one in statements:
            match one:
                case ast.If(test) if "sync_gradients" in ast.unparse(test):
                    if any(isinstance(it, ast.Continue) for it in ast.walk(one)):
                        return
                # To skip a batch is an error of its own.
                case ast.If(_, [*_, ast.Continue()]) if not self._is_below_backward(one):
                    pass
                case ast.If(test) if self._is_setting(test):
                    is_on = value_of(test, self._variables)
                    yield from self._in_turn(one.body if is_on else one.orelse, tests)
                case ast.If(test) | ast.For(iter=test) | ast.While(test):
                    inner = [*self._in_turn(one.body + one.orelse, [*tests, test])]
                    if isinstance(one, ast.If) and inner:
                        yield one, tests
                    yield from inner
                case ast.With(body=inner_body) | ast.Try(body=inner_body):
                    yield from self._in_turn(inner_body, tests)
                case _:
                    yield one, tests

    def _is_below_backward(self, statement: ast.stmt) -> bool:
        lines = (one.lineno for one in _backward_calls(self._loop))
        # A function that the loop calls may make it.
        return statement.lineno > min(lines, default=self._loop.body[0].lineno)

    def _is_setting(self, test: ast.expr) -> bool:
        """Such as `args.with_tracking`."""
        text = ast.unparse(test)
        may_change = text in places_in(self._loop, use=ast.Store) or _OF_RANK.search(text)
        return not may_change and type(value_of(test, self._variables)) is bool

    def _sort(self, update: Update, tests: list[ast.expr], above: list[ast.AST]) -> None:
        body, (target, kind, terms) = self.body, update
        name, line = ast.unparse(target), target.lineno
        has_data = not self._data.isdisjoint(places_in(*terms, *tests, *keys_of(target)))
        is_constant = all(isinstance(one, ast.Constant) for one in terms)
        is_joinable = is_fixed(target) and not tests and name not in places_in(*above, *terms)
        if self._updated.is_in(terms) and kind != "item" and is_fixed(target):
            if has_data or tests or kind == "other":
                return body.note_updated(name, line)
            body.of_steps.add(name)
            has_data = True
        if kind in ("list", "update") or isinstance(value_of(target, self._variables), list):
            body.containers.add(name)
        if kind == "update":
            if is_fixed(target) and terms and is_constant:
                body.bars.append(target)
            elif is_fixed(target) and has_data and not tests:
                body.sums[name] = target
                body.keeps_gathered |= keeps_gathered(terms, self._loop)
            elif has_data:
                body.note_own(name, line)
        elif kind == "item":
            keys = {*places_in(target)} & {*self._data, *body.counters, body.index}
            is_new_row = "len" in places_in(target)
            if has_data and (is_new_row or keys - {name}) and not tests:
                body.note_own(name, line)
        elif kind == "list" and is_joinable and not self._is_divided_by_turns(name):
            body.sums[name] = target
            body.keeps_gathered |= keeps_gathered(terms, self._loop)
        elif kind == "sum" and is_joinable and not is_constant:
            body.sums[name] = target
            body.of_samples |= {name} if grows_with_batch(terms[0], self._loop) else set()
            body.of_gathered |= {name} if follows(terms, GATHER, self._loop) else set()
        elif is_fixed(target) and not has_data and kind != "list":
            body.counters[name] = target
        elif has_data or kind == "sum":
            body.note_own(name, line)

    def _check_kept(self, one: ast.Assign, tests: list[ast.expr]) -> None:
        """Such as `if loss < best: best = loss`, or a flag. Only one instance would set it."""
        tested, is_flag = places_in(*tests), isinstance(one.value, ast.Constant)
        for target in one.targets if self._data.intersection(tested) else ():
            name = ast.unparse(target)
            if (is_flag or name in tested) and not is_made_anew(target, self._loop, one):
                self.body.obstacle = (
                    f"line {one.lineno} sets `{name}` for some micro-batches only; do that `if "
                    "accelerator.sync_gradients`, or stop by `accelerator.set_trigger()`"
                )

    def _check_carried(self, one: ast.Assign, so_far: list[ast.AST]) -> None:
        """Such as `previous = batch`. A script may keep a first batch, but not for its loss."""
        is_of_data = not (self._data.isdisjoint(places_in(one.value)) or is_move(one))
        tests = (it for tree in so_far for it in ast.walk(tree) if isinstance(it, ast.Compare))
        for_none = [ast.unparse(it.left) for it in tests if ast.unparse(it).endswith(" None")]
        for target in stored_by(one) if is_of_data else ():
            name = ast.unparse(target.value if is_item(target) else target)
            reads = [it for tree in so_far for it in reads_of(name, tree, target)]
            first = min(reads, key=lambda it: it.lineno, default=one)
            is_carried = len(reads) > for_none.count(name) and name not in self.body.sums
            has_samples = not self._data.isdisjoint(contents_read(one.value))
            is_carried |= has_samples and name in for_none and self._is_in_loss(name)
            if is_carried and not is_made_anew(target, self._loop, first):
                note = self.body.note_carried if self._is_in_loss(name) else self.body.note_own
                note(name, one.lineno)

    def _is_in_loss(self, name: str) -> bool:
        above = [one for one in self._assignments if not self._is_below_backward(one)]
        return not derived({name}, above).isdisjoint(places_in(*_backward_calls(self._loop)))

    def _is_divided_by_turns(self, name: str) -> bool:
        frame, counts = self._frame, {*self.body.counters, self.body.index}
        divisors = (by for one, by in divisions_in(frame.f_code) if name in places_in(one))
        return any(
            has_length(by, frame, self._loader)
            or "accumulation" in ast.unparse(by)
            or not counts.isdisjoint(places_in(by))
            for by in divisors
        )

    def _check_test(self, one: ast.If, counts: set[str], accumulation: int) -> None:
        """A count stays the same over the turns that a layout adds, so each would pass the test."""
        remainders = [it for it in ast.walk(one.test) if _is_remainder(it)]
        used = [name for name in places_in(one.test) if name in counts]
        for remainder in remainders:
            if value_of(remainder.right, self._variables) == 1:
                used = [name for name in used if name not in places_in(remainder.left)]
        # With accumulation, only the last turn has the step's last count.
        has_first = any(ast.unparse(it.left) == self.body.index for it in remainders)
        # Above the backward pass, a loop is left in a step's first turn, which does no harm.
        is_exit = isinstance(one.body[-1], ast.Break | ast.Return)
        is_harmless = is_exit and not self._is_below_backward(one)
        if used and (accumulation == 1 or has_first) and not is_harmless:
            self.body.note_count(used[0], one.lineno)


def body_of(frame: FrameType, loader: object, accumulation: int) -> Body:
    if not linecache.getlines(frame.f_code.co_filename):
        return Body(obstacle="podrun cannot read its source; put the script into a .py file")
    loop = loop_at(frame)
    return _Reader(frame, loop, loader).read(accumulation) if loop else Body()


def epoch_around(loop: FrameType) -> int | None:
    """Returns the variable of the script's `for epoch in range(...)`, if it has one."""
    for frame in frames_of_script(loop):
        for one in filter(is_bounded, nodes_of(frame.f_code)):
            is_around = one.lineno < frame.f_lineno <= (one.end_lineno or 0)
            is_of_epochs = "epoch" in f"{ast.unparse(one.target)} {ast.unparse(one.iter)}".lower()
            if is_around and is_of_epochs and one is not loop_at(loop):
                epoch = value_of(one.target, variables_of(frame))
                return max(epoch, 0) if type(epoch) is int else None
    return None


def assigned_by(frame: FrameType) -> set[str]:
    """Returns the variables that the loop in `frame` sets, and those that follow from them."""
    return derived(stored_in_loop(frame), nodes_of(frame.f_code))


def starts_training(frame: FrameType) -> bool:
    """Whether it is at the head of a loop that calls an accelerator's `backward`."""
    loop = loop_at(frame)
    if not (isinstance(loop, ast.For) and frame.f_lineno < loop.body[0].lineno):
        return False
    return any(one.args and "acc" in ast.unparse(one.func) for one in _backward_calls(loop))


@functools.cache
def _backward_calls(loop: ast.stmt) -> list[ast.Call]:
    calls = (one for one in ast.walk(loop) if isinstance(one, ast.Call))
    return [one for one in calls if ast.unparse(one.func).endswith("backward")]


def _head(statement: ast.stmt) -> ast.AST:
    return statement.test if isinstance(statement, ast.If) else statement


def _is_remainder(one: ast.AST) -> TypeGuard[ast.BinOp]:
    return isinstance(one, ast.BinOp) and isinstance(one.op, ast.Mod)


def _index_of(loop: ast.stmt, frame: FrameType) -> str | None:
    """The items may have a name, as after `bar = tqdm(enumerate(loader))`."""
    match loop:
        case ast.For(ast.Tuple([ast.Name(name), _]), items):
            assignments = (one for one in nodes_of(frame.f_code) if isinstance(one, ast.Assign))
            own = (it.value for it in assignments if ast.unparse(items) in places_in(*it.targets))
            return name if "enumerate" in places_in(items, *own) else None
    return None
