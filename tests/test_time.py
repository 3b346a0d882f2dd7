"""`podrun time`."""

import json
import re
import shlex

import pytest

LOGGED = """
    secs = {"0": 99, "1": 10, "2": 50, "3": 2, "4": 20, "5": 30}[flag("repeat")]
    secs /= int(os.environ["PODRUN_NUM_REPLICAS"]) ** 0.5
    event("init_start", 0); event("init_stop", 7); event("run_start", 8)
    event("train_samples", value=300)
    event("epoch_stop", epoch_num=1); event("epoch_stop", epoch_num=2)
    event("eval_accuracy", value=0.8)
    has_missed = flag("repeat") in flag("missed", "")
    event("run_stop", 8 + secs, status="aborted" if has_missed else "success")
"""


def timed(shell, options):
    return json.loads(shell(f"podrun time --json {options}").stdout)["layouts"]


def test_the_two_passes_are_the_originals_and_share_a_cache(pretend, shell):
    pretend.does("print('cache', os.environ['TORCHINDUCTOR_CACHE_DIR'])")
    layout = "--num-replicas 4 --ipus-per-replica 2 --num-instances 2"
    place = "--hosts localhost --partition pod8 --vipu-host localhost"
    done = shell(f"""podrun time {layout} {place} --app-args "--config 'a b' \\$HOME" """)
    own = ["--config", "a b", "$HOME"]
    assert pretend.calls() == [
        own + shlex.split("--mlperf-logging True --num-epochs 1 --ckpts-per-epoch 0 --wandb False"),
        own + shlex.split("--mlperf-logging True --wandb True"),
    ]
    first, second = re.findall(r"\[0\] cache (.*)", done.stderr)
    assert first == second
    assert re.fullmatch(
        r"layout +-n 2 -r 4 --devices-per-replica 2\ncompile time +[\d.]+ s \(the first pass\)\n"
        r"time to train +[\d.]+ s \(wall time\)\nthroughput +not reported\ntarget +none is given\n",
        done.stdout,
    )


def test_both_lists_can_be_replaced(pretend, shell):
    shell("podrun time --first-pass-args '--a 1' --timed-args '' python3 train.py b")
    assert pretend.calls() == [["b", "--a", "1"], ["b"]]
    shell("podrun time --no-first-pass --app-args=--wandb=False")
    assert pretend.calls() == [["--wandb=False", "--mlperf-logging", "True"]]


def test_a_failed_first_pass_stops_it(pretend, shell):
    pretend.does("sys.exit(3)")
    failed = shell("podrun time -n 1,2", code=3)
    assert "error: the first pass on layout 1 failed: instance 0" in failed.stderr
    assert (failed.stdout, len(pretend.calls())) == ("", 1)


def test_the_layouts_before_a_failure_keep_their_figures(pretend, shell):
    pretend.does("sys.exit(INSTANCE)")
    failed = shell("podrun time -n 1,2 --no-first-pass", code=1)
    assert failed.stdout.startswith("layout         -n 1 -r 1\ntime to train")
    assert "--timed-args replaces that" in failed.stderr


def test_repeats_are_scored_without_the_fastest_and_the_slowest(pretend, shell):
    pretend.does(LOGGED)
    line = "--repeats 5 python3 train.py --repeat {repeat}"
    (result,) = timed(shell, line)
    assert [run["secs"] for run in result["runs"]] == [10, 50, 2, 20, 30]
    assert (result["score_secs"], result["init_secs"], result["throughput"]) == (20, 7, 30)
    assert result["reached_target"] is True
    # A run that misses its target counts as the slowest, and one may.
    (result,) = timed(shell, f"{line} --missed 3")
    assert (result["score_secs"], result["reached_target"]) == (pytest.approx(100 / 3), True)
    assert "not reached" in shell(f"podrun time {line} --missed 34").stdout
    assert timed(shell, f"--target 0.81 {line}")[0]["reached_target"] is False


def test_several_layouts_give_the_scaling_efficiency(pretend, shell):
    pretend.does(LOGGED)
    output = shell("podrun time -n 2,1 -r 4,1 python3 train.py --repeat {repeat}").stdout
    assert re.search(r"-n 2 -r 4 +5.00 s +120.0 +50%\n-n 1 -r 1 +10.00 s +60.00 +100%", output)


def test_a_program_without_a_log_has_its_wall_time_and_what_it_prints(pretend, shell):
    pretend.does("""
        time.sleep(0.3)
        print("throughput: 1", "throughput: 9", "val_accuracy=70% train_accuracy=1", sep="\\n")
    """)
    ((run,),) = [layout["runs"] for layout in timed(shell, "--no-first-pass --target 0.7")]
    assert run["accuracy"] == 0.7
    assert run["secs"] == run["wall_secs"] >= 0.3
    assert (run["throughput"], run["reached_target"], run["is_from_log"]) == (9, True, False)


def test_no_repeat_resumes_from_another(own_home, shell):
    demo = "podrun internal demo --epochs 5 --checkpoint-dir saved"
    done = shell(f"podrun time --repeats 2 --first-pass-args '' --timed-args '' {demo}")
    assert "resuming" not in done.stderr
    assert "resuming" in shell(f"podrun time --no-first-pass --timed-args '' {demo}; {demo}").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('--app-args "\'a"', "a quote is not closed"),
        ("-n 1,2 -r 2,4,8", "lists differ in length"),
        ("-n 1,4 -r 2", "instances"),
        ("--repeats 0", "from 1 to 1000"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, pretend, shell):
    assert message in shell(f"podrun time {options}", code=2).stderr
    assert pretend.calls() == []
