"""Makes any Python program record its training steps, for `podrun verify`.

The agent's `sitecustomize` imports this. It needs no podrun package, and does nothing until the
program imports a framework.
"""

import functools
import importlib

from podrun_imports import after_import

WATCHERS = {
    "torch": ("pytorch", "watch"),
    "keras.src.callbacks.callback_list": ("keras", "watch"),
    "podrun.jax._means": ("jax", "watch_podrun"),
    "optax": ("jax", "watch_optax"),
}


def watch(watcher: str, function: str, module: object) -> None:
    getattr(importlib.import_module(f"podrun_watchers.{watcher}"), function)(module)


after_import.update({name: functools.partial(watch, *names) for name, names in WATCHERS.items()})
