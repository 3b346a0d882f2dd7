"""Ends the job after a finding. All instances call these alike."""

import signal
from typing import NoReturn

import podrun
from podrun import _native
from podrun._audit.verdict import Fault
from podrun._training import consistency

has_finding = False
"""From then on, whatever steps the program still makes are audited in full."""


def unexplained(job: podrun.Job, cause: str) -> NoReturn:
    if job.instance == 0:
        _native.report_unexplained(job, cause)
    _wait_for_report(job)
    raise podrun.Error(cause)


def wrong_again(job: podrun.Job, fault: Fault, subject: str) -> NoReturn:
    what = (
        f"computed {subject} wrongly, and erred again when the step was repeated; unless the "
        "program computes something else on that instance, the device is faulty"
    )
    _report(job, fault, what, is_lasting=True)
    raise podrun.Error(f"instance {fault.instance} {what}")


def wrong_once(job: podrun.Job, fault: Fault, subject: str) -> None:
    """Returns if the program has checkpoints. They save the repeated step, and stop."""
    what = f"computed {subject} wrongly, so that device is faulty"
    _report(job, fault, what, is_lasting=False)
    if consistency.any_true(job, not _native.can_stop(job)):
        raise podrun.Error(f"instance {fault.instance} {what}")
    if not _native.stop_request(job):
        _native.request_stop(job, signal.SIGTERM)


def _report(job: podrun.Job, fault: Fault, what: str, is_lasting: bool) -> None:
    if job.instance == 0:
        _native.report_faulty(job, fault.instance, sorted(fault.gpus), is_lasting, what)
    _wait_for_report(job)


def _wait_for_report(job: podrun.Job) -> None:
    """The report must be on its way before any instance exits."""
    global has_finding
    has_finding = True
    job.barrier()
