"""`verify` and `sweep` leave the files of a real run alone."""

import re
from pathlib import Path

import pytest

PROGRAM = """
    import os, shutil, sys
    if os.environ["PODRUN_INSTANCE"] == "0":
        for folder in (".", os.getcwd(), *sys.argv[2:]):
            with open(f"{folder}/train.log", "a") as log:
                log.write(" and a trial")
        open("draft", "w").write("a trial")
        os.replace("draft", "model.pt")
        assert open("model.pt").read() == "a trial"
        shutil.rmtree("exports", ignore_errors=True)
        open(f"new-{sys.argv[1]}", "w").write("new")
    print(1)
"""
FILES = ["train.log", "model.pt", "exports/best.pt", "../outside/train.log"]
# The first has no privilege, and the second may make no namespace.
AS_USER = "unshare --map-user=1234 --map-group=1234"
WITHOUT_NAMESPACES = (
    "unshare -Ur sh -c 'for kind in user mnt; do echo 0 >/proc/sys/user/max_${kind}_namespaces; "
    'done; exec "$@"\' sh'
)


@pytest.fixture
def program(own_home, script, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("real")
    return script(PROGRAM)


def changed():
    return [name for name in FILES if not Path(name).exists() or Path(name).read_text() != "real"]


@pytest.mark.parametrize("prefix", ["", AS_USER, WITHOUT_NAMESPACES])
def test_a_sweep_keeps_new_files_and_changes_no_old_one(prefix, program, shell, tmp_path):
    outside = "" if prefix == WITHOUT_NAMESPACES else "../outside"
    (tmp_path / "temporary").mkdir()
    line = f"podrun sweep -o $PWD/results -p a=1,2 python3 {program} {{a}} {outside}"
    done = shell(f"TMPDIR={tmp_path}/temporary {prefix} {line}")
    assert re.findall("throughput=(.)", done.stdout) == ["1", "1"]
    assert changed() == []
    assert [path.read_text() for path in Path().glob("new-*")] == ["new", "new"]
    assert len(list(Path("results").iterdir())) == 3
    assert not list((tmp_path / "temporary").iterdir())


def test_in_place_the_trials_change_them(program, shell):
    shell(f"podrun sweep --in-place -p a=1 python3 {program} {{a}} ../outside")
    assert changed() == FILES


def test_a_file_that_an_argument_names_is_left_alone(program, shell):
    shell("podrun sweep -p a=1 sh -c 'echo {a} >$0; cat $0' ../outside/train.log")
    assert changed() == []


def test_a_trials_file_is_the_users_once_another_has_written_to_it(program, shell):
    line = "podrun sweep -p a={} sh -c 'echo {{a}} | tee new'"
    shell(f"{line.format(1)}; {line.format(2)}")
    assert Path("new").read_text() == "2\n"
    shell(f"echo real >new; {line.format(3)}")
    assert Path("new").read_text() == "real\n"


@pytest.mark.parametrize("prefix", ["", WITHOUT_NAMESPACES])
def test_verify_leaves_nothing_behind(prefix, program, shell):
    before = sorted(Path().rglob("*"))
    done = shell(f"{prefix} podrun verify python3 {program} 1", code=1)
    assert "the program ended without a step" in done.stderr
    assert (changed(), sorted(Path().rglob("*"))) == ([], before)
    shell(f"{prefix} podrun verify --in-place python3 {program} 1", code=1)
    assert changed() == FILES[:3]
