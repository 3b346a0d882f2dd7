"""Notes and warnings. They are queued, and instance 0 prints each once for the whole job."""

import os
import sys
from collections.abc import Mapping
from typing import NoReturn

import podrun
from podrun import _native, _recovery

_printed: set[str] = set()
pending: list[str] = []
# The reasons for the run record, by their lines. They wait too: the job may not be joined yet.
_reasons: dict[str, str] = {}


def note(text: str) -> None:
    _queue(f"podrun: note: {text}")


def warn(text: str) -> None:
    _queue(f"podrun: warning: {text}")


def not_repeatable(text: str) -> None:
    """Warns that training is right, but that its bits may not repeat. The run record keeps that."""
    _reasons[f"podrun: warning: {text}"] = text
    warn(text)


def warn_now(text: str) -> None:
    """Prints on this instance at once, where no collective call may follow to flush the queue."""
    if (line := f"podrun: warning: {text}") not in _printed:
        _printed.add(line)
        print(line, file=sys.stderr, flush=True)


def fail_at_exit(line: str) -> NoReturn:
    """Python ignores an exception in an `atexit` function, and would exit with 0."""
    sys.stdout.flush()
    print(line, file=sys.stderr, flush=True)
    os._exit(1)


def _queue(line: str) -> None:
    if line not in _printed and line not in pending:
        pending.append(line)


def format_settings(settings: Mapping[str, object], **more: object) -> str:
    return f"({', '.join(f'{name}={value}' for name, value in {**settings, **more}.items())})"


def flush(job: podrun.Job, lines: list[str]) -> None:
    """Instance 0 prints `lines`, which are all instances' pending ones."""
    pending.clear()
    for line in (line for line in lines if line not in _printed):
        _printed.add(line)
        if line in _reasons:
            _native.report_not_repeatable(job, _reasons[line])
        # The others have printed what a replacement finds on its way to them.
        if job.instance == 0 and _recovery.state.purpose != "join":
            print(line, file=sys.stderr, flush=True)
