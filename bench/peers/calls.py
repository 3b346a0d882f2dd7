"""Times single collectives, in microseconds."""

import json
import sys
from collections.abc import Callable
from functools import partial

from peers.figures import OURS, Table, Tables, add
from peers.libraries import (
    CORES,
    MPIS,
    OPEN_MPI_4,
    PODRUN,
    PROGRAMS,
    Mpi,
    compiled,
    output_of,
    podrun_run,
)

Contenders = dict[str, Callable[[], dict[int, float]]]
"""Each runs once, and returns the time at each size."""

FROM_PYTHON = [sys.executable, str(PROGRAMS / "collectives.py")]
BANDWIDTH_SIZE = 100 << 20
ALL_SIZES = sorted([BANDWIDTH_SIZE, *(1 << power for power in range(3, 29))])
FEWER_SIZES = [8, 64, 512, 4 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 64 << 20]


def ours(instances: int, name: str, sizes: list[int]) -> dict[int, float]:
    options = [f"--collective={name}", *(f"--sizes={size}" for size in sizes if size)]
    results = json.loads(output_of([PODRUN, "bench", "-n", str(instances), "--json", *options]))
    return {row["bytes"]: row["median_us"] for row in results["sizes"]}


def printed(command: list[str], sizes: list[int]) -> dict[int, float]:
    lines = output_of([*command, *map(str, sizes)]).splitlines()
    found = {int(size): float(micros) for size, micros in map(str.split, lines)}
    if list(found) != sizes:
        sys.exit(f"{' '.join(command)} printed other sizes than it was given: {lines}")
    return found


def contenders(instances: int, name: str, sizes: list[int], mpis: list[Mpi] = MPIS) -> Contenders:
    found: Contenders = {OURS: partial(ours, instances, name, sizes)}
    for mpi in mpis:
        more = mpi.settings.get(name.removeprefix("shared-"), {})
        for setting, variables in {"": "", **more}.items():
            command = [*mpi.job(instances, variables), compiled(mpi), name]
            found[", ".join(filter(None, [mpi.name, setting]))] = partial(printed, command, sizes)
    # The fastest MPI leaves it behind at all sizes, so its slow start is paid for in one table.
    if name == "all-reduce" and instances == 2 and mpis == MPIS:
        found["Gloo"] = partial(
            printed, [*podrun_run(2), *FROM_PYTHON, "gloo", "all-reduce"], sizes
        )
    return found


def in_turns(runs: Contenders, rounds: int) -> Table:
    table: Table = {}
    for _ in range(rounds):
        for contender, run in runs.items():
            for size, micros in run().items():
                add(table, size, contender, micros)
    return table


def _cut(sizes: list[int], is_quick: bool) -> list[int]:
    return [size for size in sizes if not is_quick or size in (8, 64 << 10)]


def all_reduce(rounds: int, is_quick: bool) -> Tables:
    return {"all-reduce": in_turns(contenders(2, "all-reduce", _cut(ALL_SIZES, is_quick)), rounds)}


def shared(rounds: int, is_quick: bool) -> Tables:
    sizes = [*_cut([1 << power for power in range(16, 29, 2)], is_quick), BANDWIDTH_SIZE]
    runs = contenders(2, "shared-all-reduce", sorted(sizes))
    update = [*OPEN_MPI_4.job(2), compiled(OPEN_MPI_4), "update"]
    runs["memory"] = partial(printed, update, [BANDWIDTH_SIZE])
    table = in_turns(runs, rounds)
    row = table[str(BANDWIDTH_SIZE)]
    bandwidth = {str(BANDWIDTH_SIZE): {OURS: row[OURS], "update in place": row.pop("memory")}}
    return {"shared": table, "bandwidth": bandwidth}


def crowded(rounds: int, is_quick: bool) -> Tables:
    sizes = _cut(FEWER_SIZES, is_quick)
    return {
        f"crowded-{factor}": in_turns(contenders(factor * CORES, "all-reduce", sizes), rounds)
        for factor in (2, 4)
    }


def others(rounds: int, is_quick: bool) -> Tables:
    # These are close, and quick to measure.
    sizes, rounds = _cut(FEWER_SIZES, is_quick), rounds if is_quick else 2 * rounds + 1
    return {
        name: in_turns(contenders(2, name, [0] if name == "barrier" else sizes), rounds)
        for name in ("broadcast", "all-gather", "barrier")
    }


def from_python(rounds: int, is_quick: bool) -> Tables:
    commands = {
        f"mpi4py, {mpi.name}": [*mpi.job(2), *FROM_PYTHON, "mpi4py", "all-reduce"] for mpi in MPIS
    }
    commands[OURS] = [*podrun_run(2), *FROM_PYTHON, "podrun", "all-reduce"]
    sizes = _cut([8, 64, 512, 4 << 10], is_quick)
    runs: Contenders = {name: partial(printed, one, sizes) for name, one in commands.items()}
    return {"python": in_turns(runs, rounds)}


def growth(rounds: int, is_quick: bool) -> Tables:
    """What a call takes of a core on each instance: the cores' time, shared out among them."""
    table: Table = {}
    calls = {"barrier": [0], "all-reduce": [8, 4 << 10, 4 << 20], "shared-all-reduce": [4 << 20]}
    for _ in range(rounds):
        for instances in [4] if is_quick else [4, 8, 16, 32, 64]:
            for name, sizes in calls.items():
                for size, micros in ours(instances, name, sizes).items():
                    add(table, instances, f"{name} {size}", micros * min(CORES / instances, 1))
    return {"growth": table}
