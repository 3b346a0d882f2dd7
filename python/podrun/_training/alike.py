"""Checks that the instances have the same software, model and weights."""

import zlib
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

import podrun
from podrun._training import notes

# A difference that nothing else gives away shows within this many steps.
_LONGEST_GAP = 256


def is_due(count: int) -> bool:
    """A checksum is slow, so it is taken in few steps. They count from 1."""
    return count % _LONGEST_GAP == 0 or count.bit_count() == 1


def checksum(arrays: Iterable[Any]) -> int:
    total = 0
    for array in map(np.asarray, arrays):
        is_text = array.dtype.hasobject
        raw = repr(array.tolist()).encode() if is_text else array.ravel().view("u1").data
        total = zlib.crc32(raw, total)
    return total


def first_to_differ(job: podrun.Job, own: int) -> int | None:
    """The first instance whose `own` is not that of instance 0."""
    numbers = job.all_gather(np.array(own))
    return next(iter(np.flatnonzero(numbers != numbers[0]).tolist()), None)


def check_versions(job: podrun.Job, name: str, version: str) -> None:
    versions = dict.fromkeys(job.all_gather_object(version))
    if len(versions) > 1:
        notes.not_repeatable(
            f"the instances have {name} {' and '.join(versions)}; the bits may differ from those "
            "of one machine"
        )


def check_models(job: podrun.Job, description: list[str]) -> None:
    pairs = zip_longest(job.broadcast_object(description), description, fillvalue="nothing")
    differences = job.all_gather_object(next((one for one in pairs if one[0] != one[1]), None))
    for instance, difference in enumerate(differences):
        if difference:
            raise podrun.MismatchError(
                f"the models differ: instance 0 has {difference[0]} where instance {instance} has "
                f"{difference[1]}; build the same model on all instances"
            )


def check_weights(job: podrun.Job, arrays: Iterable[Any], fix: str) -> None:
    if job.num_instances > 1 and (other := first_to_differ(job, checksum(arrays))):
        raise podrun.MismatchError(
            f"the weights of instance {other} differ from those of instance 0; {fix}"
        )


def broadcast(job: podrun.Job, array: Any) -> Any:
    """A NumPy copy of instance 0's `array`, whatever its elements are."""
    copy = np.array(array, order="C")
    job.broadcast(copy.reshape(-1).view("u1"))
    return copy
