"""Tells from its code whether an evaluation's batches can be shared out."""

import ast
import re
from types import CodeType, FrameType

from podrun._exact.loop_code import divisions_in, frames_of_script, has_length, loop_at, nodes_of
from podrun.accelerate._statements import (
    GATHER,
    are_gathered_samples,
    is_bounded,
    is_made_anew,
    update_in,
)

_IS_FIRST = re.compile(r"^(?!.* or )(.* and )?[\w.]*(is_(local_)?main_process|process_index == 0)")


def needs_all_batches(loop: FrameType, loader: object, is_of_training: bool) -> bool:
    """Whether an evaluation's result would follow the layout, if its batches were shared out."""
    if _shares_by_itself(loop.f_code):
        return False
    if any(has_length(by, loop, loader) for _, by in divisions_in(loop.f_code)):
        return True
    # A comprehension, or a call of `next`, may stand in another loop's body.
    statement = loop_at(loop)
    is_own = statement and loop.f_lineno < statement.body[0].lineno
    if not (statement and is_own and GATHER.search(text := ast.unparse(statement))):
        return is_of_training
    # The width of the padding follows the other instances' batches. A tokenizer drops it.
    if "pad_across_processes(" in text and "decode(" not in text:
        return True
    nodes = [*ast.walk(statement)]
    is_cut_short = any(isinstance(one, ast.Break | ast.Return) for one in nodes)
    is_cut_short |= is_bounded(statement)
    return is_cut_short or any(_keeps_own_result(one, statement) for one in nodes)


def updates_with_gathered(loop: FrameType) -> bool:
    """Whether it gives gathered samples to a metric, which must then not gather them again."""
    if not (statement := loop_at(loop)):
        return False
    updates = filter(None, map(update_in, ast.walk(statement)))
    return any(it.kind == "update" and are_gathered_samples(it.terms, statement) for it in updates)


def is_on_one_process(loop: FrameType) -> bool:
    """Whether it runs under `if accelerator.is_main_process`, in its function or in a caller."""
    return any(
        _IS_FIRST.search(ast.unparse(one.test))
        for frame in frames_of_script(loop)
        for one in nodes_of(frame.f_code)
        if isinstance(one, ast.If)
        and one.body[0].lineno <= frame.f_lineno <= (one.body[-1].end_lineno or 0)
    )


def _keeps_own_result(statement: ast.AST, loop: ast.stmt) -> bool:
    """Whether it collects anything but the samples that a gather returns."""
    if not (isinstance(statement, ast.stmt) and (update := update_in(statement))):
        return False
    target, kind, terms = update
    is_bar = kind == "update" and all(isinstance(one, ast.Constant) for one in terms)
    return not (
        is_bar or is_made_anew(target, loop, statement) or are_gathered_samples(terms, loop)
    )


def _shares_by_itself(code: CodeType) -> bool:
    """It names a file by its rank, or makes collective calls that podrun does not wrap."""
    nodes = nodes_of(code)
    texts = (ast.unparse(one) for one in nodes if isinstance(one, ast.FormattedValue))
    called = {ast.unparse(one.func) for one in nodes if isinstance(one, ast.Call)}
    is_raw = any(
        re.search(r"^gather$|^reduce$|gather_object|all_gather|all_reduce", it) for it in called
    )
    return is_raw or any("process_index" in one for one in texts)
