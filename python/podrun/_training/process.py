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
    notes.not_repeatable(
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
    _tune_allocator(own_mapping_from=32 << 20, most_kept=1 << 30, step=64 << 20)


@functools.cache
def give_freed_memory_back() -> None:
    """Where memory is short. The holes between tensors in the heap can take as much as they do."""
    if glibc := _tune_allocator(own_mapping_from=1 << 20, most_kept=16 << 20, step=4 << 20):
        glibc.malloc_trim(0)


def _tune_allocator(own_mapping_from: int, most_kept: int, step: int) -> ctypes.CDLL | None:
    is_chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    glibc = ctypes.CDLL(None)
    if is_chosen or not hasattr(glibc, "malloc_trim"):
        return None
    glibc.mallopt(_MMAP_THRESHOLD, own_mapping_from)
    glibc.mallopt(_TRIM_THRESHOLD, most_kept)
    glibc.mallopt(_TOP_PAD, step)
    return glibc


def ask_for_huge_pages() -> None:
    """Large tensors then take far fewer page faults. PyTorch looks at its first allocation."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
