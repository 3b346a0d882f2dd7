"""Lets each instance read sharded tensors when it needs them, in any order, and without a hang.

Instances run different micro-batches, and so may skip a layer, repeat one, or have nothing to run.
So no order of transfers is fixed ahead. Each is agreed in a *poll*: one small all-reduce, in which
every instance says what it needs, or what it waits for. One that waits keeps polling, and so serves
the others, and before any other collective all wait until none needs more.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

import podrun
from podrun import _background, _exchange, _native, _site
from podrun._background import messenger
from podrun._patches import torch as patches
from podrun._training import consistency
from podrun._training.batch import inside_micro_batch
from podrun.torch._sharding import slices
from podrun.torch._sharding.slices import Slices, thread

CASTS = [None, torch.bfloat16, torch.float16]
"""The types to which the owners convert their slices before they send them."""
_FORWARD = 1 << 56
_NUM_RECENT = 2
_EXIT = "the end of the program"


class Sums(Protocol):
    """The gradients of an open step."""

    def has_offers(self) -> bool: ...
    def sum_common(self) -> bool:
        """Sums those that all instances offer, and returns whether there were any."""


class Outcome(NamedTuple):
    is_agreed: bool
    """Whether all instances have named the same subject."""
    found: Tensor | None


open_sums: Sums | None = None
_recent: dict[tuple[int, int], Tensor] = {}
"""The last reads, since a loop over experts or over time uses one weight again and again."""


@functools.cache
def start() -> None:
    _native.set_sharded_among(podrun.init().num_instances)
    # Exit functions run in reverse, and the last transfers need the messenger.
    messenger()
    _background.at_exit(_serve_until_exit)


def read(source: Slices, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the whole tensor, which the caller must not change."""
    if thread.is_together:
        return source.gather(dtype)
    key = source.number, CASTS.index(dtype)
    found = _recent.pop(key, None)
    if found is None:
        while len(_recent) >= _NUM_RECENT:
            del _recent[next(iter(_recent))]
        # The highest is served first. That is the need of whoever is behind, who then catches up.
        is_backward = patches.graph_task_id() != -1
        rank = source.number + 1 if is_backward else _FORWARD - source.number
        while (found := poll(need=rank * len(CASTS) + key[1]).found) is None:
            pass
    _recent[key] = found
    return found


def forget_reads() -> None:
    _recent.clear()


def wait_for_all(subject: str) -> None:
    """Serves the other instances until all have come to `subject`."""
    while not poll(subject, state="waiting").is_agreed:
        pass


def before_collective() -> None:
    if not (thread.is_together or _background.is_worker()):
        wait_for_all("a collective call")


@contextmanager
def together() -> Iterator[None]:
    """Wraps code that all instances are known to be running."""
    was_together, thread.is_together = thread.is_together, True
    try:
        yield
    finally:
        thread.is_together = was_together


def poll(
    subject: str = "", need: int = 0, state: Literal["running", "waiting"] = "running"
) -> Outcome:
    """One that is "running" goes on by itself afterwards, or has a `need`."""
    job, sums = podrun.init(), open_sums
    digest = consistency.digest((subject, slices.num_made)) + 1 if subject else 0
    own = [need, state == "running", digest, -digest, not (sums and sums.has_offers())]
    with together(), inside_micro_batch(False), _plain_operations():
        served, is_running, most, least, lacks_offers = job.all_reduce(
            np.array(own), "max"
        ).tolist()
        has_summed = bool(sums and not lacks_offers and sums.sum_common())
        found = _serve(served) if served else None
        if is_agreed := bool(subject) and most == -least:
            Slices.dropped.clear()
        if not (is_running or has_summed or is_agreed):
            _fail(job, subject or "the end of a micro-batch")
    return Outcome(is_agreed, found if served == need else None)


@contextmanager
def _plain_operations() -> Iterator[None]:
    """A poll serves others, so the modes of the code that it interrupts must not apply."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _serve(need: int) -> Tensor:
    rank, cast = divmod(need, len(CASTS))
    number = min(rank - 1, _FORWARD - rank)
    source = slices.by_number.get(number) or Slices.dropped.get(number)
    if source is None:
        raise podrun.MismatchError(
            "another instance reads a sharded tensor that this one has dropped, such as an earlier "
            "step's gradient; keep it on all instances, or keep its `clone()`"
        )
    return source.gather(CASTS[cast])


def _fail(job: podrun.Job, subject: str) -> None:
    """All instances wait, and for different things."""
    if subject == _EXIT:
        # It leaves, so that the others' next call names it as the cause.
        raise podrun.MismatchError(subject)
    try:
        places = _exchange.all_gather(job, f"{subject} at {_site.describe()}")
    except podrun.PeerLostError as error:
        error.add_note(f"podrun: this instance waited for all to come to {subject}")
        raise
    other = next((at for at, one in enumerate(places) if one != places[0]), 1)
    raise podrun.MismatchError(
        f"the instances wait for each other: instance 0 for {places[0]}, and instance {other} for "
        f"{places[other]}; any one may read a sharded tensor, but all must change it alike"
    )


def _serve_until_exit(grace: timedelta) -> None:
    """Another instance may still be saving the model, however long that takes."""
    if grace:
        with suppress(podrun.Error):
            wait_for_all(_EXIT)
    _native.set_sharded_among(0)
