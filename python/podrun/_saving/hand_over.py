"""Sends a state from a live instance's memory to the replacements of dead ones."""

from collections.abc import Callable

import numpy as np

from podrun import _exchange, _native
from podrun._saving.instances import Packed
from podrun._saving.state import Snapshot


def send(step: int, take: Callable[[], Snapshot], group: _native.Group, root: int) -> None:
    text, tensors = take()
    _exchange.broadcast(group, (step, text, [(one.name, one.num_bytes) for one in tensors]), root)
    for tensor in tensors:
        # A broadcast takes no array that is read-only, as JAX's are.
        group.broadcast(np.require(tensor.read(), "u1", ["C", "W"]), root)


def receive(group: _native.Group, root: int) -> tuple[int, Packed]:
    """Returns the step, and the state after it."""
    step, text, sizes = _exchange.broadcast(group, (0, "", list[tuple[str, int]]()), root)
    tensors = {name: group.broadcast(np.empty(size, "u1"), root) for name, size in sizes}
    return step, Packed(text, tensors)
