"""Runs compiled micro-batches on an instance's replicas."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import numpy as np

import podrun
from podrun import _native
from podrun._debug import debug
from podrun._training.batch import Batch, MicroBatch, inside_micro_batch

ReplicaCall: TypeAlias = Callable[[], Any]
Bind: TypeAlias = Callable[[int, MicroBatch], ReplicaCall]
"""Prepares a micro-batch for the local replica with that index. It runs on the caller's thread, so
all tracing sees the caller's settings; the returned call may run on another."""


class ReplicaPool:
    def __init__(self, job: podrun.Job) -> None:
        self._job, self._pool = job, ThreadPoolExecutor(len(job.replicas), "replica")

    def run(
        self,
        batch: Batch,
        bind: Bind,
        submit: Callable[[int, Any], None],
        use_threads: bool = True,
        own: dict[int, MicroBatch] | None = None,
    ) -> None:
        """`submit` gets each local micro-batch's index and result, or None if it has no data.

        `own` are the micro-batches, if the caller has seeded them.
        """
        own, is_cancelled = batch._seeded_micro_batches() if own is None else own, False
        shares = _native.Schedule(self._job, batch._num_micro_batches).shares()
        queues = [
            [(index, bind(replica, own[index]) if index in own else None) for index in share]
            for replica, share in enumerate(shares)
            if share
        ]

        def run_queues(*queues: list[tuple[int, ReplicaCall | None]]) -> None:
            nonlocal is_cancelled
            try:
                for index, task in (entry for queue in queues for entry in queue):
                    if not is_cancelled:
                        with inside_micro_batch():
                            result = task() if task else None
                        submit(index, result)
            except BaseException:
                is_cancelled = True
                raise

        debug("%r: %d replicas have work; threads allowed: %s", batch, len(queues), use_threads)
        if not use_threads or len(queues) < 2:
            return run_queues(*queues)
        futures = [self._pool.submit(run_queues, queue) for queue in queues[1:]]
        try:
            run_queues(queues[0])
            for future in futures:
                future.result()
        finally:
            is_cancelled = True
            wait(futures)


def run_one(bind: Bind, submit: Callable[[int, Any], None], micro_batch: MicroBatch) -> None:
    """Runs any instance's micro-batch on this one's first replica."""
    task = bind(0, micro_batch)
    with inside_micro_batch():
        result = task()
    submit(micro_batch.index, result)


def seed_words(seed: int) -> Any:
    """Splits a seed into two numbers that fit any framework's seeds, with room to count up."""
    return np.array([seed >> 33, seed % 2**30], "int32")
