"""Tells the launcher what the training loop is doing. No call waits for a device."""

from collections.abc import Iterator
from contextlib import contextmanager

from podrun import _native

# These are the numbers of `Phase` in crates/rendezvous/src/phases.rs.
DATA, COMPUTE, COMMUNICATION, OPTIMIZER, SAVING, OTHER = range(1, 7)


def enter(phase: int) -> int:
    """Returns the phase that has ended."""
    return _native.enter_phase(_native.members(), phase)


@contextmanager
def saving() -> Iterator[None]:
    before = enter(SAVING)
    try:
        yield
    finally:
        enter(before)
