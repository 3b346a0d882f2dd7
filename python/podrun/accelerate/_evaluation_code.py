"""Tells from its code whether an evaluation's batches can be shared out."""

import ast
import re
import traceback
from types import CodeType, FrameType

from podrun._exact.loop_code import (
    divisions_in,
    has_length,
    loop_at,
    nodes_of,
    places_in,
    targets_of,
)
from podrun._patches.cpython import module_of
from podrun.torch._reachable import is_of_program

_IS_FIRST = re.compile(r"^(?!.* or )(.* and )?[\w.]*(is_(local_)?main_process|process_index == 0)")
_GATHER = re.compile(r"\.gather(_for_metrics)?\(")
_REDUCTION = re.compile(r"\b(mean|sum|item|std)\(|\.(max|min)\(\)")
_COLLECTING = ("add", "add_", "add_batch", "append", "extend", "update")


def needs_all_batches(loop: FrameType, loader: object, is_of_training: bool) -> bool:
    """Whether an evaluation's result would follow the layout, if its batches were shared out."""
    if _shares_by_itself(loop.f_code):
        return False
    nodes = [*ast.walk(statement)] if (statement := loop_at(loop)) else []
    if any(has_length(by, loop, loader) for _, by in divisions_in(loop.f_code)):
        return True
    if not any(_GATHER.search(ast.unparse(one)) for one in nodes if isinstance(one, ast.Call)):
        return is_of_training
    return _keeps_own_results([one for one in nodes if isinstance(one, ast.stmt)])


def is_on_one_process(loop: FrameType) -> bool:
    """Whether it runs under `if accelerator.is_main_process`, in its function or in a caller."""
    frames = (one for one, _ in traceback.walk_stack(loop) if is_of_program(module_of(one)))
    return any(
        _IS_FIRST.search(ast.unparse(one.test))
        for frame in frames
        for one in nodes_of(frame.f_code)
        if isinstance(one, ast.If)
        and one.body[0].lineno <= frame.f_lineno <= (one.body[-1].end_lineno or 0)
    )


def _keeps_own_results(statements: list[ast.stmt]) -> bool:
    """Whether they collect anything but the samples that a gather returns."""
    gathered, made = set[str](), set[str]()

    def is_gathered(value: ast.AST) -> bool:
        text = ast.unparse(value)
        has_gather = _GATHER.search(text) or not gathered.isdisjoint(places_in(value))
        return bool(has_gather) and not _REDUCTION.search(text)

    for one in sorted(statements, key=lambda one: one.lineno):
        match one:
            case ast.Expr(ast.Call(ast.Attribute(target, name)) as value) if name in _COLLECTING:
                if all(isinstance(it, ast.Constant) for it in [*value.args, *value.keywords]):
                    continue
            case ast.AugAssign(target, _, value):
                pass
            case ast.Assign([ast.Subscript(target)], value):
                pass
            case ast.Assign([target], value) if ast.unparse(target) in {*places_in(value)} - made:
                pass
            case ast.Assign(value=source) | ast.For(iter=source):
                made.update(names := places_in(*targets_of(one), use=ast.Store))
                gathered = gathered | {*names} if is_gathered(source) else gathered - {*names}
                continue
            case _:
                continue
        if ast.unparse(target) not in made and not is_gathered(value):
            return True
    return False


def _shares_by_itself(code: CodeType) -> bool:
    """It names a file by its rank, or makes collective calls that podrun does not wrap."""
    nodes = nodes_of(code)
    texts = (ast.unparse(one) for one in nodes if isinstance(one, ast.FormattedValue))
    called = {ast.unparse(one.func) for one in nodes if isinstance(one, ast.Call)}
    is_raw = any(
        re.search(r"^gather$|^reduce$|gather_object|all_gather|all_reduce", it) for it in called
    )
    return is_raw or any("process_index" in one for one in texts)
