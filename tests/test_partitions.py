"""GPU locks, partitions and `vipu`, on one host. The GPUs are those of a stand-in for NVML."""

import json
import os
import random
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest

pytestmark = pytest.mark.usefixtures("own_home")
HOLD_GPUS = "sh -c 'echo $CUDA_VISIBLE_DEVICES; exec sleep 600'"
CORES = "sh -c 'grep Cpus_allowed_list /proc/self/status | cut -f2; exec sleep $0'"
A, B = sorted(os.sched_getaffinity(0))[:2]
ON_TWO_CORES = f"taskset -c {A},{B}"


def listed(shell):
    return {one["name"]: one for one in json.loads(shell("podrun partition list --json").stdout)}


def gpus_of(partition):
    return [gpu for host in partition["hosts"] for gpu in host["gpus"]]


def test_a_job_takes_free_gpus_or_names_their_holder_or_waits(gpus, shell, background):
    first = background(f"podrun run --no-tags -r 3 {HOLD_GPUS}")
    assert first.first_line == "0,1,2"
    assert shell("podrun run -n auto printenv CUDA_VISIBLE_DEVICES").stdout == "[0] 3\n"
    refusal = shell("podrun run -n 2 true", code=1).stderr
    assert "needs 2 of the 4 GPUs" in refusal
    assert refusal.endswith(
        f"(process {first.pid}) has GPU 0,1,2; add --wait, or try again later\n"
    )
    for wait in ("--wait=0.1", "--wait 1s"):
        assert "raise --wait" in shell(f"podrun run -n 2 {wait} true", code=1).stderr

    waiting = background("podrun run --no-tags -r 4 --wait printenv CUDA_VISIBLE_DEVICES 2>&1")
    assert waiting.first_line.startswith("podrun: waiting, since")
    first.kill()
    assert waiting.stdout.read().splitlines()[-1] == "0,1,2,3"


def test_gpus_are_shared_only_on_request(gpus, shell):
    assert "--share-gpus" in shell("podrun run -n 2 -r 6 true", code=2).stderr
    done = shell("podrun run --no-tags -n 2 -r 6 --share-gpus printenv PODRUN_DEVICES")
    assert sorted(done.stdout.split()) == ["cuda:0,cuda:1,cuda:2", "cuda:3,cuda:0,cuda:1"]


def test_fifty_racing_jobs_never_have_one_gpu_at_once(gpus, shell):
    use = 'set -e; own=$(echo $CUDA_VISIBLE_DEVICES | tr , " "); mkdir $own; sleep 0.02; rmdir $own'
    job = f"podrun run --wait --devices-per-replica $((n % 3 + 1)) sh -c '{use}; echo done'"
    assert shell(f"for n in $(seq 50); do {job} & done; wait").stdout == "[0] done\n" * 50


def test_fifty_racing_clients_never_get_one_gpu_twice(gpus, shell):
    done = shell("for n in $(seq 50); do podrun partition create p$n --size 1 & done; wait")
    assert done.stderr.count("there is no room for a partition of 1") == 46
    assert len({gpu for one in listed(shell).values() for gpu in gpus_of(one)}) == 4


def test_a_job_keeps_to_its_partition_and_others_keep_off(gpus, shell, background):
    shell("podrun partition create a --size 1; podrun partition create b --size 2")
    assert shell("podrun run -n auto printenv CUDA_VISIBLE_DEVICES").stdout == "[0] 3\n"
    assert "partition b has GPU 1,2" in shell("podrun run -n 2 true", code=1).stderr
    assert "needs 3 GPUs" in shell("podrun run --partition b -n 3 true", code=2).stderr
    hidden = shell("CUDA_VISIBLE_DEVICES=0 podrun run --partition b true", code=2).stderr
    assert "unset CUDA_VISIBLE_DEVICES" in hidden

    job = background(f"podrun run --no-tags --partition b -n 1 {HOLD_GPUS}")
    assert job.first_line == "1"
    for line in ["run --partition b -n 1 true", "partition remove b", "partition reset b"]:
        refusal = shell(f"podrun {line}", code=1).stderr
        assert f"(process {job.pid})" in refusal
        assert "has a job on partition b" in refusal
    assert json.loads(shell("podrun partition show b --json").stdout)["state"] == "busy"


def test_a_waiting_job_goes_by_the_partitions_as_they_are_afterwards(gpus, shell, background):
    def after_a_wait(options, change, busy=""):
        first = background(f"podrun run {options} {busy} {HOLD_GPUS}")
        line = f"podrun run --no-tags {options} -r 1 -n 1 --wait printenv CUDA_VISIBLE_DEVICES 2>&1"
        waiting = background(line)
        assert waiting.first_line.startswith("podrun: waiting, since")
        shell(f"podrun partition {change}")
        first.kill()
        return waiting.stdout.read().splitlines()[-1]

    assert after_a_wait("", "create a --size 2", busy="-r 4") == "2"
    assert after_a_wait("--partition a", "resize a --size 3 --force") == "0"
    assert "lost devices" in after_a_wait("--partition a", "resize a --size 2 --force")
    assert after_a_wait("--partition a", "remove a --force") == "0"


def test_a_partition_of_cores_has_no_gpu_and_says_why(gpus, shell):
    made = shell("NVML_INIT_ERROR=18 podrun partition create a --size 1")
    assert "warning: the partition has cores on host" in made.stderr
    assert shell("podrun run --partition a printenv CUDA_VISIBLE_DEVICES").stdout == "[0] \n"
    assert "the other kind" in shell("podrun partition resize a --size 2").stderr


