"""Nested NumPy arrays, which are the batches of Keras and JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Trees:
    """Nested arrays, as the framework understands them."""

    map: Callable[..., Any]
    """Like `jax.tree.map`: None is no leaf."""

    def leaves(self, tree: Any) -> list[Any]:
        found: list[Any] = []
        self.map(found.append, tree)
        return found

    def as_numpy(self, tree: Any) -> Any:
        return self.map(_as_numpy, tree)

    def num_samples(self, tree: Any) -> int:
        shapes = [leaf.shape for leaf in self.leaves(tree)]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0] == ():
            raise ValueError(
                f"the data's arrays have the shapes {shapes[:8]}; the first axis of each must run "
                "over the same samples, so batch a data set before you give it"
            )
        return int(shapes[0][0])

    def take(self, tree: Any, samples: Any) -> Any:
        return self.map(lambda leaf: leaf[samples], tree)


def _as_numpy(leaf: Any) -> Any:
    kind = type(leaf)
    if any(word in f"{kind.__module__}.{kind.__name__}".lower() for word in ("sparse", "ragged")):
        raise TypeError(f"the data holds a {kind.__name__}; give dense arrays, padded if need be")
    return np.asarray(leaf)
