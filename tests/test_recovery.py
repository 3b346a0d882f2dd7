"""After a death the survivors save, or train on until a replacement has joined."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
PROGRAM = f"python {PROGRAMS}/recovering.py"
RUN = "podrun run --stall-timeout 120"
LONG = pytest.mark.long
pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture
def unbroken(shell):
    return lambda line: shell(f"cd $(mktemp -d -p .); {line}").stdout


def recoveries(shell):
    return json.loads(shell("podrun status last --json").stdout)["recoveries"]


def steps_by_process(stderr, instance):
    return Counter(re.findall(rf"(?m)^\[{instance}\] step \d+ in process (\d+)", stderr))


def test_survivors_keep_their_processes_and_the_bits(shell, unbroken):
    deaths = "DEATHS=backward:1:1,evaluation:9:0"
    done = shell(f"EPOCHS=5 {deaths} {RUN} -n 3 -r 4 --restarts 2 {PROGRAM}")
    assert done.stdout == "[0] " + unbroken(f"EPOCHS=5 {PROGRAM}")
    assert done.stdout != "[0] " + unbroken(f"EPOCHS=5 {PROGRAM} draws")
    assert [*steps_by_process(done.stderr, 2).values()] == [15]
    assert len(steps_by_process(done.stderr, 0)) == len(steps_by_process(done.stderr, 1)) == 2
    found = recoveries(shell)
    assert [(one["step"], one["is_in_place"]) for one in found] == [(1, True), (9, True)]
    assert all(one["secs"] > 0 and one["secs_to_join"] > 0 for one in found)
    assert re.search(r"\nin place +9 +0 .*instance 0 on", shell("podrun status last").stdout)


@LONG
@pytest.mark.parametrize(
    ("options", "deaths"),
    [
        ("-n 2", "update:4:0,update:9:1"),
        ("-n 4", "backward:2:1,backward:2:3"),
        ("-n 3", "backward:2:1,backward:3:2"),
        ("-n 3", "backward:2:1,start:1:1"),
        ("-n 3 --transport tcp", "update:2:1,backward:9:0"),
    ],
)
def test_two_deaths_in_place(options, deaths, shell, unbroken):
    done = shell(f"EPOCHS=5 DEATHS={deaths} {RUN} --no-tags {options} --restarts 2 {PROGRAM}")
    assert done.stdout == unbroken(f"EPOCHS=5 {PROGRAM}")
    assert all(one["is_in_place"] for one in recoveries(shell))


@LONG
def test_the_code_for_gpus_makes_a_new_communicator(shell, unbroken):
    line = f"EPOCHS=5 DEATHS=update:4:1 {RUN} --no-tags -n 3 --restarts 1 {PROGRAM} nccl"
    assert shell(line).stdout == unbroken(f"EPOCHS=5 {PROGRAM}")
    assert [one["is_in_place"] for one in recoveries(shell)] == [True]


@LONG
def test_a_loop_that_counts_steps_keeps_its_draws_and_its_teacher(shell, unbroken):
    program = f"python {PROGRAMS}/counted_steps.py"
    deaths = "DEATHS=update:2:0,update:11:1:raise"
    failed = shell(f"{deaths} {RUN} -n 2 --restarts 1 {program}", code=1).stderr
    assert "what instance 0 does alone" in failed
    assert "the other instances have saved step 12" in failed
    resumed = shell(program)
    assert "warning" not in resumed.stderr
    assert resumed.stdout == unbroken(program) != unbroken(f"{program} 1")


@LONG
def test_survivors_save_after_a_death_that_a_pipe_hides(shell, unbroken):
    failed = shell(f"DEATHS=update:4:1 {RUN} -n 2 sh -c '{PROGRAM} | cat'", code=1).stderr
    assert "the other instances have saved step 5" in failed
    assert re.search("error: instance 1 on host .* exited with code 0 too early", failed)
    assert shell(PROGRAM).stdout == unbroken(PROGRAM)


@LONG
def test_without_restarts_the_step_before_an_exception_is_saved(shell, unbroken):
    failed = shell(f"DEATHS=backward:4:0:raise {RUN} -n 2 {PROGRAM} own_loop", code=1).stderr
    assert "podrun: the other instances have saved step 4\n" in failed
    assert re.search("error: instance 0 on host .* exited with code 1\n$", failed)
    resumed = shell(f"{PROGRAM} own_loop")
    assert "resuming after step 4" in resumed.stderr
    assert resumed.stdout == unbroken(f"{PROGRAM} own_loop")


@LONG
@pytest.mark.parametrize(
    ("variant", "death", "outcome", "obstacle"),
    [
        ("", "backward:3:1:raise", "saved step 3", "might fail in the same way"),
        ("", "evaluation:3:0:raise", "saved step 3", "might fail in the same way"),
        ("", "update:8:1", "saved step 9", "ended before the replacement had joined"),
        ("draws", "backward:4:1:raise", "saved step 5", "might fail in the same way"),
        ("best", "evaluation:3:0", "saved step 3", "several checkpoint directories"),
        ("stream", "backward:4:0", "saved step 4", "a stream cannot"),
        ("collective", "backward:4:0", "saved step 4", "collective calls of its own"),
        ("counts", "backward:4:1", "not saved: each instance has its own", r"own\['count'\]"),
    ],
)
def test_where_it_cannot_go_on_in_place(variant, death, outcome, obstacle, shell, unbroken):
    done = shell(f"DEATHS={death} {RUN} --no-tags -n 2 --restarts 1 {PROGRAM} {variant}")
    assert f"podrun: the other instances have {outcome}" in done.stderr
    assert re.search(f"podrun: no restart in place: .*{obstacle}", done.stderr)
    assert done.stdout == unbroken(f"{PROGRAM} {variant}")


@LONG
def test_a_step_that_a_death_has_left_half_done_is_not_saved(shell, unbroken):
    """The survivor learns of it in the program's own call, after the optimizer's step."""
    failed = shell(f"DEATHS=update:4:1 {RUN} -n 2 {PROGRAM} collective", code=137).stderr
    assert "have saved" not in failed
    assert not [*Path("saved").glob("step-*")]


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param("FRAMEWORK=jax", marks=LONG),
        pytest.param("FRAMEWORK=keras KERAS_BACKEND=jax", marks=LONG),
        pytest.param("FRAMEWORK=keras KERAS_BACKEND=tensorflow", marks=LONG),
    ],
)
def test_jax_and_keras_lose_no_step(variables, shell, unbroken):
    program = f"python {PROGRAMS}/recovering_xla.py"
    done = shell(f"{variables} DEATHS=step:4:0 {RUN} --no-tags -n 2 --restarts 1 {program}")
    assert re.search("the other instances have saved step [45]\n", done.stderr)
    assert done.stdout == unbroken(f"{variables} {program}")
