"""`podrun profile`, and PyTorch's own profiler."""

import json
import re
from collections import defaultdict
from pathlib import Path

STOPS = """
    import time, numpy, podrun
    job = podrun.init()
    print("joined", flush=True)
    while True:
        job.all_reduce(numpy.ones(5, "float32"))
        time.sleep(0.05 * job.instance)
"""
PROFILED = """
    import sys, torch, podrun.torch
    from torch.profiler import _ExperimentalConfig, profile, record_function

    def loss(model, samples):
        with record_function("mine"):
            return model(samples).sum(), len(samples)

    def count(profiler):
        return sum(one.count for one in profiler.key_averages() if one.key == "mine")

    model = torch.nn.Linear(2, 1)
    (batch,) = podrun.torch.Loader(torch.ones(8, 2), global_batch_size=8, micro_batch_size=2)
    with profile() as early:
        replicas = podrun.torch.Replicas(model)
        replicas.backward(loss, batch)
    print(count(early) >= 4, flush=True)
    print("from here on", file=sys.stderr)
    for options in None, _ExperimentalConfig(verbose=True):
        with profile(experimental_config=options) as late:
            replicas.backward(loss, batch)
        threads = {one.thread for one in late.events() if one.name == "mine"}
        print(count(late), len(threads))
"""


def rows(path):
    """Returns the spans by process and row, and checks that those of one row do not overlap."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    names = {
        (one["pid"], one["tid"]): one["args"]["name"]
        for one in events
        if one["name"] in ("process_name", "thread_name")
    }
    found, ends = defaultdict(list), defaultdict(float)
    for one in (one for one in events if one["ph"] == "X"):
        assert one["ts"] >= ends[one["tid"]] - 0.001
        ends[one["tid"]] = one["ts"] + one["dur"]
        found[names[one["pid"], 0].split(" on ")[0], names[one["pid"], one["tid"]]].append(one)
    return found


def names_in(spans):
    return [one["name"] for one in spans]


def test_a_trace_has_the_same_steps_of_all_instances(own_home, shell, background, tmp_path):
    job = background("sh -c 'echo up; exec podrun demo -n 2 --epochs 100000'")
    while not re.search('"step": [1-9]', shell("podrun status --json last || true").stdout):
        assert job.poll() is None
    for count in 3, 5:
        shell(f"podrun profile last --steps {count} -o {tmp_path}/trace.json")
        found = rows(tmp_path / "trace.json")
        steps = names_in(found["instance 0", "steps"])
        first = int(steps[0].split()[1])
        assert steps == [f"step {first + more}" for more in range(count)]
        assert names_in(found["instance 1", "steps"]) == steps
    for instance in "instance 0", "instance 1":
        assert names_in(found[instance, "phases"]).count("compute") == 5
        assert sum("gradient step" in name for name in names_in(found[instance, "calls"])) >= 5
    assert any(track == "sums on the host" for _, track in found)
    (tmp_path / "config.json").write_text("{}")
    refused = shell(f"podrun profile -o {tmp_path}/config.json", code=2)
    assert ("is no trace" in refused.stderr, (tmp_path / "config.json").read_text()) == (True, "{}")
    shell("podrun stop last")
    assert "has ended" in shell("podrun profile", code=2).stderr


def test_a_job_without_steps_shows_its_calls_and_waits(own_home, shell, script, background):
    job = background(f"podrun run -n 2 python {script(STOPS)}")
    assert "joined" in job.stdout.readline()
    done = shell("podrun profile --timeout 1s >name; cat $(cat name) >trace.json; pwd")
    assert "has 0 of 3 whole steps, since the job made no more within --timeout" in done.stderr
    found = rows(Path(done.stdout.strip(), "trace.json"))
    assert set(names_in(found["instance 1", "calls"])) == {"all_reduce(5 x f32, sum)"}
    waited = [sum(one["dur"] for one in found[f"instance {at}", "waits"]) for at in (0, 1)]
    assert waited[0] > waited[1]


def test_a_hang_shows_who_waits_and_an_end_is_named(own_home, shell, script, background):
    program = script("""
        import os, time, podrun
        (job := podrun.init()).barrier()
        print("joined", flush=True)
        while job.instance and not os.path.exists("go"):
            time.sleep(0.01)
        job.barrier()
        time.sleep(2)
    """)
    background(f"podrun run -n 2 python {program}")
    shell("podrun profile --timeout 1s -o trace.json")
    assert [one for one, track in rows("trace.json") if track == "waits"] == ["instance 0"]
    # The second recording replaces the first, whose end so shows that it has begun.
    ended = shell(
        "p='podrun profile --timeout 1h'; ($p || touch go) & ($p || touch go) & wait"
    ).stderr
    assert ("has taken its place" in ended, "has ended; see" in ended) == (True, True)


def test_a_program_without_the_library_is_told_so(own_home, shell, background):
    background("podrun run sh -c 'echo up; sleep 100'")
    assert "use `torch.profiler`" in shell("podrun profile", code=1).stderr


def test_pytorchs_profiler_sees_all_replicas(shell, script):
    done = shell(f"podrun run --no-tags -n 1 -r 2 python {script(PROFILED)}")
    assert done.stdout == "True\n4 2\n4 2\n"
    assert "run in turn" in done.stderr.split("from here on")[0]
