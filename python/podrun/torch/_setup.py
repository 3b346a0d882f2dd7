"""Joins the job, and makes PyTorch's kernels repeat their results."""

import functools

import torch

import podrun
from podrun import _native
from podrun._debug import debug
from podrun._training import process
from podrun.torch import _devices, _kernels


def init(num_replicas: int | None = None) -> podrun.Job:
    """`podrun.init`, which also fixes PyTorch's thread count and picks deterministic kernels.

    `Loader` and `Replicas` call it. Call it first yourself if you compute anything before them,
    such as a data set's mean: the default thread count follows the layout, and changes the bits.
    """
    job = podrun.init(num_replicas)
    _pin_kernels(job)
    process.keep_freed_memory()
    return job


def members() -> podrun.Job:
    """`init`, for podrun's own calls."""
    init()
    return _native.members()


@functools.cache
def _pin_kernels(job: podrun.Job) -> None:
    process.record_versions(job, torch)
    torch.set_num_threads(job.threads_per_replica)
    _devices.use_own_gpu()
    _kernels.make_deterministic()
    debug("PyTorch uses deterministic kernels, on %d threads", job.threads_per_replica)
