"""Acts on a module once the program has imported it."""

from __future__ import annotations

import importlib.machinery
import sys

# To import typing would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

after_import: dict[str, Callable[[Any], object]] = {}
"""By a module's name, what to call with it."""


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = name in after_import and importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            after_import[name](module)

        spec.loader.exec_module = execute_and_act
        return spec


sys.meta_path.insert(0, _Finder)
