"""What the tests on several hosts share: programs, and checks of a job's end."""

import contextlib
import functools
import os
import subprocess
import textwrap

from cluster import ROOT, eventually

DEMO = "podrun demo --epochs 2"
TORCH = f"python {ROOT}/tests/programs/small_model.py"
# It needs no PyTorch, and so starts quickly.
SUMS = f"python {ROOT}/tests/programs/sums.py"
OPEN_MPI = {"4": "", "5": f"PATH={ROOT}/target/openmpi5/bin:$PATH"}
# Each instance has a child, and one in a session of its own. They would outlast any test.
FAMILY = "sh -c 'sleep 999 & setsid sleep 999 & echo up; wait'"


@functools.cache
def on_one_machine(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


def python(cluster, source, name="program.py"):
    cluster.login.write(name, textwrap.dedent(source))
    return f"python {name}"


def cause(done):
    """The one cause, which comes last."""
    lines = done.stderr.splitlines()
    assert [line for line in lines if line.startswith("podrun: error: ")] == lines[-1:], done.stderr
    return lines[-1].removeprefix("podrun: error: ")


def started(job, count):
    eventually(lambda: job.stdout.count("up\n") >= count or not job.running())
    assert job.running(), job.stderr
    return job


def pid_of(host, words):
    (pid,) = [pid for pid, command in host.processes() if words in command]
    return pid


def send(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def await_no_process(*hosts):
    """sshd keeps a session for as long as it has not noticed a dead link."""

    def left():
        return [one for host in hosts for one in host.processes() if not one[1].startswith("sshd:")]

    try:
        eventually(lambda: not left(), secs=60)
    finally:
        assert left() == []
