"""Makes sure that all instances have one model."""

from typing import Any, TypeVar

import jax

from podrun import _native
from podrun._training import consistency
from podrun._values import kinds

_Tree = TypeVar("_Tree")


def broadcast(tree: _Tree) -> _Tree:
    """Returns the pytree of instance 0. Weights that come from one seed do not need it."""
    job = _native.members()
    consistency.check_models(job, describe(tree))

    def of_first(leaf: Any) -> Any:
        first = jax.device_put(consistency.broadcast(job, kinds.without_key_type(leaf)))
        if kinds.is_typed_key(leaf):
            return jax.random.wrap_key_data(first, impl=jax.random.key_impl(leaf))
        return first

    shared: _Tree = jax.tree.map(of_first, tree)
    return shared


def describe(tree: Any) -> list[str]:
    return [
        f"{jax.tree_util.keystr(path)} ({jax.typeof(leaf).str_short()})".strip()
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
