"""The job's own NCCL communicator, which moves the steps' gradients between instances."""

import atexit
import os
import socket
import sys
import tempfile
import time
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]

import podrun
from podrun import _exchange, _native, _recovery
from podrun.torch import _devices

_CONNECT_TIMEOUT = timedelta(minutes=10)
# A transfer waits for the slowest instance, which may be compiling. podrun reports a real stall.
_TRANSFER_TIMEOUT = timedelta(days=1)
_open: list[tuple[Any, object, int]] = []
"""The communicator, if there is one, with the folder that its store needs, and its group."""
# A transfer that all instances have queued takes less than this, unless one of them has died.
_COMPLETION_SECS = 10
last_sum: list[Any] = []
"""An event that follows the transfers of the last finished step."""


def is_needed(job: podrun.Job) -> bool:
    return job.num_instances > 1


def get(job: podrun.Job, device: torch.device) -> Any:
    """The first call is collective."""
    if _open and _open[0][2] != _recovery.state.number:
        abort()
    if not _open:
        store, folder = _rendezvous(job)
        place = job.instance, job.num_instances
        communicator = _devices.connect(store, *place, _TRANSFER_TIMEOUT, device)
        _open.append((communicator, folder, _recovery.state.number))
    return _open[0][0]


def abort() -> None:
    """Cancels the transfers that are queued, which would wait for ever for a peer that failed."""
    # Work that is queued behind a transfer would go on with whatever has arrived by now.
    end = time.monotonic() + _COMPLETION_SECS
    while (is_open := not all(one.query() for one in last_sum)) and time.monotonic() < end:
        time.sleep(0.001)
    _recovery.state.is_spoiled |= is_open
    last_sum.clear()
    while _open:
        _open.pop()[0].abort()


_recovery.on_loss.append(abort)


@atexit.register
def _close() -> None:
    if hasattr(sys, "last_value"):
        abort()
    while _open:
        _open.pop()[0].shutdown()


# A loader's worker must leave its parent's communicator alone.
os.register_at_fork(after_in_child=lambda: atexit.unregister(_close))


def _rendezvous(job: podrun.Job) -> tuple[Any, object]:
    """Makes the store. On one host that is a private folder, and no port that others reach."""
    if _native.local_place(job)[1] == job.num_instances:
        folder = tempfile.TemporaryDirectory(prefix="podrun-") if job.instance == 0 else None
        return FileStore(_exchange.broadcast(job, f"{folder.name}/store" if folder else "")), folder
    # `MASTER_ADDR` is the first host of the whole job, which may have no member now.
    is_on_first = _recovery.state.purpose == "whole" or os.environ["GROUP_RANK"] == "0"
    host = (is_on_first and os.environ.get("MASTER_ADDR")) or socket.gethostname()
    timeout = _CONNECT_TIMEOUT
    server = None
    if job.instance == 0:
        server = TCPStore(host, _native.free_port(), is_master=True, timeout=timeout)
    host, port = _exchange.broadcast(job, (host, server.port if server else 0))
    return server or TCPStore(host, port, timeout=timeout), None
