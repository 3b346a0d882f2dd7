"""Makes TensorFlow's kernels and `tf.data` repeat their results."""

import functools
import os
import secrets

import tensorflow as tf

import podrun
from podrun import _exchange
from podrun._debug import debug
from podrun._patches import tensorflow as patches
from podrun._training import process


@functools.cache
def pin_kernels() -> None:
    """Fixes the thread count, which TensorFlow would take from this instance's cores."""
    try:
        tf.config.threading.set_intra_op_parallelism_threads(process.threads_per_replica())
        # Inter-op threads mostly wait, inside the loops and branches of the replicas' graphs.
        tf.config.threading.set_inter_op_parallelism_threads(16 + 4 * len(os.sched_getaffinity(0)))
        own, present = process.local_gpus(), tf.config.list_physical_devices("GPU")
        if own and present:
            tf.config.set_visible_devices(
                [one for at, one in enumerate(present) if at in own], "GPU"
            )
    except RuntimeError:
        process.warn_of_late_import("TensorFlow")
    process.keep_freed_memory()


def make_deterministic(job: podrun.Job) -> None:
    """Turns on TensorFlow's deterministic mode. This is a collective call."""
    patches.determinism.require()
    num_gpus = len(tf.config.list_logical_devices("GPU"))
    process.require_gpus("TensorFlow", num_gpus, "tensorflow[and-cuda]")
    # In this mode, random operations refuse to run without a seed.
    seed = _exchange.broadcast(job, secrets.randbits(31))
    if patches.global_seed() is None:
        tf.random.set_seed(seed)
    tf.config.experimental.enable_op_determinism()
    debug("TensorFlow uses deterministic kernels, on %d threads", job.threads_per_replica)
