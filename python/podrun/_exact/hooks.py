"""The hooks that a script has put on a model's layers and weights, which no checkpoint holds."""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn

import podrun
from podrun._exact.script_code import is_of_script
from podrun._patches.torch import hook_tables
from podrun._training import messages

_FEEDS = {"append", "extend", "update", "log", "print", "add_scalar", "add_histogram"}


class _Hook(NamedTuple):
    name: str
    table: dict[int, Any]
    key: int
    function: Any


class Hooks:
    """Make it once the training's start has registered its hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._awaited = model, dict[str, bool]()
        self._first = self._names()

    def _all(self) -> Iterator[_Hook]:
        for name, table in hook_tables(self._model):
            # Pruning renames a weight.
            path = name.removesuffix("_orig")
            for key, hook in [*table.items()]:
                if is_of_script(function := _function_of(hook)):
                    yield _Hook(f"`{function.__qualname__}` on {path}", table, key, function)

    def _names(self) -> set[str]:
        return {one.name for one in self._all()}

    def saved(self) -> dict[str, Any]:
        new = (one for one in self._all() if one.name not in self._first)
        added = self._awaited | {one.name: _returns_a_value(one.function) for one in new}
        return {"added": added, "removed": sorted(self._first - self._names())}

    def restore(self, saved: Mapping[str, Any]) -> None:
        for one in self._all():
            if one.name in saved["removed"]:
                del one.table[one.key]
        self._awaited = {key: saved["added"][key] for key in saved["added"].keys() - self._names()}

    def check(self) -> None:
        """Call it after a step, since a script may register them anew in each epoch."""
        awaited, self._awaited = self._awaited, {}
        for name in sorted(awaited.keys() - self._names() if awaited else ()):
            text = (
                f"the saved run had registered the hook {name}, which a checkpoint cannot hold; "
                "register it in a resumed run too, as the training or each later epoch starts"
            )
            if awaited[name]:
                raise podrun.CheckpointError(text)
            messages.not_repeatable(text)


def _function_of(hook: Any) -> Any:
    while isinstance(hook, functools.partial):
        hook = hook.func
    hook = inspect.unwrap(hook)
    return hook if inspect.isroutine(hook) else type(hook)


def _returns_a_value(function: Any) -> bool:
    """Such a hook changes the training. Any other usually only watches it."""
    code = getattr(function.__call__ if isinstance(function, type) else function, "__code__", None)
    # A lambda returns the result of its `append` too.
    if not code or (code.co_name == "<lambda>" and not _FEEDS.isdisjoint(code.co_names)):
        return False
    steps = pairwise(dis.get_instructions(code))
    returned = (before for before, one in steps if one.opname == "RETURN_VALUE")
    return any((one.opname, one.argval) != ("LOAD_CONST", None) for one in returned)
