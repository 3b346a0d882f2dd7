"""Sets a process up for training."""

import ctypes
import functools
import os
import platform
from types import ModuleType

import podrun
from podrun import _native
from podrun._training import notes

# Options of glibc's `mallopt`.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def threads_per_replica() -> int:
    """That of the job, before it is joined."""
    return int(os.environ.get("PODRUN_THREADS_PER_REPLICA", "1"))


def own_gpus() -> list[int]:
    """Those that `podrun run` gave this instance, among the visible ones."""
    names = os.environ.get("PODRUN_DEVICES", "").split(",")
    return sorted({int(name.removeprefix("cuda:")) for name in names if name.startswith("cuda:")})


def warn_of_late_import(framework: str) -> None:
    notes.warn(
        f"{framework} had begun to compute before podrun could fix its thread count, so the bits "
        "may follow the layout; import podrun's adapter first"
    )


@functools.cache
def announce(job: podrun.Job, *frameworks: ModuleType) -> None:
    """Adds their versions to the run record."""
    _native.report_software(job, "python", platform.python_version())
    for framework in frameworks:
        _native.report_software(job, framework.__name__, framework.__version__)


@functools.cache
def keep_freed_memory() -> None:
    """Or glibc gives each micro-batch's activations back, and the next one faults them in again."""
    is_chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if not is_chosen and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 32 << 20)
        mallopt(_TRIM_THRESHOLD, 1 << 30)
        mallopt(_TOP_PAD, 64 << 20)
