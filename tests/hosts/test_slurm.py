"""Jobs in a Slurm allocation, and the library under a bare srun."""

import os
import signal

import pytest
from cluster import ROOT, eventually
from slurm import Slurm
from support import (
    DEMO,
    FAMILY,
    SUMS,
    TORCH,
    await_no_process,
    cause,
    on_one_machine,
    pid_of,
    python,
    started,
)


@pytest.fixture(autouse=True)
def _nothing_is_left(slurm):
    yield
    await_no_process(*slurm.everyone)
    # A job that is still completing would send the next test's to other nodes.
    eventually(lambda: not slurm.login.run("squeue --noheader").stdout)


@pytest.fixture(scope="module", autouse=True)
def short_job(cluster):
    """A minute is Slurm's shortest limit. So it runs on a cluster of its own, beside all tests."""
    with Slurm(cluster):
        yield submit(cluster, "-N2 -t 1", "podrun run sleep 999")


@pytest.fixture(scope="module", autouse=True)
def array_job(short_job, cluster):
    """Its last task keeps the array's id, and outlasts what podrun would leave of a minute."""
    lines = """[ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] || exec sleep 999
        scontrol update JobId=${SLURM_JOB_ID}_0 TimeLimit=1 && podrun run sleep 46"""
    return submit(cluster, "-w node2 --array 0-1 -t 10", lines)


def submit(slurm, options, lines):
    slurm.login.write("batch.sh", f"#!/bin/bash\n{lines}\necho $? >$SLURM_JOB_ID.code\n")
    files = "--open-mode append -o %j.out -e %j.err"
    return slurm.login.run(f"sbatch --parsable {files} {options} batch.sh").stdout.strip()


def read(slurm, job, ending):
    file = slurm.login.path(f"{job}.{ending}")
    return file.read_text() if file.exists() else ""


def finish(slurm, job, code=0):
    eventually(lambda: read(slurm, job, "code"))
    assert int(read(slurm, job, "code")) == code, read(slurm, job, "err")
    return read(slurm, job, "out")


@pytest.mark.parametrize(
    "line",
    [
        f"salloc -Q -N2 {DEMO}",
        f"salloc -Q -N3 -n4 {DEMO} -r 7",
        f"salloc -Q -N3 -n5 {DEMO} --engine mpi",
        f"srun -N2 {DEMO} -n 3",
        f"srun -N3 -n6 {DEMO}",
    ],
)
def test_the_demo_is_one_job_with_the_hash_of_one_machine(line, slurm):
    assert slurm.login.run(line).stdout == on_one_machine(DEMO)


@pytest.mark.long
def test_pytorch_gives_the_hash_of_one_machine(slurm):
    job = submit(slurm, "-N2", f"podrun run --no-tags -r 3 {TORCH}")
    assert finish(slurm, job) == on_one_machine(TORCH)


def test_hosts_shares_and_cores_come_from_the_allocation_and_srun_starts_the_job(slurm):
    for host in slurm.hosts:
        host.stop_sshd()
    place = "sh -c 'echo $(hostname) $RANK $SLURM_PROCID $SLURM_JOB_NAME $SLURM_STEP_ID'"
    cores = "podrun run -n auto --dry-run | tail -n +2 | cut -d' ' -f1 | xargs"
    job = submit(slurm, "-w node[1-2] -n3 -J mine", f"podrun run --no-tags {place} | sort; {cores}")
    expected = ["node1 0 0 mine 0", "node1 1 1 mine 0", "node2 2 2 mine 0", "node1 node1 node2"]
    assert finish(slurm, job).splitlines() == expected
    lone = slurm.login.run("salloc -Q -N3 srun -N1 -n1 -w node2 podrun run hostname")
    assert lone.stdout == "[0] node2\n"
    refused = slurm.login.run("salloc -Q -w node0 podrun run -H node1 true", code=2)
    assert "host node1 is no node of Slurm's job" in cause(refused)


def test_all_nodes_get_one_hash_seed(slurm):
    line = "salloc -Q -N2 podrun run --no-tags printenv PYTHONHASHSEED"
    assert slurm.login.run(f"{line}; PYTHONHASHSEED=5 {line}").stdout.split() == list("0055")


def test_plain_python_is_a_job_of_one_and_a_bare_srun_makes_one_of_all(slurm):
    alone = python(slurm, "import podrun; print(podrun.init().num_instances)")
    job = submit(slurm, "-N2 -n4", f"{alone}; srun {SUMS}; srun -m cyclic {SUMS}")
    assert finish(slurm, job) == "1\n" + 2 * on_one_machine(f"podrun run --no-tags -n 4 {SUMS}")


def train(slurm, start="podrun run --no-tags"):
    """Submits a job that saves only when it is stopped, and trains until it has resumed."""
    program = f"python {ROOT}/tests/programs/until_resumed.py saved-$SLURM_JOB_ID"
    job = submit(slurm, "-N2 -n2", f"{start} {program} || exit")
    eventually(lambda: "up\n" in read(slurm, job, "out"))
    return job


def assert_unbroken(output):
    """`output` ends with the steps made, and the hash. One step less is the control."""
    steps, digest = output.splitlines()[-1].split()
    unbroken = f"python {ROOT}/tests/programs/until_resumed.py --steps"
    assert on_one_machine(f"{unbroken} {steps}").split()[-1] == digest
    assert on_one_machine(f"{unbroken} {int(steps) - 1}").split()[-1] != digest


