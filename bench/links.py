"""Measures collectives and training steps between hosts, beside Open MPI and Gloo, on each link.

The hosts are the namespaces of tests/hosts/cluster.py, so it needs root and `scripts/setup`.
"""

import argparse
import importlib
import json
import shlex
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peers.figures import Table, add, fastest_peer, number, size_name
from peers.libraries import CORES, PROGRAMS, ROOT

sys.path.insert(0, str(ROOT / "tests" / "hosts"))
harness = importlib.import_module("cluster")

KIB, MIB = 1 << 10, 1 << 20
LINKS = {
    "unlimited": [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB],
    "1gbit": [8, 64 * KIB, MIB, 4 * MIB],
    "1ms": [8, 64 * KIB, MIB, 16 * MIB],
    "10ms": [8, 64 * KIB, MIB, 16 * MIB],
}
COLLECTIVES = ["all-reduce", "reduce-scatter", "all-gather", "broadcast"]
DROP_ONE_IN = 1000
CLEAR, ENCRYPTED = "podrun, clear", "podrun, encrypted"
SETTINGS = {CLEAR: "--no-encryption", ENCRYPTED: ""}
MPIRUN = "mpirun --bind-to none --mca btl_tcp_if_include eth0 --mca btl self,tcp"
TUNED = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_"
# For large calls, these beat Open MPI's own choice on some links.
RINGS = {
    "all-reduce": f"allreduce_algorithm 5 --mca coll_tuned_allreduce_algorithm_segmentsize {MIB}",
    "reduce-scatter": "reduce_scatter_algorithm 3",
    "all-gather": "allgather_algorithm 4",
    "broadcast": f"bcast_algorithm 3 --mca coll_tuned_bcast_algorithm_segmentsize {60 * KIB}",
}


@contextmanager
def hosts_on(link: str, count: int) -> Iterator[Any]:
    with harness.Cluster(count) as cluster:
        cluster.login.run(f"mpicc -O3 -o collectives {PROGRAMS}/collectives.c")
        # The hosts share the machine's cores, and each would take the first.
        core = f"$((${{OMPI_COMM_WORLD_RANK:-$RANK}} % {CORES}))"
        cluster.login.write("bound", f'#!/bin/sh\nexec taskset -c {core} "$@"\n', 0o755)
        if link == "1gbit":
            cluster.shape(link)
        elif link != "unlimited":
            cluster.login.run(f"cc -O2 -o slow_switch {PROGRAMS}/slow_switch.c")
            delay_micros = int(link.removesuffix("ms")) * 500
            program = f"nice -n -20 /dev/shm/shared/slow_switch {delay_micros} {DROP_ONE_IN}"
            cluster.switch_by(program.split())
        yield cluster


def podrun_run(cluster: Any, options: str = "") -> str:
    return f"podrun run --no-tags -H node[0-{len(cluster.hosts) - 1}] {options} ./bound"


def contenders(cluster: Any, name: str, sizes: list[int]) -> dict[str, Callable[[], list[float]]]:
    """Each one runs once, and returns the microseconds of a call at each size."""
    hosts = ",".join(host.name for host in cluster.hosts)
    # The size of an all-gather is that of its output.
    listed = [
        str(max(size // len(cluster.hosts), 8) if name == "all-gather" else size) for size in sizes
    ]

    def ours(options: str) -> Callable[[], list[float]]:
        bench = f"podrun internal bench --collective {name} --json --sizes {','.join(listed)}"
        line = f"{podrun_run(cluster, options)} {bench}"
        return lambda: [
            it["median_us"] for it in json.loads(cluster.login.run(line).stdout)["sizes"]
        ]

    def theirs(line: str) -> Callable[[], list[float]]:
        line = f"{line} {name} {' '.join(listed)}"
        return lambda: [*map(float, cluster.hosts[0].run(line).stdout.split()[1::2])]

    # A rank that spins would take a shared core from another.
    mpirun = f"{MPIRUN} --mca mpi_yield_when_idle {int(len(cluster.hosts) > CORES)} -H {hosts}"
    return {contender: ours(options) for contender, options in SETTINGS.items()} | {
        "Open MPI": theirs(f"{mpirun} ./bound ./collectives"),
        "Open MPI, ring": theirs(f"{mpirun} {TUNED}{RINGS[name]} ./bound ./collectives"),
        "Gloo": theirs(f"{podrun_run(cluster)} python {PROGRAMS}/collectives.py gloo"),
    }


def calls(cluster: Any, name: str, sizes: list[int], rounds: int) -> Table:
    table: Table = {}
    runs = contenders(cluster, name, sizes)
    for _ in range(rounds):
        for contender, run in runs.items():
            for size, micros in zip(sizes, run(), strict=True):
                add(table, f"{name}, {size_name(size)}", contender, micros)
        # PyTorch takes longer to start than all the others take to run.
        runs.pop("Gloo", None)
    return table


def steps(cluster: Any, model: str, count: int) -> Table:
    """Exact training and DDP take turns inside one job."""
    table: Table = {}
    names = shlex.join(["podrun", "Gloo", "Gloo, small buckets"])
    for contender, options in SETTINGS.items():
        program = f"python {PROGRAMS}/steps.py {model} {len(cluster.hosts)} {count} {names}"
        found = json.loads(cluster.login.run(f"{podrun_run(cluster, options)} {program}").stdout)
        for name, values in found["values"].items():
            for millis in values:
                add(table, "a training step", contender if name == "podrun" else name, millis * 1e3)
    return table


def print_rows(table: Table) -> None:
    for name, row in table.items():
        time = {contender: statistics.median(values) for contender, values in row.items()}
        peer = fastest_peer(row)
        gloo = min(one for contender, one in time.items() if contender.startswith("Gloo"))
        ratios = [time[peer] / time[CLEAR], time[peer] / time[ENCRYPTED], gloo / time[ENCRYPTED]]
        cells = [name, peer, number(time[peer]), number(time[CLEAR]), number(time[ENCRYPTED])]
        cells += [f"**{one:.2f}**" if round(one, 2) < 1 else f"{one:.2f}" for one in ratios]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=[*LINKS])
    parser.add_argument("--hosts", nargs="+", type=int, default=[2, 4])
    everything = [*COLLECTIVES, "step"]
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--sizes", nargs="+", type=int, help="in bytes; the usual go by the link")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    try:
        for link, count in ((link, count) for link in options.links for count in options.hosts):
            print(f"\n## {count} hosts, {link}, µs\n")
            print("| | fastest peer | its time | clear | encrypted ", end="")
            print("| clear, ratio | encrypted, ratio | encrypted, to Gloo |")
            print("|---|---|--:|--:|--:|--:|--:|--:|")
            with hosts_on(link, count) as cluster:
                for name in options.only:
                    if name == "step":
                        print_rows(steps(cluster, "dense", 2 * options.rounds))
                    else:
                        print_rows(
                            calls(cluster, name, options.sizes or LINKS[link], options.rounds)
                        )
    except harness.NoRights as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
