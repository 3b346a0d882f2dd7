"""Runs the tests of `in_job/` as jobs: every instance runs all of a file, in the same order."""

import re

import pytest


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("arrays", "-n 3"),
        ("arrays", "-n 3 --transport tcp"),
        ("arrays", None),
        ("frameworks", "-n 2"),
        ("back_end", "-n 3"),
        pytest.param("back_end", "-n 3 --transport tcp", marks=pytest.mark.long),
        pytest.param("training", None, marks=pytest.mark.long),
        pytest.param("training", "-r 2", marks=pytest.mark.long),
        ("training", "-n 2 -r 4"),
        ("training", "-n 3"),
        pytest.param("forward_state", None, marks=pytest.mark.long),
        ("forward_state", "-n 2 -r 4"),
        ("own_loop", "-n 3"),
        ("outputs", "-n 2 -r 3"),
        ("sharding", "-n 3"),
        pytest.param("sharding", "-n 2 -r 3 --threads-per-replica 3", marks=pytest.mark.long),
        ("sharded_checkpoints", "-n 3"),
        ("sharded_transformers", "-n 3"),
        ("gpu_path", "-n 2"),
        ("audit", "-n 2"),
        ("mistakes", "-r 3"),
        ("replicas", "-r 2"),
        ("pipelines", "-r 2 --devices-per-replica 3"),
        pytest.param("memory", None, marks=pytest.mark.long),
        pytest.param("memory", "-r 2", marks=pytest.mark.long),
        ("disagreement", "-n 2"),
        ("checkpoints", "-n 2"),
        ("resumes", "-n 2"),
        ("tables", None),
        ("jax", "-n 2 -r 4"),
        pytest.param("keras", "-n 2 -r 3 -x KERAS_BACKEND=tensorflow", marks=pytest.mark.long),
        ("keras", "-n 2 -r 3 -x KERAS_BACKEND=jax -x JAX_DISABLE_MOST_OPTIMIZATIONS=1"),
        ("popdist", None),
        ("popdist", "-n 3 -r 4 --devices-per-replica 2"),
    ],
)
def test_in_a_job(name, layout, shell, tmp_path, monkeypatch):
    # Or each pytest would clear away the folders of others that run at the same time.
    monkeypatch.setenv("PYTEST_DEBUG_TEMPROOT", str(tmp_path))
    launcher = f"podrun run {layout}" if layout else ""
    options = "-x -q -p no:cacheprovider --noconftest"
    done = shell(f"{launcher} python -m pytest {options} tests/in_job/test_{name}.py")
    assert re.search(r"\d+ passed(, \d+ warnings?)? in", done.stdout), done.stdout
