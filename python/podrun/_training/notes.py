"""Tells the user things once for the whole job."""

import sys
from collections.abc import Mapping

import podrun

_said: set[str] = set()
_pending: list[str] = []


def note(text: str) -> None:
    _queue(f"podrun: note: {text}")


def warn(text: str) -> None:
    _queue(f"podrun: warning: {text}")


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


def agree(
    job: podrun.Job,
    subject: str,
    own: str,
    fix: str = "all must run the same code on the same settings",
) -> None:
    """Checks that all instances have the same `own`. Instance 0 says what any of them has noted."""
    reports = job.all_gather_object((subject, own, _pending))
    _pending.clear()
    for line in (line for *_, lines in reports for line in lines if line not in _said):
        _said.add(line)
        if job.instance == 0:
            print(line, file=sys.stderr, flush=True)
    first = reports[0]
    for instance, report in enumerate(reports):
        if report[:2] != first[:2]:
            raise podrun.MismatchError(
                f"the instances differ in {subject}: instance 0 has {first[1]}, and instance "
                f"{instance} has {report[1]}; {fix}"
            )
