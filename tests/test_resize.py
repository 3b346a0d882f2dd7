"""`podrun resize` with GPUs, partitions and frameworks. `hosts/test_resizes.py` changes hosts."""

import json
import re
import time
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).resolve().parent / "programs"
COUNTING = f"{PROGRAMS}/counting.py saved"
pytestmark = pytest.mark.usefixtures("own_home")


class PacedJob:
    """A job that waits in steps 3 and 6."""

    def __init__(self, shell, options, program):
        self._shell = shell
        line = f"podrun run --detach {options} python {PROGRAMS}/paced.py 3,6 {program}"
        self.name = shell(line).stdout.strip()

    def status(self):
        listed = json.loads(self._shell("podrun status --json").stdout)
        return next(one for one in listed if one["id"] == self.name)

    def resize(self, step, options, code=0):
        while not Path(f"at-{step}").exists():
            assert self.status()["state"] == "running", self.finish()
            time.sleep(0.2)
        done = self._shell(f"podrun resize {self.name} {options}", code)
        return done.stderr if code else done.stdout

    def finish(self):
        """Returns its log, and the steps after which it was resized."""
        Path("go").touch()
        log, status = self._shell(f"podrun logs -f {self.name}").stdout, self.status()
        assert (status["state"], status["restarts"]) == ("ok", 0), log
        return log, [one["step"] for one in status.get("resizes", [])]


@pytest.fixture
def paced(shell, monkeypatch):
    jobs = []
    monkeypatch.setenv("PYTHONPATH", str(PROGRAMS))
    yield lambda options, program: jobs.append(PacedJob(shell, options, program)) or jobs[-1]
    for job in jobs:
        Path("go").touch()
        shell(f"podrun stop {job.name}")


def test_a_job_counts_its_own_gpus_as_free_and_not_those_of_another(gpus, paced, background):
    job = paced("-n 2", COUNTING)
    background("podrun run sh -c 'echo up; exec sleep 999'")
    assert re.search("needs 4 of the 4 GPUs .* has GPU 2;", job.resize(3, "-n 4", code=1))
    assert "-n 3 -r 3" in job.resize(3, "-n 3")
    assert job.finish()[1] == [3]


def test_a_job_stays_in_its_partition(gpus, paced, shell):
    shell("podrun partition create mine --size 2")
    job = paced("--partition mine -n 1", COUNTING)
    assert "partition mine has fewer" in job.resize(3, "-n 3", code=2)
    assert "host other was not in partition mine" in job.resize(3, "-H other", code=2)
    assert "-n 2 -r 2" in job.resize(3, "-n 2")
    assert job.finish()[1] == [3]


@pytest.mark.long
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_an_exact_job_keeps_its_global_batch_and_its_bits(framework, paced, shell):
    def results(text):
        return dict(map(json.loads, re.findall(r"(?m)result (\[.*)", text)))

    program = f"{PROGRAMS}/with_{framework}.py"
    job = paced("--exact -n 2", f"{program} longer")
    job.resize(3, "-n 3")
    job.resize(6, "-n 1")
    log, steps = job.finish()
    assert steps == [3, 6]
    shell("mkdir two one")
    two, one = (
        results(shell(f"cd {name}; podrun run --exact -n {n} python {program} longer").stdout)
        for name, n in [("two", 2), ("one", 1)]
    )
    assert results(log) == two != one


@pytest.mark.long
def test_an_accelerate_script_is_refused(paced):
    job = paced("--exact --global-batch-size 20 -n 1", f"{PROGRAMS}/with_accelerate.py unbroken")
    assert "cannot resume an Accelerate script" in job.resize(3, "-n 2", code=1)
    assert job.finish()[1] == []


@pytest.mark.long
def test_a_sharded_job_keeps_its_bits(paced, shell):
    program = f"{PROGRAMS}/sharded.py 9 1"
    job = paced("--shard weights -n 2", program)
    job.resize(3, "-n 3")
    job.resize(6, "-n 2")
    log, steps = job.finish()
    assert steps == [3, 6]
    unbroken, other = (shell(f"rm -r disk0; python {program} {seed}").stdout for seed in (0, 1))
    assert log.split()[-1] == unbroken.split()[-1] != other.split()[-1]
