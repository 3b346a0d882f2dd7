"""`--audit`, with a bit that `programs/flipping.py` flips."""

import json
import os
import re
import socket
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
RUN, BARE = "podrun run --no-tags", f"{PROGRAMS}/audited.py"
HOST = re.escape(socket.gethostname())
pytestmark = pytest.mark.usefixtures("own_home")


def flipping(instance, step, when):
    return f"python {PROGRAMS}/flipping.py {instance} {step} {when}"


def cause(done):
    return done.stderr.splitlines()[-1].removeprefix("podrun: error: ")


def blame(instance, step, device=r"cores? \S+"):
    place = rf"instance {instance}, on {device} of host {HOST},"
    return rf"{place} computed micro-batch \d+ of step {step} of epoch 0 wrongly"


@pytest.fixture(scope="module")
def unaudited(shell):
    return json.loads(shell(f"{RUN} -n 3 python {BARE}").stdout)


def test_that_share_is_computed_again_by_all_and_other_steps_make_no_call(shell, unaudited):
    audited = json.loads(shell(f"{RUN} -n 3 --audit 0.1 python {BARE}").stdout)
    assert audited["weights"] == unaudited["weights"]
    assert unaudited["again"] == [[], [], []]
    assert [len(own) for own in audited["again"]] == [100 * 2 // 10] * 3
    assert [{*own} for own in audited["again"]] == [{2, 3, 4, 5}, {0, 1, 4, 5}, {0, 1, 2, 3}]
    pairs = zip(audited["calls"], unaudited["calls"], strict=True)
    assert sum(one != other for one, other in pairs) == 20


@pytest.mark.parametrize("when", ["first", "again"])
@pytest.mark.parametrize(("count", "instance"), [(2, 0), (2, 1), (3, 1)])
def test_the_instance_that_flips_a_bit_is_named(count, instance, when, shell):
    done = shell(f"{RUN} -n {count} --audit 1 {flipping(instance, 3, when)} {BARE}", code=1)
    assert re.fullmatch(f"{blame(instance, 3)}, so that device is faulty", cause(done))


def test_a_restart_goes_on_without_the_gpu(shell, gpus, unaudited):
    program = f"{flipping(1, 3, 'first')} {BARE}"
    done = shell(f"{RUN} -n 4 --audit 1 --restarts 1 {program}")
    assert re.search(blame(1, 3, r"GPU 1 \(GPU-\S+\)"), done.stderr)
    result = json.loads(done.stdout)
    assert (result["gpus"], len(result["again"])) == ("0,2,3", 3)
    assert result["weights"] == unaudited["weights"]
    assert json.loads(shell(f"{RUN} -n 4 {program}").stdout)["weights"] != unaudited["weights"]


def test_a_host_without_a_sound_core_is_not_used_again(shell):
    start = f"taskset -c {min(os.sched_getaffinity(0))} {RUN} -n 2 --audit 1 --restarts 1"
    done = shell(f"{start} {flipping(1, 3, 'first')} {BARE}", code=2)
    assert re.match(rf"no device is left without the faulty core \d+ of host {HOST}", cause(done))


def test_a_device_that_errs_every_time_is_outvoted(shell):
    done = shell(f"{RUN} -n 3 --audit 1 {flipping(2, 3, 'always')} {BARE}", code=1)
    assert re.match(f"{blame(2, 3)}, and erred again when the step was repeated", cause(done))


@pytest.mark.parametrize(
    ("count", "program", "message"),
    [
        (2, f"python {BARE} unseeded", "the program does not repeat: micro-batch 0 of step 0"),
        (3, f"python {BARE} unseeded", "the program does not repeat: micro-batch 0 of step 0"),
        (3, f"python {BARE} by_instance", "the program does not repeat: .* on the instance"),
        (2, f"{flipping(1, 0, 'always')} {BARE}", ".* needs three instances to tell which"),
    ],
    ids=["unseeded on two", "unseeded on three", "by instance", "always on two"],
)
def test_where_no_device_is_to_blame_there_is_no_restart(count, program, message, shell):
    done = shell(f"{RUN} -n {count} --audit 0.01 --restarts 1 {program}", code=1)
    assert re.match(message, cause(done))
    assert "restart" not in done.stderr


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        *((f"run --audit {text} true", 2, "up to 1") for text in ("0", "-1", "1.5", "nan", "1%")),
        ("run -n 1 --audit 0.5 true", 2, "the job has only one"),
        ("run -n 2 --audit 0.5 true", 1, "--audit had no effect"),
    ],
)
def test_the_option_is_never_dropped(line, code, message, shell):
    assert message in cause(shell(f"podrun {line}", code))


