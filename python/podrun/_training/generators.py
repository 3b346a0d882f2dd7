"""Seeds the global random generators of Python, NumPy, and PyTorch if that is imported."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

lock = threading.RLock()
"""Held while the generators are seeded, since a program may load its batches on another thread."""


def _of_torch() -> list[Any]:
    """The CPU's, and the present GPU's, on which a data set may augment its samples."""
    if not (torch := sys.modules.get("torch")):
        return []
    cuda = torch.cuda
    of_gpu = [cuda.default_generators[cuda.current_device()]] if cuda.is_initialized() else []
    return [torch.default_generator, *of_gpu]


def seed_all(seed: int) -> None:
    for generator in _of_torch():
        generator.manual_seed(seed)
    random.seed(seed)
    # With only the first two words, NumPy would draw the numbers that Python draws.
    np.random.seed([seed % 2**32, seed >> 32, 1])


def saved() -> list[Any]:
    of_torch = [generator.get_state() for generator in _of_torch()]
    return [random.getstate(), np.random.get_state(legacy=False), *of_torch]


def restore(states: list[Any]) -> None:
    """They may be from a run with a GPU more, or one less."""
    of_python, of_numpy, *of_torch = states
    for generator, state in zip(_of_torch(), of_torch, strict=False):
        generator.set_state(state)
    random.setstate(of_python)
    np.random.set_state(of_numpy)


@contextmanager
def preserved() -> Iterator[None]:
    """Restores the generators afterwards, or their state would depend on this instance's share."""
    of_python, of_numpy = random.getstate(), np.random.get_state(legacy=False)
    of_torch = [(generator, generator.get_state()) for generator in _of_torch()]
    try:
        yield
    finally:
        # The present GPU may be another one by now.
        for generator, state in of_torch:
            generator.set_state(state)
        restore([of_python, of_numpy])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with lock, preserved():
        seed_all(seed)
        yield


def states() -> dict[str, object]:
    """Returns comparable states of the generators that all threads must share."""
    of_numpy = np.random.get_state(legacy=False)
    words = [np.asarray(part).tobytes() for part in of_numpy["state"].values()]
    numpy_state = words, of_numpy["has_gauss"]
    return {"Python's `random`": random.getstate(), "`numpy.random`": numpy_state}
