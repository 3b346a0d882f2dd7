"""`--shard` from the command line: faults, limits of memory, and what it refuses.

`CHAOS_ROUNDS` sets the rounds of the chaos test. A round's number is its seed.
"""

import os
import random
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).resolve().parent / "programs"
STEPS = 60
LONG = pytest.mark.long
pytestmark = pytest.mark.usefixtures("own_home")


def line(dice, disks):
    level = dice.choice(["optimizer", "gradients", "weights"])
    limits = "--stall-timeout 8 --grace 20"
    start = f"podrun run --no-tags -n {dice.randint(disks, 4)} --shard {level} {limits}"
    return (
        f"env COPY_EVERY={dice.randrange(3)} {start} python {PROGRAMS}/sharded.py {STEPS} {disks}"
    )


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@LONG
def test_chaos_with_new_instances_and_a_new_level_at_each_resume(shell, background):
    def alone(seed):
        shell("rm -rf disk0")
        return shell(f"python {PROGRAMS}/sharded.py {STEPS} 1 {seed}").stdout.split()[-1]

    unbroken, num_broken = alone(0), 0
    assert alone(1) != unbroken
    for seed in range(1, 1 + int(os.environ.get("CHAOS_ROUNDS", 1))):
        dice, disks = random.Random(seed), 1 + seed % 2
        shell("rm -rf disk?")
        for _ in range(3):
            job = background(line(dice, disks))
            pids = [*map(int, job.first_line.split())]
            time.sleep(dice.random() * 0.5)
            victim = dice.choice([*pids, job.pid])
            faults = [signal.SIGKILL, signal.SIGTERM] + [signal.SIGSTOP] * (victim != job.pid)
            with suppress(ProcessLookupError):
                os.kill(victim, dice.choice(faults))
            printed, errors = job.communicate(timeout=300)
            deadline = time.monotonic() + 60
            while any(map(is_alive, pids)):
                assert time.monotonic() < deadline, f"an orphan in round {seed}"
                time.sleep(0.05)
            assert job.returncode < 0 or errors.count("podrun: error:") == bool(job.returncode)
            assert "damaged" not in errors, errors
            assert "CheckpointError" not in errors, errors
            assert printed.split() in ([unbroken], []), (seed, errors)
            num_broken += job.returncode != 0
        last = shell(line(dice, disks))
        assert last.stdout.split()[-1] == unbroken, seed
        assert "damaged" not in last.stderr
    assert num_broken
    print(f"{num_broken} starts were broken off")


@pytest.mark.parametrize(
    ("level", "disks", "every", "deaths", "outcome"),
    [
        ("weights", 2, 1, "update:5:0", "have saved step 5"),
        pytest.param("optimizer", 1, 3, "update:5:2:raise", "have saved step 3", marks=LONG),
        pytest.param("gradients", 1, 5, "update:8:1", "have saved step 7", marks=LONG),
        pytest.param("gradients", 3, 1, "update:5:1", "have saved step 5", marks=LONG),
        pytest.param("optimizer", 1, 1, "update:5:1,update:5:2", "are both gone", marks=LONG),
    ],
)
def test_survivors_save_a_peers_copy(level, disks, every, deaths, outcome, shell):
    program = f"python {PROGRAMS}/sharded.py 12"
    start = f"podrun run --no-tags -n 3 --shard {level} {program} {disks}"
    code = 1 if deaths.endswith("raise") else 137
    assert outcome in shell(f"COPY_EVERY={every} DEATHS={deaths} {start}", code=code).stderr
    resumed = shell(start).stdout.split()[-1]
    assert resumed == shell(f"cd $(mktemp -d -p .); {program} 1").stdout.split()[-1]


def test_a_lack_of_memory_names_the_level_that_fits(shell, script):
    program = script("""
        import torch, podrun.torch

        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))
        replicas, optimizer = podrun.torch.Replicas(model), torch.optim.Adam(model.parameters())
        sizes = {"global_batch_size": 2, "micro_batch_size": 1}
        for batch in podrun.torch.Loader(torch.ones(4, 1024), **sizes):
            optimizer.zero_grad()
            replicas.backward(lambda model, rows: (model(rows).sum(), len(rows)), batch)
            optimizer.step()
    """)
    run = "podrun run -n 2 --memory-limit 1250MiB"
    failed = shell(f"{run} python {program}", code=137).stderr
    assert re.search(r"each instance needs about 1\.\d GiB for the model, with Adam", failed)
    (level,) = re.findall(r"ran out of memory.*would fit with --shard (\w+), in", failed)
    assert "needs about" in shell(f"{run} --shard {level} python {program}").stderr


@pytest.mark.long
def test_an_evaluation_that_runs_out_of_memory_is_not_told_to_shard(shell, script):
    program = script("""
        import torch, podrun.torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(68)))
        replicas = podrun.torch.Replicas(model)
        for batch in podrun.torch.Loader(torch.ones(1), global_batch_size=1, micro_batch_size=1):
            replicas.evaluate(lambda model, rows: (torch.ones(1 << 30).sum(), 1), batch)
    """)
    failed = shell(f"podrun run -n 1 --memory-limit 2GiB python {program}", code=137).stderr
    assert failed.endswith("the model takes only 272 MiB, so take smaller micro-batches\n")


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("python -c 'import podrun.jax; podrun.jax.value_and_grad(max)'", "a model of JAX; drop"),
        ("python -c 'import podrun.keras; podrun.keras.distribute(0)'", "a model of Keras; drop"),
        ("podrun internal demo", "a Rust program's state; drop it"),
        ("true", "--shard had no effect"),
    ],
    ids=["JAX", "Keras", "Rust", "no model"],
)
def test_what_cannot_be_sharded_is_an_error(program, message, shell):
    done = shell(f"KERAS_BACKEND=jax podrun run --shard weights {program}", code=1)
    assert message in done.stderr


def test_one_instance_may_read_the_model_after_the_others_have_dropped_it_and_ended(shell, script):
    program = script("""
        import time, torch, podrun.torch

        def main():
            torch.manual_seed(0)
            podrun.torch.Replicas(model := torch.nn.Linear(200, 200))
            if podrun.init().instance == 0:
                time.sleep(0.5)
                print(podrun.torch.weights_hash(model))

        main()
    """)
    sharded = shell(f"podrun run --no-tags -n 2 --shard weights python {program}").stdout
    assert sharded == shell(f"python {program}").stdout


def test_an_instance_that_ends_early_is_the_cause_and_no_hang(shell, script):
    program = script("""
        import sys, torch, podrun.torch

        replicas = podrun.torch.Replicas(torch.nn.Linear(200, 200))
        sizes = {"global_batch_size": 3, "micro_batch_size": 1}
        for batch in podrun.torch.Loader(torch.ones(9, 200), **sizes):
            replicas.backward(lambda model, rows: (model(rows).sum(), len(rows)), batch)
            if podrun.init().instance == 1:
                sys.exit(3)
    """)
    done = shell(f"podrun run -n 3 --shard weights python {program}", code=3)
    assert "podrun: error: instance 1 " in done.stderr.splitlines()[-1]
