"""Tells the user things once for the whole job."""

import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import podrun
from podrun import _native

_said: set[str] = set()
_pending: list[str] = []
# By their lines. They wait too, since the job may not have been joined yet.
_reasons: dict[str, str] = {}


def note(text: str) -> None:
    _queue(f"podrun: note: {text}")


def warn(text: str) -> None:
    _queue(f"podrun: warning: {text}")


def not_repeatable(text: str) -> None:
    """Warns that training is right, but that its bits may not repeat. The run record keeps that."""
    _reasons[f"podrun: warning: {text}"] = text
    warn(text)


def warn_here(text: str) -> None:
    """At once, for what no other instance may ever hear of."""
    if (line := f"podrun: warning: {text}") not in _said:
        _said.add(line)
        print(line, file=sys.stderr, flush=True)


def _queue(line: str) -> None:
    if line not in _said and line not in _pending:
        _pending.append(line)


def listed(settings: Mapping[str, object], **more: object) -> str:
    return f"({', '.join(f'{name}={value}' for name, value in {**settings, **more}.items())})"


def is_unanimous(job: podrun.Job, own: object, may_be: bool = True) -> bool:
    """Whether all have the same `repr(own)`. Unlike a gather, it moves 24 bytes in any job."""
    if job.num_instances == 1:
        return may_be
    digest = int.from_bytes(hashlib.blake2s(repr(own).encode(), digest_size=7).digest())
    most, least, has_veto = job.all_reduce(np.array([digest, -digest, not may_be]), "max").tolist()
    return most == -least and not has_veto


def is_true_for_any(job: podrun.Job, own: bool) -> bool:
    return not is_unanimous(job, None, may_be=not own)


def agree(
    job: podrun.Job,
    subject: str,
    own: str,
    fix: str = "all must run the same code on the same settings",
    news: object = None,
) -> list[Any]:
    """Checks that all instances have the same `own`. Instance 0 says what any of them has noted.

    Returns the `news` of those that have any.
    """
    if is_unanimous(job, (subject, own), may_be=not (_pending or news)):
        return []
    reports = job.all_gather_object((subject, own, news, _pending))
    _pending.clear()
    for line in (line for *_, lines in reports for line in lines if line not in _said):
        _said.add(line)
        if line in _reasons:
            _native.report_not_repeatable(job, _reasons[line])
        if job.instance == 0:
            print(line, file=sys.stderr, flush=True)
    first = reports[0]
    for instance, report in enumerate(reports):
        if report[:2] != first[:2]:
            raise podrun.MismatchError(
                f"the instances differ in {subject}: instance 0 has {first[1]}, and instance "
                f"{instance} has {report[1]}; {fix}"
            )
    return [report[2] for report in reports if report[2]]
