"""`podrun experiment`, and `podrun.toml`."""

import json
import re
import shlex
import signal
from pathlib import Path

import pytest

TIME = r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d"
SMALL = "podrun experiment --config small --total-devices 2"
DEMO = "podrun internal demo --epochs {num_epochs} --seed {seed} --checkpoint-dir {checkpoint_dir}"


def planned(shell, options):
    return json.loads(shell(f"podrun experiment --dry-run --json {options}").stdout)


def test_the_defaults_are_the_originals(pretend, shell):
    pretend.does("print('from', INSTANCE)")
    output = shell("podrun experiment").stdout
    seed = int(re.search(r"^seed +(\d+)$", output, re.MULTILINE)[1])
    (directory,) = Path("checkpoints/POD16").absolute().iterdir()
    assert 1 <= seed <= 1_000_000
    assert re.fullmatch(f"s{seed}_{TIME}", directory.name)
    line = (
        f"--config resnet50_16ipus_8k_bn_pipeline --seed {seed} --on-demand False --wandb true "
        f"--ckpt-all-instances false --validation true --checkpoint-output-dir {directory} "
        f"--checkpoint-input-dir {directory} --pipeline-validation-model"
    )
    assert pretend.calls() == [line.split()]
    *_, command, last = output.splitlines()
    assert last == "from 0"
    # The command that it has printed is the one that it ran.
    assert shell(command.removeprefix("command")).stdout == "from 0\n"
    assert pretend.calls("layout") == [["2", "4", "4"]]
    assert planned(shell, "")["runs"][0]["seed"] != planned(shell, "")["runs"][0]["seed"]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("--config plain", (16, 1, 16, 8)),
        ("--total-ipus 4", (4, 4, 1, 1)),
        ("--total-devices 64 --ipus-per-replica 2", (64, 2, 32, 16)),
        ("--config a_pipeline --num-instances 3 -r 5", (20, 4, 5, 3)),
        ("--config plain --total-ipus 5", (5, 1, 5, 2)),
        ("./other --seed {seed}", (16, 1, 16, 8)),
    ],
)
def test_the_layout_follows_the_rules_unless_it_is_given(options, counts, pretend, shell):
    shell("cp /bin/true other")
    assert tuple(planned(shell, options)["layout"].values()) == counts
    assert not Path("checkpoints").exists()


def test_each_option_reaches_the_program_and_its_own_arguments_win(pretend, shell):
    pretend.does("print(os.environ.get('POPDIST_EXECUTABLE_CACHE_PATH'), os.environ['A'])")
    options = "--seed 7 --num-epochs 3 -nv --wandb False --ckpt-all-instances -x A=b --cache"
    output = shell(f"{SMALL} {options} --experiment-name mine python3 train.py --wandb 1").stdout
    (arguments,) = pretend.calls()
    flags = "--config small --seed 7 --on-demand False --wandb false --num-epochs 3"
    assert " ".join(arguments).startswith(f"{flags} --ckpt-all-instances true --validation false")
    assert re.search(f"POD2/mine_{TIME}$", arguments[-4])
    assert arguments[-2:] == ["--wandb", "1"]
    assert output.endswith("/home/cache b\n")
    assert shell(f"{SMALL} -x A= --cache here").stdout.endswith("/here \n")


def test_with_poprun_off_the_program_sees_no_launcher(pretend, shell):
    pretend.does("print([name for name in os.environ if name.startswith(('POPDIST', 'RANK'))])")
    *_, command, seen = shell(f"{SMALL} --poprun-off").stdout.splitlines()
    assert re.fullmatch("command +python3 train.py --config small .* --num-replicas 2", command)
    assert (seen, pretend.calls("layout")) == ("[]", [[None] * 3])


