"""Hosts that go silent or are lost, and links that drop."""

import re
import signal

from cluster import eventually
from support import FAMILY, await_no_process, cause, on_one_machine, python, started

LONG = "podrun demo --epochs 150"


def test_a_silent_host_is_named_and_ends_its_own_instances_and_a_suspension_is_no_silence(
    make_cluster,
):
    cluster = make_cluster(3)
    suspended = started(cluster["node0"].start(f"exec podrun run -H node2 {FAMILY}"), 1)

    def sleepers():
        return sum(command == "sleep 999" for _, command in cluster["node2"].processes())

    eventually(lambda: sleepers() == 2)
    suspended.signal(signal.SIGTSTP)
    job = started(cluster.login.start(f"exec podrun run -H login,node1 {FAMILY}"), 2)
    cluster["node1"].silence()
    assert cause(job.finish(1)) == "host node1 has not answered for 12s"
    await_no_process(cluster.login, cluster["node1"])

    assert sleepers() == 2
    suspended.signal(signal.SIGCONT)
    suspended.signal(signal.SIGTERM)
    assert cause(suspended.finish(143)) == "the job was stopped by SIGTERM"


def test_a_dead_link_is_named_on_any_transport_and_a_restart_does_without_one_end(make_cluster):
    cluster = make_cluster(3)
    program = python(
        cluster,
        """
        import os, podrun
        job = podrun.init()
        job.barrier()
        print("up")
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": job.barrier()
        """,
    )
    lines = ["-H node0,node1", "-H node0,node1 --engine mpi", "-H node[0-2] --restarts 1"]
    tcp, mpi, again = (
        started(cluster.login.start(f"podrun run {one} {program}"), 2) for one in lines
    )
    cluster.block("node0", "node1")
    before = cause(cluster.login.run("podrun run -H node[0-2] true", code=1))
    assert before.startswith("host node0 cannot reach host node1 (10.77.0.11: timed out, 172.17.0")
    for job in [tcp, mpi]:
        assert re.search(r"host node[01] cannot reach .*host node[01]", cause(job.finish(1)))
    assert "goes on without a host: node1, since host node0 cannot" in again.finish().stderr


def start_saving(cluster, options, hosts="node[0-2]"):
    """No two hosts share the directory. Returns once two of them have a checkpoint."""
    saving = f"--checkpoint-dir {cluster.PRIVATE}/saved --checkpoint-every 20"
    job = cluster.login.start(f"exec {LONG} {saving} -H '{hosts}' -n 4 {options}")
    eventually(lambda: any(cluster["node1"].path(cluster.PRIVATE).glob("saved/rank2/step-*")))
    return job


def test_a_job_that_loses_its_first_host_goes_on_from_a_copy_to_the_same_bits(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 1 --min-hosts 2")
    cluster["node0"].crash()
    done = job.finish()
    assert done.stdout == on_one_machine(LONG)
    assert "the link to host node0 was lost" in done.stderr
    assert f"from {cluster.PRIVATE}/saved/rank2/step-" in done.stderr
    assert " on node1:2,node2:2" in cluster.login.run("podrun status last").stdout


def test_a_resume_makes_a_second_copy_before_the_next_save(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "")
    cluster["node0"].crash()
    job.finish(1)
    newest = max(cluster["node1"].path(cluster.PRIVATE).glob("saved/rank2/step-*")).name
    saving = f"--checkpoint-dir {cluster.PRIVATE}/saved --checkpoint-every 99999"
    cluster.login.run(f"{LONG} {saving} -H node1,node2")
    assert cluster["node2"].path(f"{cluster.PRIVATE}/saved/rank1/{newest}").exists()


def test_a_job_shrinks_where_the_hosts_that_are_left_cannot_hold_it(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 1", "node0 max_slots=2, node[1-2] max_slots=1")
    cluster["node0"].crash()
    assert job.finish().stdout == on_one_machine(LONG)
    assert "-n 2 -r 2 on node1:1,node2:1" in cluster.login.run("podrun status last").stdout


def test_below_the_stated_minimum_it_does_not_go_on(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 5 --min-hosts 3")
    cluster["node2"].crash()
    done = job.finish(1)
    assert cause(done).startswith("cannot start on host node2")
    assert "fewer than 3 hosts are left" in done.stderr
    await_no_process(*cluster.everyone)
