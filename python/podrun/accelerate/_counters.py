"""Finds a loop that counts on the number of its turns, which follows the layout."""

import ast
import dis
import functools
import linecache
import re
from collections.abc import Mapping
from types import CodeType, FrameType

import podrun
from podrun.torch._loop_guard import variables_of


def check(loop: FrameType, before: dict[str, int]) -> dict[str, int]:
    """Returns the loop's whole numbers. `before` are those of the step's turn before."""
    counts = {name: one for name, one in variables_of(loop).items() if type(one) is int}
    for name in sorted(_read_names(loop.f_code) & counts.keys() & before.keys()):
        if counts[name] == before[name] + 1 and not _is_only_taken_modulo_one(name, loop):
            raise podrun.Error(
                f"`{name}` counts the turns of the loop at {loop.f_code.co_filename}:"
                f"{loop.f_lineno}, and on this layout a step takes several; put the loop's "
                "body under `with accelerator.accumulate(model)`, and count steps only "
                "`if accelerator.sync_gradients`"
            )
    return counts


def needs_all_batches(loop: FrameType, loader: object, is_of_training: bool) -> bool:
    """Whether an evaluation's result would follow the layout, if its batches were shared out."""
    loops = (one for one in _nodes_of(loop.f_code) if isinstance(one, ast.For))
    own = (one for one in loops if one.lineno <= loop.f_lineno < one.body[0].lineno)
    calls = (part for one in own for part in ast.walk(one) if isinstance(part, ast.Call))
    gathers = [one for one in calls if re.search(r"\.gather(_for_metrics)?\(", ast.unparse(one))]
    if _shares_by_itself(loop.f_code):
        return False
    is_averaged = any(ast.unparse(one.func).endswith(".mean") for one in gathers)
    return is_averaged or _divides_by_length(loop, loader) or (is_of_training and not gathers)


def _shares_by_itself(code: CodeType) -> bool:
    """It names a file by its rank, or makes collective calls that podrun does not wrap."""
    nodes = _nodes_of(code)
    texts = (ast.unparse(one) for one in nodes if isinstance(one, ast.FormattedValue))
    called = {ast.unparse(one.func) for one in nodes if isinstance(one, ast.Call)}
    is_raw = any(
        re.search(r"^gather$|^reduce$|gather_object|all_gather|all_reduce", it) for it in called
    )
    return is_raw or any("process_index" in one for one in texts)


def _divides_by_length(loop: FrameType, loader: object) -> bool:
    """Whether the loop's function has `total / len(loader)`."""
    variables = variables_of(loop)
    divisions = (
        one for one in _nodes_of(loop.f_code) if isinstance(one, ast.BinOp | ast.AugAssign)
    )
    parts = (
        part
        for one in divisions
        if type(one.op) is ast.Div
        for part in ast.walk(one.right if isinstance(one, ast.BinOp) else one.value)
    )
    lengths = (one for one in parts if isinstance(one, ast.Call) and ast.unparse(one.func) == "len")
    return any(_value(it, variables) is loader for one in lengths for it in one.args)


@functools.cache
def _nodes_of(code: CodeType) -> list[ast.AST]:
    lines = {line for *_, line in code.co_lines()}
    nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    return [one for one in nodes if getattr(one, "lineno", 0) in lines]


def _read_names(code: CodeType) -> set[str]:
    """From Python 3.13 on, one instruction may name two variables."""
    loads = (one for one in dis.get_instructions(code) if "LOAD" in one.opname)
    values = (one.argval for one in loads if one.opname not in ("LOAD_ATTR", "LOAD_CONST"))
    return {name for one in values for name in (one if isinstance(one, tuple) else [one])}


def _is_only_taken_modulo_one(name: str, loop: FrameType) -> bool:
    """Accumulation by hand asks for `step % accumulation`, which is 0 while it is off."""
    nodes, variables = _nodes_of(loop.f_code), variables_of(loop)
    named = (one for one in nodes if isinstance(one, ast.Name) and one.id == name)
    uses = {one for one in named if isinstance(one.ctx, ast.Load)}
    remainders = (one for one in nodes if isinstance(one, ast.BinOp) and type(one.op) is ast.Mod)
    constant = (one.left for one in remainders if _is_one(one.right, variables))
    return bool(uses) and uses <= {part for one in constant for part in ast.walk(one)}


def _value(expression: ast.expr, variables: Mapping[str, object]) -> object:
    name, *attributes = ast.unparse(expression).split(".")
    return functools.reduce(lambda one, key: getattr(one, key, 0), attributes, variables.get(name))


def _is_one(expression: ast.expr, variables: Mapping[str, object]) -> bool:
    value = _value(expression, variables)
    return type(value) is int and value == 1
