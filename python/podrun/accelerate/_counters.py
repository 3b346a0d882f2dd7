"""Finds a loop that counts on the number of its turns, which follows the layout."""

import ast
import dis
from collections.abc import Mapping
from types import CodeType, FrameType

import podrun
from podrun._exact.loop_code import nodes_of, value_of
from podrun.torch._loop_guard import variables_of


def check(loop: FrameType, before: dict[str, int], tested: set[str]) -> dict[str, int]:
    """Returns the loop's whole numbers. `before` are those of the step's turn before.

    The counters in `tested` stay the same in a step, so an `if` on them would hold in each turn.
    """
    counts = {name: one for name, one in variables_of(loop).items() if type(one) is int}
    for name in sorted(_read_names(loop.f_code) & counts.keys() & before.keys()):
        is_counter = name in tested or counts[name] == before[name] + 1
        if is_counter and not _is_only_taken_modulo_one(name, loop):
            raise podrun.Error(
                f"`{name}` counts the turns of the loop at {loop.f_code.co_filename}:"
                f"{loop.f_lineno}, and on this layout a step takes several; put the loop's "
                "body under `with accelerator.accumulate(model)`, and count steps only "
                "`if accelerator.sync_gradients`"
            )
    return counts


def _read_names(code: CodeType) -> set[str]:
    """From Python 3.13 on, one instruction may name two variables."""
    loads = (one for one in dis.get_instructions(code) if "LOAD" in one.opname)
    values = (one.argval for one in loads if one.opname not in ("LOAD_ATTR", "LOAD_CONST"))
    return {name for one in values for name in (one if isinstance(one, tuple) else [one])}


def _is_only_taken_modulo_one(name: str, loop: FrameType) -> bool:
    """Accumulation by hand asks for `step % accumulation`, which is 0 while it is off."""
    nodes, variables = nodes_of(loop.f_code), variables_of(loop)
    named = (one for one in nodes if isinstance(one, ast.Name) and one.id == name)
    uses = {one for one in named if isinstance(one.ctx, ast.Load)}
    remainders = (one for one in nodes if isinstance(one, ast.BinOp) and type(one.op) is ast.Mod)
    constant = (one.left for one in remainders if _is_one(one.right, variables))
    return bool(uses) and uses <= {part for one in constant for part in ast.walk(one)}


def _is_one(expression: ast.expr, variables: Mapping[str, object]) -> bool:
    value = value_of(expression, variables)
    return type(value) is int and value == 1
