"""Makes any Python program record its training steps, for `podrun verify`.

Python imports this at start-up, from PYTHONPATH. It needs no podrun package, and does nothing until
the program imports a framework.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

WATCHERS = {
    "torch": ("pytorch", "watch"),
    "keras.src.callbacks.callback_list": ("keras", "watch"),
    "podrun.jax._means": ("jax", "watch_podrun"),
    "optax": ("jax", "watch_optax"),
}


class AfterImports:
    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        spec: Any = name in WATCHERS and importlib.machinery.PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        execute, (watcher, function) = spec.loader.exec_module, WATCHERS[name]

        def execute_and_watch(module: Any) -> None:
            execute(module)
            getattr(importlib.import_module(f"podrun_watchers.{watcher}"), function)(module)

        spec.loader.exec_module = execute_and_watch
        return spec


def run_the_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


sys.meta_path.insert(0, AfterImports())
run_the_hidden_sitecustomize()
