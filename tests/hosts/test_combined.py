"""One job on each engine has them all: --exact, --shard, --restarts, resize, profile."""

import json
import re

import pytest
from cluster import ROOT, eventually
from support import await_no_process, on_one_machine

PROGRAMS = ROOT / "tests/programs"
EXACT = "--exact --global-batch-size 20"
LONG = pytest.mark.long


def result(output):
    (found,) = set(re.findall(r"(?m)result (\[.*)", output))
    return found


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def of(framework, options=EXACT):
        line = f"podrun run {options} python {PROGRAMS}/with_{framework}.py longer"
        return result(on_one_machine(f"cd {tmp_path_factory.mktemp('unbroken')}; {line}"))

    assert of("trainer") != of("trainer", "--exact --global-batch-size 12")
    return of


def train(user, start, resize, framework="trainer", before=""):
    """A resize comes after step 3, and a death in step 6. A profile is taken from step 9 on."""
    user.run("rm -rf ./*")
    program = f"python {PROGRAMS}/paced.py 3,9 {PROGRAMS}/with_{framework}.py longer"
    options = f"{EXACT} --shard weights --restarts 1 -x DEATHS=step:6:1 -x PAUSE=0.3"
    job = user.start(f"exec {start} --no-tags {options} {before} {program}")

    def reach(step):
        eventually(lambda: user.path(f"at-{step}").exists() or not job.running(), secs=300)
        assert job.running(), job.stderr

    reach(3)
    assert "-n 3 -r 3" in user.run(f"podrun resize last {resize}").stdout
    reach(9)
    user.write("go", "")
    user.run("podrun profile --steps 2 -o trace.json")
    events = json.loads(user.path("trace.json").read_text())["traceEvents"]
    for track in "steps", "sent", "received":
        assert len({one["pid"] for one in events if one.get("cat") == track}) == 3
    output = job.finish().stdout
    record = json.loads(user.run("podrun status --json last").stdout)
    assert (record["restarts"], len(record["resizes"])) == (1, 1)
    return result(output)


@pytest.mark.parametrize("framework", ["trainer", pytest.param("lightning", marks=LONG)])
def test_over_ssh(framework, make_cluster, unbroken):
    cluster = make_cluster(3, shared_home=True)
    found = train(cluster.login, "podrun run -H node0,node1", "-H node[0-2]", framework)
    assert found == unbroken(framework)
    await_no_process(*cluster.everyone)


@LONG
def test_under_slurm(slurm, unbroken):
    start = "salloc --quiet -N3 podrun run -H node0,node1"
    assert train(slurm.login, start, "-H node[0-2]") == unbroken("trainer")


@LONG
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_on_kubernetes(framework, control_plane, unbroken):
    template = f"--pod-template {ROOT}/examples/kubernetes/pod.yaml"
    start = f"podrun run --engine kubernetes --image trainer {template} --num-hosts 2"
    found = train(control_plane.user, start, "--num-hosts 3", framework, "env --chdir=/checkpoints")
    assert found == unbroken(framework)
    eventually(lambda: not control_plane.objects(), secs=90)
