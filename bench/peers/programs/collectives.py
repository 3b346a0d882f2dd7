"""Times a collective from Python, by the method of `podrun bench`.

Usage: collectives.py podrun|mpi4py|gloo NAME BYTES... Prints "bytes median_us" for each size. Only
Gloo has other collectives than the all-reduce here.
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
    other: Callable[[str, Any], tuple[Callable[[], object], Any]] | None = None
    """From a name and a buffer to the call, and its output."""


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

    def other(name: str, own: Any) -> tuple[Callable[[], object], Any]:
        tensor, ranks = torch.from_numpy(own), dist.get_world_size()
        if name == "broadcast":
            return partial(dist.broadcast, tensor, 0), own
        if name == "all-gather":
            output = torch.zeros(len(own) * ranks)
            return partial(dist.all_gather_into_tensor, output, tensor), output.numpy()
        blocks = [*tensor.tensor_split(ranks)]
        output = torch.zeros_like(blocks[dist.get_rank()])
        return partial(dist.reduce_scatter, output, blocks), output.numpy()

    dist.init_process_group("gloo")
    return Library(
        dist.get_rank(),
        dist.get_world_size(),
        dist.barrier,
        lambda own: partial(dist.all_reduce, torch.from_numpy(own)),
        # Its smallest call takes a thousand times as long as the others'.
        max_calls_per_batch=3,
        # A thread of Gloo's that is still at work when Python exits aborts the process.
        close=dist.destroy_process_group,
        other=other,
    )


def expected(name: str, first: Any, rank: int, ranks: int) -> Any:
    """The result, where `first` is the input of rank 0."""
    if name == "all-gather":
        return np.concatenate([first + giver for giver in range(ranks)])
    result = first if name == "broadcast" else ranks * first + sum(range(ranks))
    return np.array_split(result, ranks)[rank] if name == "reduce-scatter" else result


def median_micros(library: Library, name: str, size: int) -> float:
    rank, ranks, barrier, bind, most, _, other = library
    pattern = ((np.arange(size // 4, dtype="u4") * np.uint32(2654435761)) >> 22).astype("f4")
    buffer = np.zeros_like(pattern)
    call, output = other(name, buffer) if other and name != "all-reduce" else (bind(buffer), buffer)
    calls = max(1, min(BATCH_BYTES // size, most))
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
        if not (output == expected(name, pattern + round, rank, ranks)).all():
            sys.exit(f"a value is wrong at {size} bytes")
    bind(times)()
    return float(statistics.median(times.max(axis=0)[1:]))


def main() -> None:
    which, name, *sizes = sys.argv[1:]
    library = {"podrun": with_podrun, "mpi4py": with_mpi4py, "gloo": with_gloo}[which]()
    for size in sizes:
        micros = median_micros(library, name, int(size))
        if library.rank == 0:
            print(size, micros, flush=True)
    library.barrier()
    library.close()


if __name__ == "__main__":
    main()
