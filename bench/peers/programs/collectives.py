"""Times a collective from Python, by the method of `podrun bench`.

Usage: collectives.py podrun|mpi4py|gloo NAME BYTES... Prints "bytes median_us" for each size.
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
    bind: Callable[[str, Any, Any], Callable[[], object]]
    """From a collective's name, the buffer, and the room for a gather, to the call itself."""
    max_calls_per_batch: int = 1000


def with_podrun() -> Library:
    import podrun

    job = podrun.init()

    def bind(name: str, buffer: Any, gathered: Any) -> Callable[[], object]:
        return {"all-reduce": partial(job.all_reduce, buffer)}[name]

    return Library(job.instance, job.num_instances, job.barrier, bind)


def with_mpi4py() -> Library:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def bind(name: str, buffer: Any, gathered: Any) -> Callable[[], object]:
        return {"all-reduce": partial(world.Allreduce, MPI.IN_PLACE, buffer)}[name]

    return Library(world.rank, world.size, world.Barrier, bind)


def with_gloo() -> Library:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")

    def bind(name: str, buffer: Any, gathered: Any) -> Callable[[], object]:
        own, whole = torch.from_numpy(buffer), torch.from_numpy(gathered).view(-1)
        calls: dict[str, Callable[[], object]] = {
            "all-reduce": partial(dist.all_reduce, own),
            "broadcast": partial(dist.broadcast, own, 0),
            "all-gather": partial(dist.all_gather_single, whole, own),
            "barrier": dist.barrier,
        }
        return calls[name.removeprefix("shared-")]

    # Its smallest call takes a thousand times as long as the others'.
    return Library(dist.get_rank(), dist.get_world_size(), dist.barrier, bind, 5)


def median_micros(library: Library, name: str, size: int) -> float:
    rank, ranks, barrier, bind, most = library
    pattern = ((np.arange(size // 4, dtype="u4") * np.uint32(2654435761)) >> 22).astype("f4")
    buffer = np.zeros_like(pattern)
    gathered = np.zeros((ranks if name == "all-gather" else 0, len(buffer)), "f4")
    call, calls = bind(name, buffer, gathered), max(1, min(BATCH_BYTES // (size or 1), most))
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
        if name == "all-gather":
            is_right = all((gathered[one] == pattern + round + one).all() for one in range(ranks))
        else:
            givers = range(1 if name == "broadcast" else ranks)
            is_right = (buffer == len(givers) * (pattern + round) + sum(givers)).all()
        if not is_right:
            sys.exit(f"a value is wrong at {size} bytes")
    bind("all-reduce", times, gathered)()
    return float(statistics.median(times.max(axis=0)[1:]))


def main() -> None:
    which, name, *sizes = sys.argv[1:]
    library = {"podrun": with_podrun, "mpi4py": with_mpi4py, "gloo": with_gloo}[which]()
    for size in sizes:
        micros = median_micros(library, name, int(size))
        if library.rank == 0:
            print(size, micros, flush=True)
    library.barrier()


if __name__ == "__main__":
    main()
