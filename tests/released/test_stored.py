"""Opens what released versions have stored. A file in `stored/` never changes; a new version of a
format gets a sample of its own. `stored/seen/` has what podrun showed of each when it was made."""

import json
import shutil
from pathlib import Path

import pytest

import podrun

HERE = Path(__file__).resolve().parent


@pytest.fixture(autouse=True)
def _in_a_copy(own_home, tmp_path):
    shutil.copytree(HERE / "stored", tmp_path, dirs_exist_ok=True)


def seen(name):
    return Path("seen", name).read_text()


def without_additions(now, then):
    """`now`, without the keys that `then` lacks."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [without_additions(*pair) for pair in zip(now, then, strict=True)]
    return now


@pytest.mark.parametrize("framework", ["torch", "jax", "keras"])
def test_a_checkpoint_gives_back_all_that_went_in(framework, shell):
    program = f"KERAS_BACKEND=jax python {HERE}/programs/with_{framework}.py"
    lines = shell(f"{program} checkpoints/{framework} 9").stdout.splitlines()
    resumed, trained_on = lines[: len(lines) // 2], lines[len(lines) // 2 :]
    assert resumed == seen(f"{framework}.txt").splitlines()
    assert trained_on[0].startswith("9 ")


@pytest.mark.parametrize("launcher", ["", "podrun run --no-tags -n 3 --shard weights"])
def test_a_sharded_checkpoint_of_format_2_from_two_hosts(launcher, shell):
    printed = shell(f"{launcher} python {HERE}/programs/sharded.py checkpoints/sharded").stdout
    assert printed == seen("sharded.txt")


def test_a_checkpoint_of_the_rust_library(shell):
    # It has made two epochs, so nothing is left to do.
    line = "podrun demo --epochs 1 -n 3"
    assert shell(f"{line} --checkpoint-dir checkpoints/demo").stdout == seen("demo.txt")
    assert shell(line).stdout != seen("demo.txt")


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("record", "podrun status last --json"),
        ("partitions", "podrun partition list --json"),
        ("sweep", "podrun report --json sweep/*.json"),
        ("journal", "podrun report --json sweep/*.jsonl"),
        ("experiment", "podrun report --json experiments/*/*"),
        ("settings", "podrun sweep --dry-run --json"),
    ],
)
def test_it_shows_what_it_showed(name, line, shell):
    then = json.loads(seen(f"{name}.json"))
    assert without_additions(json.loads(shell(line).stdout), then) == then


def test_a_record_has_its_log_and_its_curves(shell):
    assert shell("podrun logs last").stdout == seen("log.txt")
    shell("podrun report last")
    assert "<polyline" in Path("report.html").read_text()


def test_a_record_of_version_2_has_its_times(shell):
    podrun = "PODRUN_HOME=home-2 podrun"
    assert shell(f"{podrun} logs --timestamps sample").stdout == seen("log-2.txt")
    then = json.loads(next(Path("home-2").rglob("record.json")).read_text())
    assert (
        without_additions(json.loads(shell(f"{podrun} status --json sample").stdout), then) == then
    )


def test_an_experiment_is_replayed(shell):
    assert "weights=7" in shell("podrun experiment --replay experiments/*/*").stdout


def test_a_config_of_poprun(shell):
    line = "poprun --import-config poprun.conf sh -c 'echo $POPDIST_NUM_TOTAL_REPLICAS'"
    lines = shell(f"rm -r home; {line}").stdout.splitlines()
    assert sorted(lines) == ["[1,0]<stdout>:4", "[1,1]<stdout>:4"]


def test_named_configs():
    parser = podrun.ArgumentParser(configs="configs.yml")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--cuts", nargs="*")
    options = parser.parse_args(["--config", "large"])
    assert (options.rate, options.cuts) == (0.01, ["a", "b"])
