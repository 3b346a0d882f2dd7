"""Starts the jobs of `scripts/gpu-tests`, and prints its verdicts."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE.parent / "programs"
JOB_SECS = 400
verdicts = []
settings = {"jobs": 1}


def say(verdict, claim, details=""):
    verdicts.append(verdict)
    print(f"{verdict:8}{claim}{': ' * bool(details)}{details}\n", end="", flush=True)


def check(is_met, claim, details=""):
    say("ok" if is_met else "FAILED", claim, details)


def each(function, arguments):
    with ThreadPoolExecutor(settings["jobs"]) as pool:
        return list(pool.map(function, arguments))


def environment():
    """Jobs that run side by side must not see each other's claims on the GPUs."""
    return os.environ | ({"PODRUN_CLAIM_SCOPE": uuid.uuid4().hex} if settings["jobs"] > 1 else {})


def command(layout, *program):
    launcher = ["podrun", "run", "--no-tags", "--time-limit", str(JOB_SECS), *layout.split()]
    return [*launcher, sys.executable, *map(str, program)]


def launch(layout, *program, variables=None):
    with tempfile.TemporaryDirectory() as folder:
        line, variables = command(layout, *program), variables or environment()
        return subprocess.run(line, capture_output=True, text=True, cwd=folder, env=variables)


def run(layout, program, *arguments, parse=lambda lines: json.loads(lines[-1])):
    """Returns what the job printed, by default in its last line, or None if it failed."""
    done = launch(f"--stall-timeout {JOB_SECS // 2} {layout}", program, *arguments)
    if done.returncode:
        details = f"exit {done.returncode}\n{done.stderr[-5000:]}"
        return say("FAILED", f"{program.name} on {layout}", details)
    return parse(done.stdout.splitlines())
