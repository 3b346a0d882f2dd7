"""Where a step's time goes, as `podrun status` shows it."""

import json

import pytest

# Each part sleeps for its own time, so that a part which took another's would show.
PROGRAM = """
    import sys, time, torch, podrun, podrun.torch
    job = podrun.init()
    time.sleep(1)

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 2 * int(sys.argv[2])

        def __getitem__(self, index):
            time.sleep(0.02 + 0.08 * job.instance)
            return torch.ones(2)

    def loss(model, samples):
        time.sleep(0.04)
        return model(samples).sum(), 1

    model = torch.nn.Linear(2, 1)
    replicas = podrun.torch.Replicas(model)
    loader = podrun.torch.Loader(Slow(), global_batch_size=2, micro_batch_size=1)
    with podrun.Checkpoints(sys.argv[1], {"model": model, "loader": loader}, every=5) as saved:
        for batch in loader:
            replicas.backward(loss, batch)
            time.sleep(0.06)
            saved.after_step()
            time.sleep(0.01)
            print("step", saved.step, flush=True)
"""


def test_an_ended_job_has_each_part_its_straggler_and_its_checkpoint(own_home, shell, script):
    shell(f"podrun run --name parts -n 2 python {script(PROGRAM)} saved 21")
    record = json.loads(shell("podrun status --json parts").stdout)
    fast, slow = record["instances"]
    # A busy machine can only add to these.
    least = {"data": 0.02 * 20, "compute": 0.04 * 21, "optimizer": 0.06 * 21, "other": 0.01 * 21}
    assert {part for part, secs in least.items() if fast[f"{part}_secs"] < secs} == set()
    assert (slow["data_secs"] >= 2, fast["waiting_secs"] > slow["waiting_secs"]) == (True, True)
    assert (fast["saving_secs"] > 0, record["start_up_secs"] > 1) == (True, True)
    parts = [secs for name, secs in fast.items() if name.endswith("_secs") and name != "cpu_secs"]
    assert record["start_up_secs"] + sum(parts) < record["ending"]["secs"] + 1
    assert record["checkpoint"].endswith("saved/step-000000021")
    text = shell("podrun status parts").stdout
    assert "start-up" in text
    assert "% of the time" in text.splitlines()[-1]
    assert shell("podrun logs parts --instance 1 --tail 2").stdout == "[1] step 20\n[1] step 21\n"
    time, line = shell("podrun logs parts -t --instance 0 --tail 1").stdout.split(" ", 1)
    assert (record["started"][:19] < time[:19] <= record["ending"]["ended"][:19], line) == (
        True,
        "[0] step 21\n",
    )


@pytest.mark.long
def test_a_straggler_is_named_while_the_job_runs(own_home, shell, script, background):
    job = background(f"podrun run -n 2 python {script(PROGRAM)} saved 100000")
    note = next(line for line in job.stderr if "straggler" in line)
    assert note.startswith("podrun: note: lately, instance 1 is the straggler")
    assert "for its data" in note
    live = json.loads(shell("podrun status --json last").stdout)
    assert len(live["timeline"]) >= 3
    assert [one["instance"] for one in live["live"]["times"]] == [0, 1]
    assert "% of the time" in shell("podrun status last").stdout
    assert "the same over time" in shell("podrun report >/dev/null; cat report.html").stdout
