"""`--exact`, and the classes that a script can name in its place."""

import json
import re
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
EXACT = "podrun run --no-tags --exact --global-batch-size 20"
SCENARIOS = {
    "trainer": "causal masked classifier generation lora stream sft dpo experts with_variables "
    "stopped_by_one prompt_encoder own_mean counted_predictions",
    "lightning": "classifier collecting tables with_variables early_stopping plateau_resumes "
    "stream under_other_names flushed in_pandas searched carrying in_any_container "
    "by_indirect_sums from_the_first_batch with_a_lazy_mask highest_by_class",
    "accelerate": "with_accumulate plain mean_of_batches own_sums carried_values "
    "sums_beside_a_gather short_last_step stream padded triggered values_of_steps "
    "whole_containers gathered_into_meters cached_by_shape",
}
ALONE = {
    "trainer": "counting_collator with_drop_last",
    "lightning": "from_an_epochs_last_step from_a_validation with_own_sampler averaged "
    "in_log_folders with_new_loaders from_every_checkpoint swapped",
    "accelerate": "skipped_epoch resumed_by_hand names_of_checkpoints with_own_sampler numbered_on",
}
REFUSALS = {
    "trainer": {
        "gather": "calls `accelerator.gather` inside a micro-batch",
        "iterator": "takes an item from `refused_iterator.weights`",
        "lost_weights": "has no transformer.wpe.weight",
    },
    "lightning": {
        "strategy": "deepspeed_stage_2 exact",
        "average": "`self.num_trained` from its",
        "average_in_place": "`self.centre` from its",
        "comparison": "`self.worst` from its",
        "window": "`self.recent` from its",
        "lost_hook": "had registered the hook `refused_lost_hook.",
        "flush": "empties `self.seen` once that is long enough",
        "freezing": "freezes or unfreezes a parameter",
        "hidden_state": "`self.state` from its",
        "combined": "share out a CombinedLoader",
    },
    "accelerate": {
        "gather": "gathers from other processes",
        "counter": "`steps` counts the turns",
        "bound": "`itertools.islice(loader, 10)` counts the turns",
        "sums_by_key": "keeps in `totals[key]` what podrun cannot join",
        "previous": "keeps data in `previous` for a later micro-batch",
        "bank": "keeps data in `bank` for a later micro-batch",
        "rate_beside_loss": "keeps a gradient, a rate or a weight in `rows`",
        "hook": "changes `means` in every turn",
        "own_collective": "combines `seen` over the instances",
        "cells": "keeps in `totals[1]` what podrun cannot join",
        "sum_from_default": "keeps in `totals['rows']` what podrun cannot join",
        "deletion": "keeps in `unseen` what podrun cannot join",
        "first_loss": "keeps data in `first` for a later micro-batch",
        "first_batch": "sets `centre` from each instance's first micro-batch",
        "count_in_a_layer": "changes `num_rows` in every turn",
        "skipped_evaluation": "`skip_first_batches` in an evaluation",
        "call": "changes `num_steps` in every turn",
        "without_source": "cannot read its source",
        "lowest": "sets `lowest` for some micro-batches only",
        "log": "`step` counts the turns",
        "average": "an average of the weights in every turn",
        "distant_average": "an average of the weights in every turn",
    },
}
REFUSALS_ON_THREE = {
    "lightning": {
        "refused_second_sum": "sums a value that is the same on all instances",
        "refused_drift": "the weights of instance 1 differ",
    }
}
LONG = pytest.mark.long
pytestmark = pytest.mark.usefixtures("own_home")


@pytest.fixture
def results(shell):
    """Runs scenarios, and checks that all instances have the same results."""

    def run(start, framework, scenarios, code=0):
        done = shell(f"{start} python {PROGRAMS}/with_{framework}.py {scenarios}", code)
        lines = {*re.findall(r"(?m)^result (.*)", done.stdout)}
        found = dict(map(json.loads, lines))
        assert len(found) == len(lines), lines
        return found | {"stderr": done.stderr}

    return run


