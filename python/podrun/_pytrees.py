"""JAX's pytrees in a checkpoint.

A checkpoint holds no code, so a tree with classes of its own, such as an Optax state, is saved as
its leaves. The tree that the program has made by the time of a resume gives them their places.
"""

import sys
from typing import Any

from podrun import _native

_MARK = "podrun.pytree"


def flattened(value: Any) -> Any:
    """`value` itself, unless it is such a tree."""
    if not (jax := sys.modules.get("jax")) or _is_plain(value):
        return value
    try:
        leaves = _leaves(value)
    except (TypeError, ValueError):
        return value
    is_of_jax = not leaves or any(isinstance(leaf, jax.Array) for leaf in leaves.values())
    return {_MARK: leaves} if is_of_jax else value


def restored(name: str, saved: Any, present: Any) -> Any:
    if not (isinstance(saved, dict) and _MARK in saved):
        return saved
    import jax

    leaves, places = saved[_MARK], _leaves(present)
    for path in sorted(leaves.keys() | places.keys()):
        forms = [_form(side[path]) if path in side else "nothing" for side in (leaves, places)]
        if forms[0] != forms[1]:
            raise _native.CheckpointError(
                f"the checkpoint has {forms[0]} as {name}.{path}, and the program has {forms[1]}; "
                "make the same pytree before the checkpoint is opened"
            )
    return jax.tree.unflatten(jax.tree.structure(present), [leaves[path] for path in places])


def _leaves(tree: Any) -> dict[str, Any]:
    import jax

    paths = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}


def _form(leaf: Any) -> str:
    return f"shape {list(getattr(leaf, 'shape', ()))}"


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or sys.modules["jax"].tree_util.all_leaves([value])
