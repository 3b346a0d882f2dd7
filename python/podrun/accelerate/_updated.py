"""Finds where a loop reads what only a step's last turn has updated: gradients, rates, weights."""

import ast
import inspect
import re
from collections.abc import Mapping

from podrun._exact.loop_code import of_comprehensions, places_in, value_of
from podrun._exact.script_code import is_of_script
from podrun.torch._reachable import names_in

# After a call that matches the first, the second has changed.
_UPDATES = {
    r"backward$": r"\.grad\b|clip_grad_norm_|get_total_norm",
    r"(?i)sched\w*\.step$": r"\.(param_groups|get_lr|get_last_lr)\b",
    r"(?i)opt\w*\.step$": r"\.(\w*parameters|state_dict|weight|bias)\b",
}


class Updated:
    def __init__(self, loop: ast.stmt, variables: Mapping[str, object]) -> None:
        self._variables, self._names = variables, set[str]()
        calls = [one for one in ast.walk(loop) if isinstance(one, ast.Call)]
        self._patterns = [
            (one.lineno, changed)
            for called, changed in _UPDATES.items()
            for one in calls
            if re.search(called, ast.unparse(one.func))
        ]
        assignments = (it for it in ast.walk(loop) if isinstance(it, ast.Assign | ast.AugAssign))
        for one in sorted(assignments, key=lambda one: one.lineno):
            if self.is_in([one.value]):
                self._names.update(places_in(one, use=ast.Store))
                self._names -= of_comprehensions(one)

    def is_in(self, terms: list[ast.expr]) -> bool:
        return not self._names.isdisjoint(places_in(*terms)) or any(
            term.lineno >= line and re.search(changed, self._text(term))
            for term in terms
            for line, changed in self._patterns
        )

    def _text(self, term: ast.expr) -> str:
        """Has the attributes that the script's functions in it use."""
        calls = (one.func for one in ast.walk(term) if isinstance(one, ast.Call))
        called = (value_of(one, self._variables) for one in calls)
        own = (inspect.unwrap(it) for it in called if inspect.isfunction(it) and is_of_script(it))
        used = (name for one in own for name in names_in(one.__code__, ("_ATTR", "_METHOD")))
        return " .".join([ast.unparse(term), *used])
