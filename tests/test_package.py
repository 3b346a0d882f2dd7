"""The wheel, installed as users install it: in a fresh environment outside the checkout."""

import os
import shutil
import time
import tomllib
import zipfile
from pathlib import Path

import pytest

import podrun

BUILD_SECS = 3600
JOB = """
import sys, numpy, podrun, podrun.horovod, popdist
job = podrun.init()
print(job.all_reduce(numpy.array([job.instance + 1])), podrun.__file__.startswith(sys.prefix))
"""


def check_installation(shell, folder, requirement):
    (folder / "job.py").write_text(JOB)
    shell(f"cd {folder}; python -m venv fresh; fresh/bin/pip install --no-compile {requirement}")
    inside = f"cd {folder}; export PATH={folder}/fresh/bin"
    installed = shell(f"{inside}; pip freeze").stdout.splitlines()
    assert [line.replace("=", " ").split()[0] for line in installed] == ["numpy", "podrun"]
    assert (folder / "fresh/bin/podrun").read_bytes().startswith(b"\x7fELF")
    assert shell(f"{inside}; poprun python -c 'print(1)'").stdout == "[1,0]<stdout>:1\n"
    assert "Partition" in shell(f"{inside}; vipu list partitions").stdout
    assert shell(f"{inside}; podrun demo").stdout == shell("podrun demo").stdout
    assert shell(f"{inside}; podrun run -n 2 --no-tags python job.py").stdout == "[3] True\n" * 2


def test_from_a_built_wheel(shell, tmp_path):
    shell(f"python -m pip wheel --no-build-isolation --no-deps --wheel-dir {tmp_path} .")
    (wheel,) = tmp_path.glob("podrun-*-cp311-abi3-*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"podrun/py.typed", "podrun/_native.pyi", "popdist/py.typed"} <= names
    assert [name for name in names if name.endswith(".so")] == ["podrun/_native.abi3.so"]
    check_installation(shell, tmp_path, wheel)


@pytest.fixture
def repository(shell, tmp_path):
    """It is made of the files as they are now, committed or not."""
    source = tmp_path / "source"
    shutil.copytree(".", source, ignore=shutil.ignore_patterns("target", ".git", ".*_cache"))
    identity = "-c user.name=test -c user.email=test@localhost"
    shell(f"cd {source}; git init; git add .; git {identity} commit --message test")
    return source


@pytest.fixture
def _built_already(shell, tmp_path, monkeypatch):
    """Saves minutes: all is built, and seems newer than any clone. A missing file still shows."""
    shell(f"mkdir {tmp_path}/target; cp -a target/release {tmp_path}/target")
    later = time.time() + 3600
    for file in (tmp_path / "target").rglob("*"):
        os.utime(file, (later, later))
    monkeypatch.setenv("CARGO_TARGET_DIR", f"{tmp_path}/target")


@pytest.mark.long
@pytest.mark.usefixtures("_built_already")
def test_from_git(shell, repository, tmp_path):
    check_installation(shell, tmp_path, f"git+file://{repository}")


@pytest.mark.long
@pytest.mark.usefixtures("_built_already")
def test_the_commands_from_git_by_cargo(shell, repository, tmp_path):
    line = f"cargo install --locked --git file://{repository} podrun-cli --root ."
    done = shell(f"cd {tmp_path}; {line}; bin/podrun demo; bin/poprun true", secs=BUILD_SECS)
    assert "weights=" in done.stdout


@pytest.mark.long
def test_the_source_distribution_gives_a_manylinux_wheel(shell, tmp_path):
    shell("scripts/package", secs=BUILD_SECS)
    (wheel,) = Path("dist").resolve().glob("podrun-*-cp311-abi3-manylinux_2_28_*.whl")
    check_installation(shell, tmp_path, wheel)


@pytest.mark.long
def test_each_crate_builds_from_its_package(shell):
    line = "cargo package --workspace --locked --allow-dirty"
    assert "Verifying podrun-cli" in shell(line, secs=BUILD_SECS).stderr


@pytest.mark.long
def test_the_oldest_rust_takes_the_code_for_aarch64(shell):
    shell("scripts/check-aarch64", secs=BUILD_SECS)


def test_the_types_describe_the_native_module(shell, tmp_path):
    # To check the frameworks too would take a minute.
    (config := tmp_path / "mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-podrun._native,numpy.*]\nfollow_imports = silent\n"
    )
    done = shell(f"python -m mypy.stubtest --mypy-config-file {config} podrun._native")
    assert "Success" in done.stdout


def test_the_wheel_has_the_crates_version():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    assert project["version"] == podrun.__version__