def test_a_rust_program_refuses_it(shell):
    assert "--audit cannot make a Rust program" in shell("PODRUN_AUDIT=1 podrun demo", 1).stderr


def test_pytorch_saves_the_repeated_step_and_ends_with_the_unbroken_hash(shell):
    """`in_job/test_audit.py` has the control."""
    program, flipped = f"{PROGRAMS}/resumable.py", flipping(1, 1, "first")
    done = shell(f"{RUN} -n 2 --audit 1 --restarts 1 {flipped} {program} audited stream")
    assert done.stdout == shell(f"python {program} unbroken stream").stdout
    assert re.search(f"{blame(1, 1)}.* and is saved; restart 1", done.stderr)
    assert "resuming after step 2" in done.stderr


@pytest.mark.long
def test_the_audits_go_on_through_a_recovery_in_place(shell):
    program = f"{PROGRAMS}/resumable.py"
    done = shell(f"{RUN} -n 3 --audit 1 --restarts 1 python {program} audited indexed SIGKILL 3")
    assert "restart 1 of 1, in place" in done.stderr
    assert done.stdout == shell(f"python {program} unbroken indexed").stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("-n 3", ""),
        ("-n 2 -r 5", "--over-gloo"),
        ("-n 2 --shard optimizer --transport tcp", ""),
        ("-n 3 --shard gradients", ""),
        ("-n 3 --shard weights", ""),
    ],
)
def test_no_scenario_is_accused_or_changes_a_bit(layout, options, shell):
    listing = "from scenarios import SCENARIOS; print(*SCENARIOS)"
    names = shell(f"cd {PROGRAMS}; python -c '{listing}'").stdout.split()
    chosen = " ".join(one for one in names if not re.search("own_loop|plain|workers", one))
    program = f"python {PROGRAMS}/scenarios.py {chosen}"
    audited = shell(f"{RUN} {layout} --audit 0.7 {program} {options} | grep '^{{'").stdout
    assert audited == shell(program).stdout


@pytest.mark.long
@pytest.mark.parametrize(
    ("framework", "names", "options"),
    [
        ("trainer", "lora sft", ""),
        ("trainer", "causal", "--shard weights"),
        ("lightning", "classifier collecting", ""),
    ],
)
def test_a_trainer_ends_with_the_unbroken_hash(framework, names, options, shell):
    def results(start, names):
        done = shell(f"{start} {PROGRAMS}/with_{framework}.py {names}")
        lines = re.findall(r"(?m)^result (.*)", done.stdout)
        return [*dict(map(json.loads, lines)).values()], done.stderr

    exact = f"{RUN} -n 2 --exact --global-batch-size 20 {options}"
    unbroken, _ = results("FORM=named python", f"unbroken {names}")
    flipped = flipping(1, 1, "first")
    audited, stderr = results(f"{exact} --audit 1 --restarts 1 {flipped}", f"resumable {names}")
    assert audited == unbroken
    assert re.search(f"{blame(1, 1)}.* and is saved; restart 1", stderr)
    assert results(f"{exact} {flipped}", "unbroken")[0] != unbroken[:1]


@pytest.mark.long
def test_a_script_for_accelerate_is_refused(shell):
    done = shell(f"{RUN} -n 2 --exact --audit 1 python {PROGRAMS}/with_accelerate.py plain", code=1)
    assert "--audit cannot make a script for Accelerate compute" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("back_end", "name"), [("", "jax"), ("jax", "keras"), ("tensorflow", "keras")]
)
def test_jax_and_keras_end_with_the_unbroken_hash(back_end, name, shell, monkeypatch):
    def last_two(options, folder):
        """The program trains each scenario without checkpoints, and then with them."""
        flipped = f"{flipping(1, 62, 'first')} {PROGRAMS}/{name}_scenarios.py {folder}"
        done = shell(f"{RUN} -n 2 {options} {flipped}")
        return *done.stdout.splitlines()[-2:], done.stderr

    monkeypatch.setenv("KERAS_BACKEND", back_end)
    unbroken, control, _ = last_two("", "control")
    *audited, stderr = last_two("--audit 1 --restarts 1", "audited")
    assert audited == [unbroken, unbroken]
    assert control != unbroken
    assert re.search("instance 1, on core.* and is saved; restart 1", stderr)


@pytest.mark.long
def test_verify_audits_the_layouts_that_have_several_instances(shell):
    done = shell(f"podrun verify --audit 1 --steps 2 python {PROGRAMS}/scenarios.py images")
    assert done.stdout.startswith("same: 2 steps")