def assert_saved(slurm, job):
    """Once Slurm is done with `job`, its training goes on from a checkpoint."""
    eventually(lambda: not slurm.login.run(f"squeue -h -j {job}").stdout)
    assert any(slurm.login.path(f"saved-{job}").glob("step-*")), read(slurm, job, "err")
    line = f"python {ROOT}/tests/programs/until_resumed.py saved-{job}"
    assert_unbroken(slurm.login.run(line).stdout)


def assert_resumed(slurm, job):
    eventually(lambda: read(slurm, job, "code") or read(slurm, job, "out").count("up\n") > 1)
    assert read(slurm, job, "code"), "it has started again from step 0"
    assert_unbroken(finish(slurm, job))


def test_a_requeued_job_saves_and_resumes_to_the_same_bits(slurm):
    # Where Slurm tracks by cgroups, it kills the launcher as soon as the script has ended.
    killed = """killed() { "$@" & trap "kill -9 $!; exit" TERM; wait $!; }; killed"""
    job = train(slurm, f"{killed} podrun run --no-tags")
    slurm.login.run(f"scontrol requeue {job}")
    assert_resumed(slurm, job)


@pytest.mark.long
def test_a_preempted_job_saves_and_resumes_to_the_same_bits(slurm):
    job = train(slurm)
    slurm.login.run("srun -p urgent -N3 --exclusive true")
    assert_resumed(slurm, job)


def test_a_job_under_srun_saves_when_it_is_warned_by_sigterm(slurm):
    # Preemption with a grace time warns in the same way.
    job = train(slurm, "srun podrun run --no-tags")
    slurm.login.run(f"scancel --signal TERM {job}")
    assert_saved(slurm, job)


@pytest.mark.long
@pytest.mark.parametrize("start", ["srun podrun run", "exec podrun run", "podrun run --engine mpi"])
def test_a_cancelled_job_saves(start, slurm):
    job = train(slurm, f"{start} --no-tags")
    slurm.login.run(f"scancel {job}")
    assert_saved(slurm, job)


@pytest.mark.long
def test_jobs_save_where_slurm_tracks_processes_by_cgroups(make_cluster):
    cluster = make_cluster(2, shared_home=True)
    with Slurm(cluster, tracking="cgroup"):
        job = train(cluster)
        cluster.login.run(f"scontrol requeue {job}")
        assert_resumed(cluster, job)
        for start in ["srun podrun run", "exec podrun run", "podrun run --engine mpi"]:
            job = train(cluster, f"{start} --no-tags")
            cluster.login.run(f"scancel {job}")
            assert_saved(cluster, job)


def test_a_job_saves_when_its_launcher_is_killed_however_much_it_prints(slurm):
    job = train(slurm, "LOUD=1 podrun run --no-tags --output-from 0")
    os.kill(pid_of(slurm["node0"], "podrun run"), signal.SIGKILL)
    assert_saved(slurm, job)


@pytest.mark.parametrize(
    ("options", "hosts", "gpus"),
    [
        ("-n3 --gpus-per-task=1", "", ["node0 0,1", "node1 0"]),
        ("--gpus=big:4", "-H node1", ["node1 0,1"]),
        ("--gres=gpu:1 --exclusive", "", ["node0 0", "node1 0"]),
    ],
)
def test_a_node_has_all_the_gpus_that_the_job_has_on_it(options, hosts, gpus, slurm):
    show = "sh -c 'echo $(hostname) $SLURM_STEP_GPUS'"
    done = slurm.login.run(f"salloc -Q -w node[0-1] {options} podrun run --no-tags {hosts} {show}")
    assert sorted(set(done.stdout.splitlines())) == gpus


def test_a_heterogeneous_job_runs_on_all_its_components(slurm):
    show = "sh -c 'echo $RANK $(hostname) $SLURM_STEP_GPUS'"
    components = "-w node0 -n1 : -w node[1-2] -n3 --gpus-per-task=1"
    run = f"podrun run --no-tags {show}"
    job = submit(slurm, components, f"{run} | sort; srun {run} : {run} | sort")
    places = ["0 node0", "1 node1 0,1", "2 node1 0,1", "3 node2 0"]
    assert finish(slurm, job).splitlines() == 2 * places


def test_a_lost_watchdog_is_named_and_nothing_outlives_the_launcher(slurm):
    line = f"exec salloc -Q -w node[0-1] podrun run {FAMILY}"
    job = started(slurm.login.start(line), 2)
    os.kill(pid_of(slurm["node1"], "watchdog-callback"), signal.SIGKILL)
    assert cause(job.finish(1)) == "the link to host node1 was lost"
    await_no_process(*slurm.everyone)
    job = started(slurm.login.start(line), 2)
    os.kill(min(pid for pid, line in slurm.login.processes() if line.startswith("podrun")), 9)
    job.finish(None)


def test_the_job_is_stopped_before_the_allocation_ends(short_job, cluster):
    finish(cluster, short_job, 124)
    assert read(cluster, short_job, "err") == "podrun: error: the job reached its time limit\n"


def test_a_task_of_an_array_does_not_take_a_siblings_time_limit(array_job, cluster):
    finish(cluster, array_job)


def test_the_allocation_is_the_partition(slurm):
    line = "poprun --vipu-partition p --num-instances 2 --num-replicas 2 hostname"
    done = slurm.login.run(f"salloc -N2 {line}")
    assert sorted(done.stdout.split()) == ["[1,0]<stdout>:node0", "[1,1]<stdout>:node1"]
    assert "the allocation takes the place of partition p" in done.stderr
    assert "leave out" in slurm.login.run("salloc podrun run --partition p true", code=2).stderr
