"""Makes collective calls on a thread, in the order in which they were begun.

An instance makes one collective at a time, so every other one first calls `wait_for_all`.
"""

import atexit
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta

from podrun import _native, _recovery, _site

_EXIT_GRACE = timedelta(seconds=5)
# A wait notices well within this time that it must end. Only a user's callback takes longer.
_GIVING_UP_SECS = 2.0

_changed = threading.Condition()
_backlog = deque[tuple[Callable[[], object], str | None, Future[None]]]()
"""The first call stays in here until it and its future's callbacks are over."""
_thread = threading.local()


def begin(call: Callable[[], object]) -> Future[None]:
    _native.check_may_call()
    outcome = Future[None]()
    # A callback may wait for a call of its own, which must not queue behind that callback.
    if is_worker() or not _allows_threads():
        _run(call, outcome)
        return outcome
    task = call, _site.describe(), outcome
    with _changed:
        _start_worker()
        _backlog.append(task)
        _native.set_has_backlog(True)
        _changed.notify_all()
    return outcome


def wait_for_all(secs: float | None = None) -> None:
    if _backlog and not is_worker():
        with _changed:
            _changed.wait_for(lambda: not _backlog, secs)


def messenger() -> _native.Messenger:
    """Returns the instance's one sender and receiver of messages, which has a thread too."""
    return _messenger(_recovery.state.number)


@functools.cache
def _messenger(_group: int) -> _native.Messenger:
    """Each group after a death has connections of its own."""
    made = _native.Messenger(_native.members())
    at_exit(made.close)
    return made


def at_exit(finish: Callable[[timedelta], object]) -> None:
    """Calls `finish` with the time for which it may wait for peers: none after an exception."""
    process_id = os.getpid()

    def run() -> None:
        if os.getpid() == process_id:
            finish(timedelta(0) if hasattr(sys, "last_value") else _EXIT_GRACE)

    atexit.register(run)


def is_worker() -> bool:
    return hasattr(_thread, "is_worker")


@functools.cache
def _allows_threads() -> bool:
    return _native.allows_threads(_native.init())


@functools.cache
def _start_worker() -> None:
    threading.Thread(target=_work, name="podrun-collectives", daemon=True).start()
    at_exit(_finish)


def _work() -> None:
    _thread.is_worker = True
    while True:
        with _changed:
            _changed.wait_for(lambda: _backlog)
        _run_first()
        with _changed:
            _backlog.popleft()
            _native.set_has_backlog(bool(_backlog))
            _changed.notify_all()


def _run_first() -> None:
    call, site, outcome = _backlog[0]
    _site.act_for(site)
    _run(call, outcome)


def _run(call: Callable[[], object], outcome: Future[None]) -> None:
    try:
        call()
    except Exception as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)


def _finish(grace: timedelta) -> None:
    """Python would end the thread in the middle of a call, which may abort the process."""
    try:
        wait_for_all(grace.total_seconds())
    finally:
        _native.set_is_exiting(True)
        with _changed:
            _changed.wait_for(lambda: not _backlog, _GIVING_UP_SECS)
        _native.set_is_exiting(False)
