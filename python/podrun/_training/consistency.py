"""Collective checks that the instances have the same settings, software, model and weights."""

import hashlib
import pickle
import zlib
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import numpy as np

import podrun
from podrun import _exchange, _recovery
from podrun._training import messages

# A difference that nothing else gives away shows within this many steps.
MAX_CHECK_INTERVAL = 256
_FIX = "all must run the same code on the same settings"


def is_due(count: int) -> bool:
    """Returns whether step `count`, from 1, takes a checksum. That is slow, so few steps do."""
    return count % MAX_CHECK_INTERVAL == 0 or count.bit_count() == 1


def digest(value: object) -> int:
    """Returns 40 bits, so that the sum over the largest job fits a word."""
    return int.from_bytes(hashlib.blake2s(repr(value).encode(), digest_size=5).digest())


def all_equal(job: podrun.Job, local: object, has_veto: bool = False) -> bool:
    """Whether all have the same `repr(local)`, and no veto. It moves 24 bytes in any job."""
    if job.num_instances == 1:
        return not has_veto
    own = digest(local)
    votes = _recovery.repeat(lambda: job.all_reduce(np.array([own, -own, has_veto]), "max"))
    most, least, is_vetoed = votes.tolist()
    return most == -least and not is_vetoed


def any_true(job: podrun.Job, local: bool) -> bool:
    return not all_equal(job, None, has_veto=local)


def check_equal(
    job: podrun.Job,
    subject: str,
    local: str,
    fix: str = _FIX,
    payload: object = None,
) -> list[Any]:
    """Checks that all instances have the same `local`, and prints their pending messages.

    Returns the `payload` of each instance that has one. That may hold the program's own objects.
    """
    if all_equal(job, (subject, local), has_veto=bool(messages.pending or payload)):
        return []
    return share_news(job, (subject, local), payload, fix=fix)[0]


def share_news(
    job: podrun.Job, step: tuple[str, str], payload: object, data: object = None, fix: str = _FIX
) -> tuple[list[Any], list[Any]]:
    """`check_equal`, once there is known to be something to say. Also gathers plain `data`."""
    subject = step[0]
    own = *step, pickle.dumps(payload) if payload else b"", data, messages.pending
    reports = _recovery.repeat(lambda: _exchange.all_gather(job, own))
    messages.flush(job, [line for *_, lines in reports for line in lines])
    first = reports[0]
    for instance, report in enumerate(reports):
        if report[:2] != first[:2]:
            raise podrun.MismatchError(
                f"the instances differ in {subject}: instance 0 has {first[1]}, and instance "
                f"{instance} has {report[1]}; {fix}"
            )
    return [pickle.loads(one[2]) for one in reports if one[2]], [one[3] for one in reports]


def checksum(arrays: Iterable[Any]) -> int:
    total = 0
    for array in map(np.asarray, arrays):
        is_text = array.dtype.hasobject
        raw = repr(array.tolist()).encode() if is_text else array.ravel().view("u1").data
        total = zlib.crc32(raw, total)
    return total


def first_differing_instance(job: podrun.Job, local: int) -> int | None:
    """Returns the first instance whose `local` is not that of instance 0."""
    numbers = _recovery.repeat(lambda: job.all_gather(np.array(local)))
    return next(iter(np.flatnonzero(numbers != numbers[0]).tolist()), None)


def check_versions(job: podrun.Job, name: str, version: str) -> None:
    versions = dict.fromkeys(_exchange.all_gather(job, version))
    if len(versions) > 1:
        messages.not_repeatable(
            f"the instances have {name} {' and '.join(versions)}; the bits may differ from those "
            "of one machine"
        )


def check_models(job: podrun.Job, description: list[str]) -> None:
    pairs = zip_longest(_exchange.broadcast(job, description), description, fillvalue="nothing")
    differences = _exchange.all_gather(job, next((one for one in pairs if one[0] != one[1]), None))
    for instance, difference in enumerate(differences):
        if difference:
            raise podrun.MismatchError(
                f"the models differ: instance 0 has {difference[0]} where instance {instance} has "
                f"{difference[1]}; build the same model on all instances"
            )


def check_weights(job: podrun.Job, arrays: Iterable[Any], fix: str) -> None:
    if job.num_instances > 1 and (other := first_differing_instance(job, checksum(arrays))):
        raise podrun.MismatchError(
            f"the weights of instance {other} differ from those of instance 0; {fix}"
        )


def broadcast(job: podrun.Job, array: Any) -> Any:
    """A NumPy copy of instance 0's `array`, whatever its elements are."""
    copy = np.array(array, order="C")
    job.broadcast(copy.reshape(-1).view("u1"))
    return copy
