"""Measures the start of jobs on many hosts, and prints a Markdown table.

The hosts are the namespaces of tests/hosts/cluster.py, so it needs root and `scripts/setup`.
"""

import argparse
import importlib
import sys
import time
from pathlib import Path
from typing import Any

from peers.figures import with_spread
from peers.libraries import ROOT

sys.path.insert(0, str(ROOT / "tests" / "hosts"))
harness = importlib.import_module("cluster")

INSTANCES_PER_HOST = 16
JOIN = "import podrun, sys, time; podrun.init().barrier(); print('up'); time.sleep(999)"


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
    parser.add_argument("--quick", action="store_true", help="only shows that it all runs")
    options = parser.parse_args()
    rounds = 1 if options.quick else 5
    try:
        print_scale([1] if options.quick else [2, 4, 8, 16], rounds)
    except harness.NoRights as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