def test_a_partition_is_made_for_the_run_unless_it_exists(pretend, shell):
    pretend.does("print('on', 'PODRUN_PARTITION_ID' in os.environ)")
    line = f"{SMALL} --hosts localhost --partition pod2 --vipu-host localhost"
    listed = "podrun partition list"
    assert shell(line).stdout.endswith("on True\n")
    assert "pod2" not in shell(listed).stdout
    assert "pod2" in shell(f"podrun partition create pod2 --size 2; {line} >&2; {listed}").stdout
    assert "lies on" in shell(line.replace("--hosts localhost", "--hosts a,b"), code=2).stderr


def test_several_seeds_give_a_mean_and_a_spread_and_a_resume_does_the_rest(pretend, shell):
    pretend.does("""
        assert flag("seed") != "4" or os.path.exists("mended")
        print(f"accuracy=0.{flag('seed')} weights={flag('seed') * 8}")
    """)
    failed = shell(f"{SMALL} --seed 2,4,9 --experiment-name three", code=1)
    assert "podrun experiment --resume" in failed.stderr
    first = pretend.calls()
    output = shell("touch mended; podrun experiment --resume three").stdout
    rest = pretend.calls()
    assert [call[3] for call in first + rest] == ["2", "4", "4", "9"]
    assert rest[0] == first[1]
    assert re.search(r"accuracy +0.5000 +0.3606 +0.2000 +0.9000", output)
    assert len(list(Path("checkpoints/POD2").glob("three_s[249]_*"))) == 3
    assert len({run["seed"] for run in planned(shell, "--num-seeds 4")["runs"]}) == 4


def test_a_stopped_experiment_resumes_on_another_layout_and_replays(own_home, shell, background):
    line = "--total-devices 3 --seed 5 --num-epochs 150"
    unbroken = json.loads(shell(f"podrun experiment --json {line} {DEMO}").stdout)["runs"][0]
    job = background(f"podrun experiment {line} {DEMO} --checkpoint-every 10")
    shell("until [ $(ls -d checkpoints/*/*/step-* | cut -d/ -f3 | uniq | wc -l) = 2 ]; do :; done")
    job.send_signal(signal.SIGTERM)
    assert job.wait() == 143
    assert "not run to its end" in shell("podrun experiment --replay last", code=2).stderr

    resume = "podrun experiment --json --resume last -r 2 -n 2 --base-dir ../checkpoints"
    done = shell(f"mkdir other; cd other; {resume}")
    (resumed,) = json.loads(done.stdout)["runs"]
    assert "resuming after step" in done.stderr
    assert (resumed["weights"], len(resumed["jobs"])) == (unbroken["weights"], 2)
    replay = shell(f"podrun experiment --replay {resumed['jobs'][0]} --total-devices 1")
    assert f"confirmed: seed 5 gave weights={resumed['weights']}" in replay.stdout
    assert "resuming" not in replay.stderr
    longer = shell(f"podrun experiment --json --resume {resumed['directory']} --num-epochs 151")
    assert json.loads(longer.stdout)["runs"][0]["weights"] != resumed["weights"]


def test_a_seed_that_diverges_shows_in_the_summary(own_home, shell):
    output = shell("podrun experiment -r 1 --seed 1-2 sh -c 'echo a={seed} | sed s/2/nan/'").stdout
    assert re.search(r"^a +1.000 .* 1 of 2 seeds", output, re.MULTILINE)


def test_the_programs_own_config_and_seed_are_the_experiments(pretend, shell):
    plan = planned(shell, "python3 train.py --config=plain --seed 5")
    assert (plan["config"], plan["layout"]["replicas"], plan["runs"][0]["seed"]) == ("plain", 16, 5)


def test_an_experiment_that_runs_is_not_resumed(own_home, shell, background):
    background("podrun experiment -r 1 sh -c 'touch up{seed}; sleep 1000'")
    second = "until ls up*; do sleep 0.01; done; podrun experiment --resume last"
    assert "this experiment is running" in shell(second, code=1).stderr


def test_a_replay_that_differs_fails(pretend, shell):
    pretend.does("print('weights=' + os.urandom(8).hex())")
    assert "differs: its hash is" in shell(f"{SMALL}; podrun experiment --replay last", 1).stderr
    pretend.does("")
    assert "no hash to confirm" in shell(f"{SMALL}; podrun experiment --replay last", 2).stderr