@pytest.mark.parametrize("framework", SCENARIOS)
def test_a_script_has_the_same_bits_on_three_instances_and_alone(framework, results, shell):
    names = SCENARIOS[framework]
    on_three = f"STOP_AT=5 {EXACT} -n 3"
    errors = REFUSALS_ON_THREE.get(framework, {})
    first = " ".join(["schedule_by_processes", *errors])
    three = results(on_three, framework, f"{first} {names} resumable", code=138)
    for name, message in errors.items():
        assert message in three[name]
    assert "counts its calls" not in three["stderr"]
    status = shell("podrun status $(podrun status | awk 'NR == 2 { print $1 }')").stdout
    assert re.search(r"after step 5, which is saved.*metrics .*loss=", status, re.DOTALL), status
    assert three["schedule_by_processes"] == 2

    refusals = {"batch": "size of 3 does not divide the global batch of 20"} | REFUSALS[framework]
    more = f"other_seed like_one_process plain_resume unbroken resumed {ALONE[framework]}"
    refused = " ".join(f"refused_{name}" for name in refusals)
    alone = results("FORM=named", framework, f"{names} {more} {refused}")
    assert [three[name] for name in names.split()] == [alone[name] for name in names.split()]
    assert alone["resumed"] == alone["unbroken"]
    assert alone.get("from_an_epochs_last_step", alone["unbroken"]) == alone["unbroken"]
    assert [alone.get(name, True) for name in ("from_a_validation", "with_own_sampler")] == [
        True
    ] * 2
    assert alone["other_seed"] != alone["unbroken"]
    assert alone["plain_resume"] == 4
    assert ("collator counts its calls" in alone["stderr"]) == (framework == "trainer")
    assert ("collator adds to `num_read`" in alone["stderr"]) == (framework == "trainer")
    assert (".errors, which a checkpoint" in alone["stderr"]) == (framework == "lightning")
    assert alone["stderr"].count("which a checkpoint cannot hold") <= 1
    assert max(alone["like_one_process"]) < 1e-4
    for name, message in refusals.items():
        assert message in alone[f"refused_{name}"]


def test_a_script_that_saves_by_epochs_goes_on_from_a_signals_save(results):
    results("FORM=named", "accelerate", "by_epochs_stopped", code=138)
    found = results(f"{EXACT} -n 2", "accelerate", "by_epochs by_epochs_resumed refused_next_epoch")
    assert found["by_epochs_resumed"] == found["by_epochs"]
    assert "goes on after step 0 of epoch 2" in found["refused_next_epoch"]


def test_a_signals_save_is_the_last_checkpoint_of_lightnings_callback(results):
    results("FORM=named", "lightning", "last_after_a_signal", code=138)
    assert results("FORM=named", "lightning", "last_after_a_signal")["last_after_a_signal"] == [6]


@pytest.mark.parametrize(
    ("framework", "names"),
    [
        ("trainer", "classifier lora"),
        *(pytest.param(*one, marks=pytest.mark.long) for one in SCENARIOS.items()),
    ],
)
def test_a_sharded_script_has_the_same_bits_and_resumes_at_another_level(framework, names, results):
    start = f"STOP_AT=5 {EXACT} -n 3 --shard weights"
    sharded = results(start, framework, f"{names} resumable", code=138)
    resumed = results(f"{EXACT} -n 2 --shard optimizer", framework, "resumed")["resumed"]
    alone = results("FORM=named", framework, f"{names} unbroken other_seed")
    assert [sharded[name] for name in names.split()] == [alone[name] for name in names.split()]
    assert resumed == alone["unbroken"] != alone["other_seed"]


@pytest.mark.long
@pytest.mark.parametrize("framework", SCENARIOS)
def test_more_instances_than_micro_batches(framework, results):
    names = SCENARIOS[framework] + " compiled" * (framework == "trainer")
    many = results(f"PACKAGE=pytorch_lightning {EXACT} -n 6", framework, names)
    two = results(f"{EXACT} -n 2 -r 3 --transport tcp", framework, names)
    assert [many[name] for name in names.split()] == [two[name] for name in names.split()]


@pytest.mark.long
def test_without_the_option_the_bits_follow_the_layout(results):
    one, two = (
        results(f"podrun run --no-tags --output-from 0 -n {n}", "trainer", "causal") for n in (1, 2)
    )
    assert one["causal"] != two["causal"]


@pytest.mark.parametrize("framework", ["trainer", pytest.param("lightning", marks=LONG)])
def test_the_survivors_go_on_in_place(framework, results):
    deaths = "DEATHS=step:3:1,evaluation:0:0"
    found = results(f"{deaths} {EXACT} -n 2 --restarts 2", framework, "longer")
    assert re.findall(r"restart . of 2.*", found["stderr"]) == [
        f"restart {number} of 2, in place" for number in (1, 2)
    ]
    alone = results("FORM=named", framework, "longer other_seed")
    assert found["longer"] == alone["longer"] != alone["other_seed"]


