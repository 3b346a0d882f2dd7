"""Tells how a script combines, over its processes, what podrun has joined in its training loop.

A number stands for each process's share. A list, a set or a meter has everything already.
"""

import ast
import re
from collections.abc import Collection
from types import CodeType

from podrun._exact.loop_code import derived, divisions_in, nodes_of, places_in

_MEAN = re.compile(r"/|mean|avg|average|compute\(")
_OF_ALL_INSTANCES = re.compile(
    r"(.*\.)?(all_reduce|all_gather\w*|gather_object)|(.*utils\.)?(gather|reduce)"
)


def wholes_in(code: CodeType, containers: Collection[str]) -> set[str]:
    """Returns `containers`, and the variables that have their items or their totals."""
    assignments = (one for one in nodes_of(code) if isinstance(one, ast.Assign))
    return derived({*containers}, (one for one in assignments if not is_mean(one.value)))


def is_mean(value: ast.expr) -> bool:
    return bool(_MEAN.search(ast.unparse(value)))


def line_of_own_collective(code: CodeType, name: str, is_container: bool) -> int | None:
    """Finds one that would count it once for each instance. A quotient is right all the same."""
    own = wholes_in(code, [name])
    divided = {it for pair in divisions_in(code) for it in places_in(*pair)}
    for call in (one for one in nodes_of(code) if isinstance(one, ast.Call)):
        given = own & {*places_in(*call.args)}
        if given and _OF_ALL_INSTANCES.fullmatch(ast.unparse(call.func)):
            is_divided = not derived(given, nodes_of(code)).isdisjoint(divided)
            is_sum = "reduce" in ast.unparse(call.func) or not is_container
            if not (re.search("AVG|mean|MAX|MIN", ast.unparse(call)) or (is_sum and is_divided)):
                return call.lineno
    return None