def test_a_resize_keeps_its_devices_and_a_removal_frees_them(gpus, shell):
    shell("podrun partition create a --size 1; podrun partition create b --size 2")
    before = gpus_of(listed(shell)["b"])
    assert "the rest is in a (" in shell("podrun partition resize b --size 4", code=1).stderr
    shell("podrun partition remove a; podrun partition resize b --size 3")
    assert gpus_of(listed(shell)["b"])[:2] == before
    assert list(listed(shell)) == ["b"]


def test_jobs_take_free_cores_first_and_then_share_with_one_warning(shell, background):
    run = f"{ON_TWO_CORES} podrun run --no-tags"
    background(f"{run} {CORES} 600")
    assert background(f"{run} {CORES} 600").first_line == str(B)
    (warning,) = shell(f"{run} true").stderr.splitlines()
    assert warning.endswith("other jobs and partitions leave 0 of 2, so cores are shared")


def test_partitions_of_cores_do_too(shell):
    create = f"{ON_TWO_CORES} podrun partition create"
    assert shell(f"{create} a --size 1").stderr == ""
    assert shell(f"{ON_TWO_CORES} podrun run --no-tags {CORES} 0").stdout == f"{B}\n"
    assert shell(f"podrun run --no-tags --partition a {CORES} 0").stdout == f"{A}\n"
    assert shell(f"{create} b --size 16").stderr.count("cores are shared") == 1
    assert shell("podrun run --partition b echo").stdout.count("\n") == 16


def test_a_reset_ends_what_a_dead_job_has_left_and_nothing_else(shell):
    shell("podrun partition create a --size 1")
    mark = shell("podrun run --no-tags --partition a printenv PODRUN_PARTITION_ID").stdout.strip()
    left, other = (
        subprocess.Popen(["sleep", "600"], env=os.environ | {"PODRUN_PARTITION_ID": one})
        for one in (mark, "another")
    )
    try:
        assert shell("podrun partition reset a").stdout.endswith(": 1\n")
        assert (left.wait(), other.poll()) == (-9, None)
    finally:
        for process in (left, other):
            process.kill()
            process.wait()


def test_a_kill_at_any_point_leaves_the_store_whole(gpus, shell):
    shell("podrun partition create a --size 1")
    start = time.monotonic()
    shell("podrun partition resize a --size 1 --force")
    duration, chance, sizes = time.monotonic() - start, random.Random(0), set()
    for number in range(150):
        line = f"podrun partition resize a --size {number % 4 + 1} --force"
        with subprocess.Popen(line.split(), stdout=subprocess.DEVNULL) as client:
            time.sleep(chance.uniform(0, 1.5 * duration))
            client.kill()
        partition = listed(shell)["a"]
        sizes.add(partition["size"])
        with closing(sqlite3.connect("home/partitions.sqlite")) as store:
            assert store.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            owned = {uuid for (uuid,) in store.execute("SELECT uuid FROM gpus")}
        assert owned == set(gpus_of(partition))
    assert len(sizes) > 1


def test_a_store_that_is_damaged_or_newer_stops_only_what_needs_it(shell):
    shell("podrun partition create a --size 1")
    with closing(sqlite3.connect("home/partitions.sqlite")) as store:
        store.execute("PRAGMA user_version = 2")
    assert "a later podrun" in shell("podrun partition list", code=1).stderr
    shell("echo nonsense >home/partitions.sqlite")
    assert "cannot use the partitions" in shell("podrun run true").stderr


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("partition create a --size 1", 1, "called a already"),
        ("partition create 'a b' --size 1", 2, "letters, digits"),
        ("partition create b --size 0", 2, "from 1 to"),
        ("partition create b --size 1 --allocation far", 2, "take one of default"),
        ("partition show b", 2, "there is no partition b; take one of a"),
        ("partition allocation create pool", 2, "name them with -H"),
        ("run --partition b true", 2, "podrun partition create"),
        ("run --partition a -H localhost true", 2, "cannot be used with"),
    ],
)
def test_bad_input_gets_one_line(line, code, words, shell):
    shell("podrun partition create a --size 1")
    (message,) = shell(f"podrun {line}", code=code).stderr.splitlines()
    assert words in message


def test_vipu_works_on_the_same_store(gpus, shell):
    shell(
        "podrun partition allocation create pool -H localhost; podrun partition create a --size 1"
    )
    shell("vipu create partition pod2 --size 2 --allocation pool --reconfigurable")
    names = shell("vipu list partitions | grep ACTIVE | cut -d'|' -f3").stdout
    assert names.split() == ["a", "pod2"]
    assert (listed(shell)["pod2"]["allocation"], listed(shell)["pod2"]["size"]) == ("pool", 2)
    assert shell("vipu list allocations | cut -d'|' -f1").stdout.split()[1:] == ["default", "pool"]
    assert "GPU-aa11-1" in shell("vipu get partition pod2").stdout
    assert "remove that first" in shell("podrun partition allocation remove pool", code=1).stderr
    shell("vipu reset partition pod2; vipu --api-host localhost remove partition pod2")
    assert shell("vipu get partition pod2", code=2).stderr.startswith("vipu: error: there is no")
    version, host = shell("VIPU_CLI_API_HOST=localhost vipu --server-version").stdout.splitlines()
    assert (version.split()[0], host) == ("version:", "host: localhost:8090")
