"""Takes the means of an evaluation over all instances."""

import functools
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import podrun
from podrun import _recovery
from podrun._training import consistency
from podrun._training.batch import Batch
from podrun._training.loss_sums import Fetch, LossOutput, LossSums, numbers_of


def share(job: podrun.Job, batch: Batch, own: object) -> list[Any]:
    """Returns what each instance has found in `batch`."""
    return [
        one for (one,) in consistency.check_equal(job, "their batch", repr(batch), payload=[own])
    ]


def means(
    job: podrun.Job,
    batches: Iterable[Batch],
    compute: Callable[[Batch], list[LossOutput]],
    fetch: Fetch,
    own_share: Callable[[Batch, Any], list[Any]] | None = None,
) -> Any:
    """With `own_share`, the instances exchange something after each batch in any case."""
    # What only one instance has added up would be lost with it.
    is_shared = bool(own_share or _recovery.state.saver)

    def numbers(batch: Batch) -> list[LossOutput]:
        own = numbers_of(compute(batch), fetch)
        exchange = own_share or functools.partial(share, job)
        return [*chain.from_iterable(exchange(batch, own))] if is_shared else own

    found, num_samples = list[LossOutput](), 0
    for batch in batches:
        found += _recovery.on_batch(batch, functools.partial(numbers, batch))
        num_samples += batch.num_samples

    def total() -> Any:
        losses = LossSums()
        for output in () if is_shared and job.instance else found:
            losses.add(output)
        return losses.totals(job, ("their evaluation", f"{num_samples} samples")).means

    return _recovery.repeat(total)
