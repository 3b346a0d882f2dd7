"""Jobs that change their hosts: by `podrun resize`, and when a host comes back."""

import json

import pytest
from cluster import ROOT, eventually
from slurm import Slurm
from support import DEMO, await_no_process, cause, on_one_machine, started

PROGRAMS = ROOT / "tests/programs"
LONG = pytest.mark.long


def start(cluster, options, steps="3,6", directory="saved", before=""):
    cluster.login.run("rm -rf at-* go saved")
    program = f"python {PROGRAMS}/paced.py {steps} {PROGRAMS}/counting.py {directory}"
    return cluster.login.start(f"exec {before} podrun run --no-tags {options} {program}")


def reach(cluster, job, step):
    eventually(lambda: cluster.login.path(f"at-{step}").exists() or not job.running())
    assert job.running(), job.stderr


def resize(cluster, options, code=0):
    done = cluster.login.run(f"podrun resize last {options}", code=code)
    return cause(done) if code else done.stdout


def status(cluster):
    return json.loads(cluster.login.run("podrun status --json").stdout)[-1]


@pytest.fixture(scope="module")
def finish(tmp_path_factory):
    """Checks that the job has made each step once, to the hash of an unbroken run."""
    line = f"python {PROGRAMS}/counting.py {tmp_path_factory.mktemp('unbroken')}"
    unbroken = on_one_machine(f"{line}/0")
    assert unbroken != on_one_machine(f"{line}/1 1")

    def check(cluster, job):
        cluster.login.write("go", "")
        assert job.finish().stdout == unbroken
        return status(cluster)

    return check


@pytest.mark.parametrize("engine", ["", pytest.param("--engine mpi", marks=LONG)])
def test_a_job_takes_hosts_and_gives_them_up(engine, make_cluster, finish):
    cluster = make_cluster(3)
    job = start(cluster, engine)
    reach(cluster, job, 3)
    cluster["node2"].stop_sshd()
    assert "not resized: cannot start on host node2" in resize(cluster, "-H node[0-2]", code=1)
    assert "-n 3 -r 3 on node0:2,node1:1 after step 3" in resize(cluster, "-H node0:2,node1")
    reach(cluster, job, 6)
    assert "-n 2 -r 2 on node1 after step 6" in resize(cluster, "-n 2 -H node1")
    await_no_process(cluster["node0"])
    assert finish(cluster, job)["restarts"] == 0
    await_no_process(*cluster.everyone)


def test_a_first_start_does_without_a_host_and_takes_it_on_when_it_is_back(make_cluster, finish):
    cluster = make_cluster(3)
    cluster["node0"].stop_sshd()
    for options in ["", "--restarts 1", "--min-hosts 3"]:
        refused = cluster.login.run(f"{DEMO} -H node[0-2] {options}", code=1)
        assert cause(refused).startswith("cannot start on host node0")
    job = start(cluster, "-H node[0-2] --min-hosts 2")
    reach(cluster, job, 3)
    assert status(cluster)["hosts"] == [["node1", 1], ["node2", 1]]
    assert "--min-hosts 2" in resize(cluster, "-H node1", code=2)
    cluster["node0"].start_sshd()
    reach(cluster, job, 6)
    record = finish(cluster, job)
    assert [one["cause"] for one in record["resizes"]] == ["the return of host node0"]
    assert len(record["hosts"]) == 3


@LONG
def test_the_global_batch_does_not_follow_the_hosts_that_are_up(make_cluster):
    cluster = make_cluster(3)
    cluster["node2"].stop_sshd()
    source = "from podrun import _native; print(_native.first_instances())"
    done = cluster.login.run(
        f"podrun run --no-tags -H node[0-2] --min-hosts 1 python -c '{source}'"
    )
    assert done.stdout == "3\n3\n"


@LONG
def test_a_host_that_a_restart_has_done_without_is_taken_on_again(make_cluster):
    cluster = make_cluster(3)
    line = "podrun demo --epochs 100000 --checkpoint-dir saved -H node[0-2] --restarts 1"
    job = cluster.login.start(f"exec {line} --host-timeout 5")
    eventually(lambda: any(cluster.login.path("").glob("saved/step-*")))
    cluster["node1"].silence()
    eventually(lambda: "goes on without a host" in job.stderr)
    cluster["node1"].unsilence()
    eventually(lambda: any(one["secs"] for one in status(cluster).get("resizes", [])))
    record = status(cluster)
    assert (record["layout"]["instances"], record["restarts"]) == (3, 1)
    cluster.login.run("podrun stop last")
    assert f"resuming after step {record['resizes'][0]['step']}," in job.finish(143).stderr


@LONG
def test_hosts_that_cannot_reach_each_other_or_lack_the_last_step_cost_no_step(
    make_cluster, finish
):
    cluster = make_cluster(3)
    job = start(cluster, "-H node0,node1", "3,7", f"{cluster.PRIVATE}/saved")
    reach(cluster, job, 3)
    cluster.block("node0", "node2")
    assert "host node0 cannot reach host node2" in resize(cluster, "-H node[0-2]", code=1)
    resize(cluster, "-H node0")
    reach(cluster, job, 7)
    # That host still has its copy of step 3.
    undone = cluster.login.run("podrun resize last -H node1", code=1)
    assert "the new hosts do not hold all of step 7" in undone.stderr
    assert cause(undone).startswith("the job is back on -n 1 -r 1 on node0")
    finish(cluster, job)


@LONG
def test_a_job_stays_in_its_allocation(slurm, finish):
    job = start(slurm, "-H node0", before="salloc --quiet -w node0,node1")
    reach(slurm, job, 3)
    assert "host node2 is no node of Slurm's job" in resize(slurm, "-H node0,node2", code=2)
    assert "node0:1,node1:1" in resize(slurm, "-H node0,node1")
    finish(slurm, job)


@LONG
def test_a_first_start_does_without_a_node_that_slurm_cannot_reach(make_cluster):
    cluster = make_cluster(3, shared_home=True)
    with Slurm(cluster):
        script = "echo up; until [ -e go ]; do sleep 0.1; done; podrun run --min-hosts 2 hostname"
        job = started(cluster.login.start(f"exec salloc --quiet --no-kill -N3 sh -c '{script}'"), 1)
        cluster["node2"].crash()
        cluster.login.write("go", "")
        assert sorted(job.finish().stdout.splitlines()) == ["[0] node0", "[1] node1", "up"]
