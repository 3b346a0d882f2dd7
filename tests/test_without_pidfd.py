"""Linux before 5.3 has no pidfd, and old seccomp profiles refuse it."""

import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture(params=["ENOSYS", "EPERM"])
def podrun(request):
    return f"python {Path(__file__).parent}/programs/without_pidfd.py {request.param} podrun"


def test_a_job_is_stopped(podrun, shell):
    shell("podrun run --detach --time-limit 60 sleep 999")
    assert shell(f"{podrun} stop last").stdout.endswith("the job was stopped by SIGTERM\n")


def test_a_death_is_noticed_even_if_a_script_outlives_the_program(podrun, shell, script):
    program = script("""
        import os, podrun
        job = podrun.init()
        if job.instance == 1:
            os._exit(1)
        job.barrier()
    """)
    rest = "touch $RANK; until [ -e 0 ]; do sleep 0.1; done"
    done = shell(f"{podrun} run -n 2 --time-limit 60 sh -c 'python {program}; {rest}'")
    assert "instance 1 left the job while instance 0 waited for it" in done.stderr


def test_a_reset_ends_what_a_dead_job_has_left(podrun, shell):
    shell("podrun partition create a --size 1")
    mark = shell("podrun run --no-tags --partition a printenv PODRUN_PARTITION_ID").stdout.strip()
    with subprocess.Popen(["sleep", "20"], env=os.environ | {"PODRUN_PARTITION_ID": mark}) as left:
        shell(f"{podrun} partition reset a")
        assert left.wait() == -9
