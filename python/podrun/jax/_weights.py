"""Makes sure that all instances have one model."""

from typing import Any, TypeVar

import jax

import podrun
from podrun._training import alike

_Tree = TypeVar("_Tree")


def broadcast(tree: _Tree) -> _Tree:
    """Returns the pytree of instance 0. Weights that come from one seed do not need it."""
    job = podrun.init()
    alike.check_models(job, describe(tree))
    first: _Tree = jax.device_put(jax.tree.map(lambda leaf: alike.broadcast(job, leaf), tree))
    return first


def describe(tree: Any) -> list[str]:
    return [
        f"{jax.tree_util.keystr(path)} ({jax.typeof(leaf).str_short()})".strip()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
