"""Hosts that go silent or are lost, and links that drop."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cluster import eventually
from support import DEMO, FAMILY, await_no_process, cause, on_one_machine, python, send, started

LONG = "podrun demo --epochs 150"


def test_a_silent_host_is_named_and_ends_its_own_instances_and_a_suspension_is_no_silence(
    make_cluster,
):
    cluster = make_cluster(3)
    run = "exec podrun run --host-timeout 10"
    suspended = started(cluster["node0"].start(f"{run} -H node2 {FAMILY}"), 1)

    def sleepers():
        return sum(command == "sleep 999" for _, command in cluster["node2"].processes())

    eventually(lambda: sleepers() == 2)
    suspended.signal(signal.SIGTSTP)
    job = started(cluster.login.start(f"{run} -H login,node1 {FAMILY}"), 2)
    cluster["node1"].silence()
    assert cause(job.finish(1)) == "host node1 has not answered for 10s (--host-timeout)"
    await_no_process(cluster.login, cluster["node1"])

    assert sleepers() == 2
    suspended.signal(signal.SIGCONT)
    suspended.signal(signal.SIGTERM)
    assert cause(suspended.finish(143)) == "the job was stopped by SIGTERM"


def test_by_default_a_job_rides_out_an_outage_of_30_seconds(make_cluster):
    cluster = make_cluster(2)
    program = python(
        cluster,
        """
        import os, time, numpy, podrun
        job = podrun.init()
        job.barrier()
        print("up")
        while not job.all_reduce(numpy.array([int(os.path.exists("back"))]))[0]: time.sleep(0.1)
        """,
    )
    jobs = [
        started(cluster.login.start(f"podrun run -H node0,node1 {engine} {program}"), 2)
        for engine in ["", "--engine mpi"]
    ]
    cluster["node1"].silence()
    time.sleep(30)
    cluster["node1"].unsilence()
    cluster.login.write("back", "")
    for job in jobs:
        assert "host node1 has not answered for 10s; it is given up after" in job.finish().stderr


def test_a_silent_host_is_not_reported_as_a_stall(make_cluster):
    cluster = make_cluster(2)
    program = python(
        cluster,
        """
        import time, podrun
        job = podrun.init()
        job.barrier()
        print("up")
        while True: job.barrier(); time.sleep(0.1)
        """,
    )
    run = "podrun run -H node0,node1 --stall-warning 20 --host-timeout 35"
    job = started(cluster.login.start(f"{run} {program}"), 2)
    cluster["node1"].silence()
    done = job.finish(1)
    assert cause(done) == "host node1 has not answered for 35s (--host-timeout)"
    assert not re.search("no progress|moving again", done.stderr)


def test_a_launcher_whose_disk_hangs_keeps_its_hosts_and_a_stopped_one_is_named(make_cluster):
    cluster = make_cluster(2)
    program = python(
        cluster,
        """
        import os, time, podrun
        job = podrun.init()
        print("up")
        while not os.path.exists("hung"): time.sleep(0.1)
        # These are more than the launcher holds back.
        for _ in range(20_000): job.report(loss=1)
        """,
    )
    run = "PODRUN_HOME=$PWD/home exec podrun run --host-timeout 5 -H node0,node1"
    job = started(cluster.login.start(f"{run} {program}"), 2)
    (record,) = cluster.login.path("home/runs").iterdir()
    # To open a named pipe blocks until it has a reader.
    os.mkfifo(pipe := record / "metrics.jsonl")
    pipe.chmod(0o666)
    cluster.login.write("hung", "")
    stopped = started(cluster.login.start(f"{run} {FAMILY}"), 2)
    stopped.signal(signal.SIGSTOP)
    eventually(lambda: all("sleep" not in line for _, line in cluster["node1"].processes()))
    time.sleep(8)
    stopped.signal(signal.SIGCONT)
    assert "heard nothing of the launcher for 5s" in cause(stopped.finish(1))
    assert job.running()
    reader = os.open(pipe, os.O_RDWR)
    pipe.unlink()
    with subprocess.Popen("cat", stdin=reader, stdout=subprocess.DEVNULL) as cat:
        os.close(reader)
        try:
            job.finish()
        finally:
            cat.kill()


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
        started(cluster.login.start(f"podrun run --host-timeout 10 {one} {program}"), 2)
        for one in lines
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


def keep_from_saving(*hosts):
    found = (pid for host in hosts for pid, line in host.processes() if "demo" in line)
    send(found, signal.SIGSTOP)


def test_a_job_that_loses_its_first_host_goes_on_from_the_last_step_to_the_same_bits(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 1 --min-hosts 2")
    cluster["node0"].crash()
    done = job.finish()
    assert done.stdout == on_one_machine(LONG)
    assert "the link to host node0 was lost" in done.stderr
    (step,) = re.findall(r"the other instances have saved step (\d+)", done.stderr)
    assert f"resuming after step {step}," in done.stderr
    assert " on node1:2,node2:2" in cluster.login.run("podrun status last").stdout


def test_a_spot_machine_that_is_shut_down_costs_no_step(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 1 --min-hosts 2")
    cluster["node2"].stop_sshd()
    send([pid for pid, line in cluster["node2"].processes() if "podrun" in line], signal.SIGTERM)
    done = job.finish()
    assert done.stdout == on_one_machine(LONG)
    (step,) = re.findall(r"step (\d+) is saved", done.stderr)
    assert f"resuming after step {step}," in done.stderr
    assert "host node2 got SIGTERM" in done.stderr


def test_a_restart_that_has_lost_both_copies_does_not_start_over(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--restarts 2 --grace 1")
    # By the second save, the launcher has heard of the first.
    copies = cluster["node1"].path(f"{cluster.PRIVATE}/saved/rank2")
    eventually(lambda: len(list(copies.glob("step-*"))) > 2)
    keep_from_saving(cluster["node2"])
    for name in ["node0", "node1"]:
        cluster[name].stop_sshd()
    for name in ["node0", "node1"]:
        cluster[name].crash()
    done = job.finish(1)
    assert "no host that it has now holds a checkpoint" in done.stderr
    assert not done.stdout


def test_checkpoints_that_are_deleted_on_the_first_host_do_not_come_back(make_cluster):
    cluster = make_cluster(2)
    line = f"{DEMO} -H node0,node1 --checkpoint-dir {cluster.PRIVATE}/saved --checkpoint-every 20"
    cluster.login.run(line)
    cluster["node0"].run(f"rm -r {cluster.PRIVATE}/saved/step-*46")
    assert "resuming after step 40" in cluster.login.run(line).stderr
    cluster["node0"].run(f"rm -r {cluster.PRIVATE}/saved")
    done = cluster.login.run(f"{line} --seed 1")
    assert "step 46 was deleted" in done.stderr
    assert done.stdout == on_one_machine(f"{DEMO} --seed 1")


def test_a_restart_takes_a_shared_directory_from_a_frozen_first_host(make_cluster):
    cluster = make_cluster(3)
    options = "--checkpoint-dir saved --checkpoint-every 20 --host-timeout 5 --restarts 3"
    job = cluster.login.start(f"exec {LONG} -H 'node[0-2]' {options}")
    eventually(lambda: any(cluster.login.path("").glob("saved/step-*")))
    cluster["node0"].stop_sshd()
    frozen = [pid for pid, _ in cluster["node0"].processes()]
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    done = job.finish()
    assert done.stdout == on_one_machine(LONG)
    assert "host node0 has not answered" in done.stderr
    assert "resuming after step" in done.stderr


def test_a_resume_makes_a_second_copy_before_the_next_save(make_cluster):
    cluster = make_cluster(3)
    job = start_saving(cluster, "--grace 1")
    keep_from_saving(cluster["node1"], cluster["node2"])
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


@pytest.mark.long
def test_a_sharded_job_that_loses_a_host_goes_on_from_the_copies_of_its_parts(
    make_cluster, tmp_path
):
    cluster, source = make_cluster(3), Path("tests/programs/sharded.py").resolve()
    own_disk = f"import os; os.chdir('{cluster.PRIVATE}')\n"
    program = python(cluster, own_disk + source.read_text())
    run = "podrun run --no-tags -H 'node[0-2]' -n 4 --shard weights --restarts 1 --min-hosts 2"
    job = cluster.login.start(f"exec {run} {program} 300 1")
    copies = cluster["node2"].path(f"{cluster.PRIVATE}/disk0/saved/rank3")
    eventually(lambda: len(list(copies.glob("step-*"))) > 2)
    cluster["node0"].crash()
    done = job.finish()
    assert "resuming after step" in done.stderr
    assert (
        done.stdout.split()[-1]
        == on_one_machine(f"cd {tmp_path}; python {source} 300 1").split()[-1]
    )