@LONG
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_restart_goes_on_from_the_step_before_an_exception(framework, results):
    deaths = "DEATHS=step:4:0:raise,step:6:1:raise"
    found = results(f"{deaths} {EXACT} -n 3 --restarts 2", framework, "resumable")
    assert re.findall(r"the other instances have (.*)", found["stderr"]) == [
        f"saved step {step}" for step in (3, 5)
    ]
    assert found["resumable"] == results("FORM=named", framework, "unbroken")["unbroken"]


@LONG
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_restart_with_no_step_left_still_ends_the_training(framework, results, shell):
    found = results(f"DEATHS=step:8:1 {EXACT} -n 2 --restarts 1", framework, "resumable")
    assert "the training ended before the replacement had joined" in found["stderr"]
    assert json.loads(shell("podrun status --json last").stdout)["restarts"] == 1
    assert found["resumable"] == results("FORM=named", framework, "unbroken")["unbroken"]


def test_what_only_the_first_instance_has_changed_outlasts_it(results):
    found = results(f"DEATHS=step:5:0 {EXACT} -n 2 --restarts 1", "lightning", "kept_by_the_first")
    assert "restart 1 of 1" in found["stderr"]
    assert found["kept_by_the_first"] == [17] * 4


@LONG
def test_survivors_that_lack_the_first_instances_average_leave_the_last_checkpoint(results):
    name = "averaged_by_the_first"
    found = results(f"DEATHS=step:5:0 {EXACT} -n 2 --restarts 1", "lightning", name)
    assert "each instance has its own Average.sums" in found["stderr"]
    assert found[name] == results("FORM=named", "lightning", name)[name]


@LONG
def test_the_survivors_of_an_accelerate_script_save(results):
    killed = results(f"DEATHS=step:6:0 {EXACT} -n 3", "accelerate", "resumable", code=137)
    assert "the other instances have saved step 5" in killed["stderr"]
    alone = results("FORM=named", "accelerate", "resumed unbroken")
    assert alone["resumed"] == alone["unbroken"]
    restarted = results(f"DEATHS=step:6:1 {EXACT} -n 2 --restarts 1", "accelerate", "resumable")
    assert re.search("let it call `load_state` on .*step_5", restarted["stderr"])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("left_in_a_step", "the loop was left in the middle of step 2"),
        ("rate_in_every_turn", "changes the learning rate in the middle of a step"),
    ],
)
def test_a_loop_that_takes_turns_for_steps_fails_the_job(scenario, message, results):
    assert message in results(f"{EXACT} -n 1", "accelerate", scenario, code=1)["stderr"]


@pytest.mark.long
def test_a_checkpoint_keeps_the_global_batch_of_the_first_start(results):
    results("STOP_AT=5 podrun run --exact -n 5", "trainer", "resumable", code=138)
    resumed = results("podrun run --no-tags --exact -n 2", "trainer", "resumed")["resumed"]
    assert resumed == results("FORM=named", "trainer", "unbroken")["unbroken"]


@pytest.mark.long
def test_verify_checks_at_one_global_batch(shell):
    done = shell(f"podrun verify --exact python {PROGRAMS}/with_accelerate.py plain")
    assert done.stdout.startswith("same: 5 steps")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print('prepared')", "--exact had no effect"),
        ("import torch; torch.optim.SGD([torch.ones(1)]).step()", "no hold on this program's SGD"),
        ("import torch; torch.nn.parallel.DistributedDataParallel(0)", "its own DistributedData"),
        (
            "import accelerate; accelerate.__version__ = '2.0'; accelerate.Accelerator()",
            "cannot make accelerate 2.0 exact",
        ),
        ("import accelerate; accelerate.Accelerator().num_processes", "by --micro-batch-size"),
    ],
    ids=["no trainer", "own loop", "ddp", "version", "processes"],
)
def test_what_cannot_be_exact_is_an_error(source, message, shell, script):
    assert message in shell(f"{EXACT} -n 1 python {script(source)}", code=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--global-batch-size 8", "--exact"),
        ("--exact --global-batch-size 0", "--global-batch-size"),
        ("--exact --global-batch-size 8 --micro-batch-size 3", "3 does not divide"),
    ],
)
def test_bad_options_are_refused_before_the_start(options, message, shell):
    assert message in shell(f"podrun run {options} true", code=2).stderr
