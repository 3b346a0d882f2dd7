"""Measures what supervision costs: CPU and memory.

It needs the podrun package. Records go to a folder that is removed afterwards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RUN = ["podrun", "run", "--no-tags", "--output-from", "0"]
# Each program prints a line at the start and at the end of the stretch, and waits for an answer.
COLLECTIVES = """
import numpy, os, podrun, sys
job, values = podrun.init(), numpy.ones(8)
for calls in (1000, int(sys.argv[1])):
    for _ in range(calls):
        job.all_reduce(values, "max")
    job.instance or input(f"{os.getpid()}\\n")
    job.barrier()
"""
HEALTHY = """
import os, podrun, sys, time
job = podrun.init()
for secs in (1, float(sys.argv[1])):
    for _ in range(round(10 * secs)):
        time.sleep(0.1)
        job.barrier()
    job.instance or input(f"{os.getpid()}\\n")
    job.barrier()
"""
OUTPUT = "for bytes in 100M $0; do yes $(seq -s - 40) | head -c $bytes >&2; echo $$; read _; done"


def family(launcher: int) -> list[int]:
    """The launcher and its agent."""
    children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text()
    return [launcher, *map(int, children.split())]


def cpu_secs(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(pid: int) -> float:
    return (
        int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
    )


def watch(name: str, arguments: list[str]) -> None:
    readings = []
    pipe = subprocess.PIPE
    with subprocess.Popen(
        RUN + arguments, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    ) as job:
        assert job.stdin
        assert job.stdout
        for line in job.stdout:
            pids = family(job.pid)
            memory = sum(map(resident_mib, pids)), resident_mib(int(line))
            readings.append((time.monotonic(), sum(map(cpu_secs, pids)), *memory))
            print(file=job.stdin, flush=True)
    start, end = readings
    share = (end[1] - start[1]) / (end[0] - start[0])
    ours, theirs = (f"{start[place]:.1f} to {end[place]:.1f}" for place in (2, 3))
    print(f"| {name} | {share:.2%} | {ours} | {theirs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    is_quick = parser.parse_args().quick
    secs, calls, output = ("0.1", "1", "1K") if is_quick else ("30", "1000000", "10GB")
    print("| job | podrun's CPU | podrun's memory, MiB | instance 0's, MiB |\n|---|--:|--:|--:|")
    healthy = [sys.executable, "-c", HEALTHY, secs]
    watch("2 healthy instances", ["-n", "2", *healthy])
    watch("32 healthy instances", ["-n", "32", *healthy])
    watch("32, with `--memory-limit`", ["-n", "32", "--memory-limit", "1G", *healthy])
    watch("a million collectives", ["-n", "2", sys.executable, "-c", COLLECTIVES, calls])
    watch("10 GB of output", ["bash", "-c", OUTPUT, output])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["PODRUN_HOME"] = home
        main()