@pytest.mark.parametrize(
    "name", ["../../up", "<script>alert(1)</script>", "=1+1", "$(touch x) {seed}"]
)
def test_a_name_stays_text(name, pretend, shell):
    shell(f"podrun experiment -r 1 --experiment-name {shlex.quote(name)} python3 train.py {{name}}")
    assert pretend.calls() == [[name]]
    (directory,) = Path("checkpoints/POD1").iterdir()
    assert directory.name.startswith(name.replace("/", "%2F") + "_")
    assert shell(f"podrun experiment --resume {shlex.quote(name)}").stdout.startswith(
        f"name{' ' * 17}{name}"
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--total-devices 6", "replicas of 4 devices, as a pipeline config has, do not divide 6"),
        ("--total-ipus 0", "give at least 1"),
        ("-n 9", "instances"),
        ("--seed 1,1", "different whole numbers"),
        ("--seed -1", "different whole numbers"),
        ("--experiment-name ''", "must have 1 to 200 bytes"),
        ("--seed 1-3 python3 train.py --seed 5", "own --seed would beat the experiment's"),
        ("--poprun-off -n 2", "cannot be used with"),
        ("--num-epochs 2 true {seed}", "would have no effect; write {num_epochs}"),
        ("true {num_epochs}", "give --num-epochs"),
        ("--resume nothing", 'there is no experiment "nothing"'),
        ("--resume last --seed 1", "an experiment keeps its seed"),
        ("--settings absent.toml", 'cannot read "absent.toml"'),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, pretend, shell):
    assert message in shell(f"podrun experiment {options}", code=2).stderr
    assert not Path("checkpoints").exists()


SETTINGS = """\
# For all commands.
threads-per-replica = 2
repeats = 3

[experiment]
config = "small"
total_devices = 4
seed = [1, 2]
no-validation = true
wandb = false
x = ["A=1"]
program = "python3 train.py --note 'a b'"
"""


@pytest.mark.parametrize(
    "saved", [SETTINGS, "\ufeff" + SETTINGS.replace("\n", "\r\n").replace("config", "\tConfig")]
)
def test_settings_come_from_a_file_and_what_is_typed_wins(saved, pretend, shell):
    Path("podrun.toml").write_text(saved)
    first, _ = planned(shell, "")["commands"]
    assert "--num-replicas=4 " in first
    assert "--threads-per-replica=2 -x 'A=1' -- python3 train.py --config small --seed 1 " in first
    assert re.search("--wandb false .* --validation false .* --note 'a b'$", first)
    (only,) = planned(shell, "-r 6 --num-seeds 1 --wandb -x B=2")["commands"]
    assert re.search("--num-replicas=6 .* -x 'A=1' -x 'B=2' .* --wandb true", only)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("num-epoch = 3", '"num-epoch" is no setting of experiment; did you mean num-epochs?'),
        ("num-epochs = 'many'", "invalid value 'many' for '--num-epochs <E>': give a whole number"),
        ("num-epochs = many", "write name = "),
        ("poprun-off = 'perhaps'", "poprun-off: this option takes a value; give yes or no"),
        ("total-ipus = 8", "total-ipus is set twice"),
        ("resume = 'last'", "give --resume on the command line"),
        ("[sweeps]", "[sweeps] is no command"),
        ("deep = " + "[" * 10_000, ""),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_the_file_is_named_with_its_line(line, message, pretend, shell):
    Path("podrun.toml").write_text(SETTINGS + line)
    error = shell("podrun experiment", code=2).stderr
    assert error.startswith("podrun: error: podrun.toml, line 13: ")
    assert message in error


def test_a_file_of_a_later_version_is_refused(pretend, shell):
    Path("podrun.toml").write_text("version = 2")
    assert "line 1: this podrun reads version = 1" in shell("podrun experiment", code=2).stderr
