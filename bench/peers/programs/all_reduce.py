"""Times an all-reduce from Python, by the method of `podrun bench`.

Usage: all_reduce.py podrun|mpi4py|gloo BYTES... Prints "bytes median_us" for each size.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

BATCHES, BATCH_BYTES = 7, 16 << 20


class Library(NamedTuple):
    rank: int
    ranks: int
    barrier: Callable[[], object]
    bind: Callable[[Any], Callable[[], object]]
    """From a buffer to the call that sums it."""
    max_calls_per_batch: int = 1000
    close: Callable[[], object] = lambda: None


def with_podrun() -> Library:
    import podrun

    job = podrun.init()
    return Library(
        job.instance, job.num_instances, job.barrier, lambda own: partial(job.all_reduce, own)
    )


def with_mpi4py() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return Library(
        world.rank,
        world.size,
        world.Barrier,
        lambda own: partial(world.Allreduce, MPI.IN_PLACE, own),
    )


def with_gloo() -> Library:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return Library(
        dist.get_rank(),
        dist.get_world_size(),
        dist.barrier,
        lambda own: partial(dist.all_reduce, torch.from_numpy(own)),
        # Its smallest call takes a thousand times as long as the others'.
        max_calls_per_batch=5,
        # A thread of Gloo's that is still at work when Python exits aborts the process.
        close=dist.destroy_process_group,
    )


def median_micros(library: Library, size: int) -> float:
    rank, ranks, barrier, bind, most, _ = library
    pattern = ((np.arange(size // 4, dtype="u4") * np.uint32(2654435761)) >> 22).astype("f4")
    buffer = np.zeros_like(pattern)
    call, calls = bind(buffer), max(1, min(BATCH_BYTES // size, most))
    times, round = np.zeros((ranks, BATCHES + 1), "f4"), 0
    for batch in range(BATCHES + 1):
        spent = 0
        for _ in range(calls):
            round += 1
            np.add(pattern, round + rank, out=buffer)
            barrier()
            start = time.perf_counter_ns()
            call()
            spent += time.perf_counter_ns() - start
            barrier()
        times[rank, batch] = spent / calls / 1000
        if not (buffer == ranks * (pattern + round) + sum(range(ranks))).all():
            sys.exit(f"a value is wrong at {size} bytes")
    bind(times)()
    return float(statistics.median(times.max(axis=0)[1:]))


def main() -> None:
    which, *sizes = sys.argv[1:]
    library = {"podrun": with_podrun, "mpi4py": with_mpi4py, "gloo": with_gloo}[which]()
    for size in sizes:
        micros = median_micros(library, int(size))
        if library.rank == 0:
            print(size, micros, flush=True)
    library.barrier()
    library.close()


if __name__ == "__main__":
    main()
