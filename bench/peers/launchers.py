"""Times the start and the end of jobs, in milliseconds."""

import json
import math
import re
import subprocess
import sys
import time
from pathlib import Path

from peers.figures import OURS, Table, Tables, add
from peers.libraries import (
    INTEL_MPI,
    MPICH,
    MPIS,
    OPEN_MPI_4,
    OPEN_MPI_5,
    PODRUN,
    PROGRAMS,
    ROOT,
    output_of,
)

RUNS_PER_ROUND = 6
# Open MPI hangs now and then. The others of a job in which one dies end sooner than this.
PATIENCE_SECS = {"torchrun": 60, "others": 3}
ALONE = "no launcher"


def launchers(instances: int) -> dict[str, list[str]]:
    no_grace = ["--mca", "odls_base_sigkill_timeout", "0"]
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--standalone", "--no-python"]
    found = {
        OURS: [PODRUN, "run", "-n", str(instances)],
        MPICH.name: MPICH.launcher(instances),
        OPEN_MPI_4.name: [*OPEN_MPI_4.launcher(instances), *no_grace],
        OPEN_MPI_5.name: [*OPEN_MPI_5.launcher(instances), "--prtemca", *no_grace[1:]],
        "torchrun": [*torchrun, "--monitor-interval=0.001", f"--nproc-per-node={instances}"],
    }
    if INTEL_MPI in MPIS:
        found[INTEL_MPI.name] = [*INTEL_MPI.launcher(instances), "-launcher", "fork"]
    return found


def run(command: list[str]) -> tuple[int | None, str]:
    """Its exit code, or None if it hangs, and its output."""
    pipe, patience = (
        subprocess.PIPE,
        PATIENCE_SECS.get(Path(command[0]).name, PATIENCE_SECS["others"]),
    )
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        try:
            # With a pipe to watch, the wait ends at once, and not at the next poll.
            output, _ = process.communicate(timeout=patience)
        except subprocess.TimeoutExpired:
            process.kill()
            return None, ""
    return process.returncode, output.decode()


def start_and_end(launcher: list[str]) -> float:
    start = time.perf_counter()
    code, _ = run([*launcher, "true"])
    if code:
        sys.exit(f"{' '.join(launcher)} true exited with {code}")
    return math.inf if code is None else (time.perf_counter() - start) * 1000


def death_to_exit(launcher: list[str], how: str) -> float:
    code, output = run([*launcher, str(PROGRAMS / "one-dies"), how])
    end = time.time_ns()
    if code == 0:
        sys.exit(f"{' '.join(launcher)} did not report that an instance died")
    if code is None or "survived" in output:
        return math.inf
    return (end - int(re.findall(r"\d{19}", output)[0])) / 1e6


def in_turns(rounds: int, is_quick: bool) -> Tables:
    starts: Table = {}
    deaths: Table = {}
    floor: Table = {}
    for turn in range(rounds * (1 if is_quick else RUNS_PER_ROUND)):
        is_whole_round = turn % RUNS_PER_ROUND == 0
        for instances in (4, 64):
            for name, launcher in launchers(instances).items():
                if name != "torchrun" or is_whole_round:
                    add(starts, f"{instances} instances", name, start_and_end(launcher))
        for row, how in {"exits with 7": "exit", "gets SIGKILL": "kill"}.items():
            for name, launcher in launchers(4).items():
                # Those that take seconds need no more runs to be told apart.
                earlier = deaths.get(row, {}).get(name, [0])
                if is_whole_round or (name != "torchrun" and min(earlier) < 100):
                    add(deaths, row, name, death_to_exit(launcher, how))
            add(floor, row, ALONE, death_to_exit(["env", "RANK=0"], how))
    for contenders in starts.values():
        for name, times in contenders.items():
            contenders[name] = [one for one in times if math.isfinite(one)] or times
    return {"starts": starts, "deaths": deaths, "death-alone": floor}


def measure(rounds: int, is_quick: bool) -> Tables:
    """In a namespace of processes, which bounds the peers' signals and ends their orphans."""
    apart = ["unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc"]
    reaper = ["sh", "-c", '"$@"; exit', "sh"]
    program = [sys.executable, "-m", __name__, json.dumps([rounds, is_quick])]
    command = [*apart, *reaper, "env", f"PYTHONPATH={ROOT / 'bench'}", *program]
    tables: Tables = json.loads(output_of(command, patience_secs=None))
    return tables


if __name__ == "__main__":
    print(json.dumps(in_turns(*json.loads(sys.argv[1]))))
