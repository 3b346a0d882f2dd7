"""Reads the source of the function that has a loop over a loader."""

import ast
import functools
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType

from podrun._patches.cpython import module_of
from podrun.torch._loop_guard import variables_of
from podrun.torch._reachable import is_of_program

_OF_SHAPE = re.compile(r"device|dtype|ndim|shape|size|new_(empty|full|ones|zeros)")
_TAKES_SHAPE = re.compile(r"len|to|type_as|\w+_like")


@functools.cache
def nodes_of(code: CodeType) -> list[ast.AST]:
    lines = {line for *_, line in code.co_lines()}
    return [one for one in nodes_in_file(code) if getattr(one, "lineno", 0) in lines]


def nodes_in_file(code: CodeType) -> list[ast.AST]:
    return _nodes_in("".join(linecache.getlines(code.co_filename)))


@functools.cache
def _nodes_in(source: str) -> list[ast.AST]:
    return [*ast.walk(ast.parse(source))]


def frames_of_script(frame: FrameType) -> Iterator[FrameType]:
    """Yields it and its callers, but for those in libraries."""
    return (one for one, _ in traceback.walk_stack(frame) if is_of_program(module_of(one)))


def loop_at(frame: FrameType) -> ast.For | ast.While | None:
    """Returns the innermost loop around the line that `frame` is running."""
    loops = (one for one in nodes_of(frame.f_code) if isinstance(one, ast.For | ast.While))
    around = (one for one in loops if one.lineno <= frame.f_lineno <= (one.end_lineno or 0))
    return max(around, key=lambda one: one.lineno, default=None)


def stored_in_loop(frame: FrameType) -> set[str]:
    return {*places_in(*filter(None, [loop_at(frame)]), use=ast.Store)}


def of_comprehensions(tree: ast.AST) -> set[str]:
    return {*places_in(*(it.target for it in ast.walk(tree) if isinstance(it, ast.comprehension)))}


def divisions_in(code: CodeType) -> Iterator[tuple[ast.expr, ast.expr]]:
    for one in nodes_of(code):
        if isinstance(one, ast.BinOp) and type(one.op) is ast.Div:
            yield one.left, one.right
        elif isinstance(one, ast.AugAssign) and type(one.op) is ast.Div:
            yield one.target, one.value


def divided_at(frame: FrameType) -> ast.expr | None:
    """Returns the dividend, if `frame` is working out a divisor."""
    return _divided_at(frame.f_code, frame.f_lasti)


@functools.cache
def _divided_at(code: CodeType, offset: int) -> ast.expr | None:
    """A script may ask for a loader's length in every turn."""
    line, _, column, _ = [*code.co_positions()][offset // 2]
    for total, by in divisions_in(code):
        starts = {(one.lineno, one.col_offset) for one in ast.walk(by) if type(one) is ast.Call}
        if (line, column) in starts:
            return total
    return None


def arguments_at(frame: FrameType) -> list[ast.expr]:
    """Returns those of the call that `frame` is making."""
    return _arguments_at(frame.f_code, frame.f_lasti)


@functools.cache
def _arguments_at(code: CodeType, offset: int) -> list[ast.expr]:
    _, line, _, column = [*code.co_positions()][offset // 2]
    calls = (one for one in nodes_of(code) if isinstance(one, ast.Call))
    own = [one for one in calls if (one.end_lineno, one.end_col_offset) == (line, column)]
    return [it for one in own for it in (*one.args, *(named.value for named in one.keywords))]


def has_length(expression: ast.expr, frame: FrameType, loader: object) -> bool:
    calls = (one for one in ast.walk(expression) if isinstance(one, ast.Call))
    measured = [it for one in calls if ast.unparse(one.func) == "len" for it in one.args]
    return any(value_of(one, variables_of(frame)) is loader for one in measured)


def loops_over(frame: FrameType, loader: object) -> bool:
    variables = variables_of(frame)
    return any(_value(one, variables) is loader for one in _looped_over(frame.f_code))


@functools.cache
def _looped_over(code: CodeType) -> list[str]:
    loops = (one for one in nodes_of(code) if isinstance(one, ast.For))
    parts = (one.generators for one in nodes_of(code) if hasattr(one, "generators"))
    return places_in(*(one.iter for one in (*loops, *(one for part in parts for one in part))))


def value_of(expression: ast.expr, variables: Mapping[str, object]) -> object:
    return _value(ast.unparse(expression), variables)


def _value(text: str, variables: Mapping[str, object]) -> object:
    """Follows a name and its attributes, and so runs none of the script's calls."""
    name, *attributes = text.split(".")
    return functools.reduce(lambda one, key: getattr(one, key, 0), attributes, variables.get(name))


def derived(names: set[str], nodes: Iterable[ast.AST]) -> set[str]:
    """Returns `names`, and the variables that assignments among `nodes` compute from them."""
    found = {*names}
    assignments = (one for one in nodes if isinstance(one, ast.Assign | ast.For))
    for one in sorted(assignments, key=lambda one: one.lineno):
        if not found.isdisjoint(places_in(one.iter if isinstance(one, ast.For) else one.value)):
            found.update(places_in(*targets_of(one), use=ast.Store))
    return found


def targets_of(one: ast.Assign | ast.For) -> list[ast.expr]:
    return one.targets if isinstance(one, ast.Assign) else [one.target]


def contents_read(tree: ast.AST) -> Iterator[str]:
    """Yields the variables there, but for those of which it reads only the shape or the type."""
    parts: Iterable[ast.AST] = ast.iter_child_nodes(tree)
    match tree:
        case ast.Name(name):
            yield name
        case ast.Attribute(_, name) if _OF_SHAPE.fullmatch(name):
            return
        case ast.Call(ast.Name(name) | ast.Attribute(_, name) as function):
            parts = [function] if _TAKES_SHAPE.fullmatch(name) else parts
    yield from (it for one in parts for it in contents_read(one))


def places_in(*trees: ast.AST, use: type[ast.expr_context] = ast.expr_context) -> list[str]:
    """Returns the text of each variable, attribute and item there, such as `self.sums[0]`."""
    nodes = (one for tree in trees for one in ast.walk(tree))
    places = (one for one in nodes if isinstance(one, ast.Name | ast.Attribute | ast.Subscript))
    return [ast.unparse(one) for one in places if isinstance(one.ctx, use)]
