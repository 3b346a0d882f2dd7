"""Measures jobs on several hosts, and prints Markdown tables.

The hosts are the namespaces of tests/hosts/cluster.py, so it needs root and `scripts/setup`.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peers.figures import size_name, with_spread
from peers.libraries import PROGRAMS, ROOT

sys.path.insert(0, str(ROOT / "tests" / "hosts"))
harness = importlib.import_module("cluster")

LINK_BYTES_PER_SEC = 1e9 / 8
# What TCP leaves of an Ethernet frame of 1,514 bytes.
PAYLOAD_SHARE = 1448 / 1514
RING = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5"
# The hosts share this machine's cores, so a rank that spins would take one from the others.
MPIRUN = "mpirun --bind-to none --mca btl_tcp_if_include eth0 --mca mpi_yield_when_idle 1"
INSTANCES_PER_HOST = 16
JOIN = "import podrun, sys, time; podrun.init().barrier(); print('up'); time.sleep(999)"


def contenders(cluster: Any, size: int) -> dict[str, Callable[[], float]]:
    """Each one runs once, and returns the microseconds of a call."""
    hosts = ",".join(host.name for host in cluster.hosts)
    cluster.login.run(f"mpicc -O3 -o collectives {PROGRAMS}/collectives.c")

    def ours(options: str) -> Callable[[], float]:
        line = f"podrun bench -H {hosts} --sizes {size} --json {options}"
        return lambda: json.loads(cluster.login.run(line).stdout)["sizes"][0]["median_us"]

    def theirs(line: str) -> Callable[[], float]:
        return lambda: float(cluster.hosts[0].run(line).stdout.split()[1])

    ranks = f"-H {hosts} ./collectives all-reduce {size}"
    gloo = f"python {PROGRAMS}/all_reduce.py gloo {size}"
    segments = f"--mca coll_tuned_allreduce_algorithm_segmentsize {1 << 20}"
    return {
        "podrun, TCP": ours(""),
        "podrun, MPI": ours("--engine mpi"),
        "Open MPI": theirs(f"{MPIRUN} {ranks}"),
        "Open MPI, segmented ring": theirs(f"{MPIRUN} {RING} {segments} {ranks}"),
        "Gloo": theirs(f"podrun run --no-tags -H {hosts} {gloo}"),
    }


def print_all_reduce(count: int, size: int, rounds: int) -> None:
    with harness.Cluster(count) as cluster:
        cluster.shape("1gbit")
        runs = contenders(cluster, size)
        results = [{name: run() / 1000 for name, run in runs.items()} for _ in range(rounds)]
    # Any all-reduce has each host send this much, on average.
    least_millis = 2 * size * (count - 1) / count / (LINK_BYTES_PER_SEC * PAYLOAD_SHARE) * 1000
    print(f"\n| {size_name(size)} on {count} hosts | ms | of what the link allows |\n|---|--:|--:|")
    for name in runs:
        millis = [result[name] for result in results]
        print(
            f"| {name} | {with_spread(millis)} | {least_millis / statistics.median(millis):.1%} |"
        )


def start(cluster: Any, count: int) -> tuple[float, float, float]:
    """The seconds for `true`, those until all have met in Python, and the launcher's MiB."""
    instances = count * INSTANCES_PER_HOST
    line = f"exec podrun run -H node[0-{count - 1}] -n {instances}"
    before = time.perf_counter()
    cluster.login.run(f"{line} true")
    between = time.perf_counter()
    job = cluster.login.start(f'{line} python -c "{JOIN}"')
    harness.eventually(lambda: job.stdout.count("up") == instances or not job.running())
    after = time.perf_counter()
    status = Path(f"/proc/{job.pid}/status").read_text()
    job.signal(15)
    job.finish(143)
    return between - before, after - between, int(status.split("VmHWM:")[1].split()[0]) / 1024


def print_scale(counts: list[int], rounds: int) -> None:
    print("\n| hosts | instances | `true`, s | Python to a barrier, s | launcher, MiB |")
    print("|--:|--:|--:|--:|--:|")
    with harness.Cluster(counts[-1]) as cluster:
        # Each host gets its copy of podrun once.
        cluster.login.run(f"podrun run -H node[0-{counts[-1] - 1}] true")
        for count in counts:
            columns = zip(*(start(cluster, count) for _ in range(rounds)), strict=True)
            cells = " | ".join(with_spread(list(column)) for column in columns)
            print(f"| {count} | {count * INSTANCES_PER_HOST} | {cells} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["links", "scale"])
    parser.add_argument("--quick", action="store_true", help="only shows that it all runs")
    options = parser.parse_args()
    rounds = 1 if options.quick else 5
    try:
        for count in [] if options.only == "scale" else [2] if options.quick else [2, 4]:
            print_all_reduce(count, 1 << 20 if options.quick else 64 << 20, rounds)
        if options.only != "links":
            print_scale([1] if options.quick else [2, 4, 8, 16], rounds)
    except harness.NoRights as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
