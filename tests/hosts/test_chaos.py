"""Seeded faults at random moments, in real training on three hosts.

`CHAOS_ROUNDS` sets the rounds of each program. A round's number is its seed, and `CHAOS_FIRST` the
first one. A round is one job, which gets faults until it has had `FAULTS` or is done.
"""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter

import pytest
from cluster import ROOT
from support import await_no_process, on_one_machine, send

PROGRAMS = {
    "replicas": ("", f"python {ROOT}/tests/programs/recovering.py saving"),
    "trainer": (
        "--exact --global-batch-size 20",
        f"python {ROOT}/tests/programs/with_trainer.py longer",
    ),
}
EPOCHS = "EPOCHS=40"
RUN = "podrun run --no-tags -H 'node[0-2]' -n 4 --restarts 99 --host-timeout 4 --stall-timeout 150"
FAULTS = 8


def instances(cluster):
    """A loader's workers have their instance's command line, and lead no process group."""
    found = []
    for host in cluster.everyone:
        for pid, command in host.processes():
            with contextlib.suppress(ProcessLookupError):
                found += [pid] * (command.startswith("python") and os.getpgid(pid) == pid)
    return found


def kill(cluster, dice, count=1):
    found = instances(cluster)
    send(dice.sample(found, min(count, len(found))), signal.SIGKILL)


def kill_two(cluster, dice):
    kill(cluster, dice, 2)


def kill_in_a_recovery(cluster, dice):
    kill(cluster, dice)
    time.sleep(dice.random() ** 3 / 2)
    kill(cluster, dice)


def kill_in_a_join(cluster, dice):
    kill(cluster, dice)
    time.sleep(dice.uniform(1, 9))
    kill(cluster, dice)


def freeze_a_host(cluster, dice):
    frozen = [pid for pid, _ in cluster[f"node{dice.randrange(3)}"].processes()]
    send(frozen, signal.SIGSTOP)
    time.sleep(dice.uniform(2, 10))
    send(frozen, signal.SIGCONT)


def cut_a_host_off(cluster, dice):
    host = cluster[f"node{dice.randrange(3)}"]
    host.silence()
    time.sleep(dice.uniform(2, 10))
    host.unsilence()


def part_two_hosts(cluster, dice):
    pair = [f"node{number}" for number in dice.sample(range(3), 2)]
    cluster.block(*pair)
    time.sleep(dice.uniform(8, 16))
    cluster.unblock(*pair)


KINDS = [*[kill] * 4, kill_two, *[kill_in_a_recovery, kill_in_a_join] * 2]
KINDS += [freeze_a_host, cut_a_host_off, part_two_hosts]


def await_a_step(cluster, job):
    """Returns False if the job has ended first."""

    def steps():
        status = json.loads(cluster.login.run("podrun status last --json").stdout)
        return {
            (one["pid"], one["step"]) for one in (status.get("live") or {}).get("instances", ())
        }

    before, end = None, time.monotonic() + 300
    while job.running():
        assert time.monotonic() < end, job.stderr
        time.sleep(0.5)
        now = {one for one in steps() if one[1]}
        if (
            before
            and now
            and {pid for pid, _ in now} == {pid for pid, _ in before}
            and now != before
        ):
            return True
        before = now
    return False


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_hang_no_orphan_and_always_the_unbroken_hash(name, make_cluster, tmp_path):
    cluster, (options, program) = make_cluster(3, shared_home=True), PROGRAMS[name]
    alone = f"{EPOCHS} podrun run --no-tags {options} {program}"
    unbroken = on_one_machine(f"cd {tmp_path}; {alone}").splitlines()[-1]
    first, counts = int(os.environ.get("CHAOS_FIRST", 0)), Counter()
    for seed in range(first, first + int(os.environ.get("CHAOS_ROUNDS", 1))):
        dice = random.Random(seed)
        line = f"mkdir {seed}; cd {seed}; PAUSE=0.2 {EPOCHS} exec {RUN} {options} {program}"
        job = cluster.login.start(line)
        time.sleep(2)
        for _ in range(FAULTS):
            if await_a_step(cluster, job):
                time.sleep(dice.random())
                (fault := dice.choice(KINDS))(cluster, dice)
                counts[fault.__name__] += 1
        done = job.finish(secs=600)
        assert done.stdout.splitlines()[-1] == unbroken, (seed, done.stderr)
        await_no_process(*cluster.everyone)
        for one in json.loads(cluster.login.run("podrun status last --json").stdout)["recoveries"]:
            counts["in place" if one["is_in_place"] else "restart"] += 1
        print(f"\nround {seed}: {dict(counts)}")
    assert counts["in place"]
