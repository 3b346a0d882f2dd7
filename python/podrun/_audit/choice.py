"""Which micro-batches a step audits. It follows from the batch, so it takes no message."""

import math
import os
import random
from typing import NamedTuple

import podrun
from podrun._training.batch import Batch


def fraction() -> float:
    """Returns the share that `--audit` asks for, or 0."""
    text = os.environ.get("PODRUN_AUDIT") or "0"
    try:
        if 0 <= (share := float(text)) <= 1:
            return share
    except ValueError:
        pass
    raise podrun.Error(f"PODRUN_AUDIT is {text!r}; leave it as `podrun run --audit` sets it")


def refuse(what: str, fix: str) -> None:
    if fraction():
        raise podrun.Error(f"--audit cannot make {what} compute a micro-batch again; {fix}")


class Choice(NamedTuple):
    """All instances audit at once, since one that did so alone would keep all others waiting."""

    places: frozenset[int]
    """Each instance has its micro-batches at these places of its share computed again."""
    distance: int = 0
    """The instance that does that is so many further on."""


def choose(job: podrun.Job, batch: Batch, share: float) -> Choice:
    """Call it once the batch's micro-batches are seeded for this use."""
    count, replicas = job.num_instances, job.num_replicas
    longest = math.ceil(batch._num_micro_batches / replicas) * math.ceil(replicas / count)
    # The audits are evenly spaced. The very first step has one, which shows at once whether the
    # program repeats. Other epochs start elsewhere, since one may be shorter than the spacing.
    is_first = batch._epoch == 0 and batch._uses <= 1
    offset = 0 if is_first else random.Random(f"{batch._epoch} {batch._uses}").random()
    before, after = (math.ceil((batch._step + one) * longest * share - offset) for one in (0, 1))
    if before == after:
        return Choice(frozenset())
    draws = random.Random(batch._seed_of_whole())
    start = 0 if is_first and batch._step == 0 else draws.randrange(longest)
    places = frozenset(place % longest for place in range(start, start + after - before))
    return Choice(places, draws.randrange(1, count) if count > 1 else 0)
