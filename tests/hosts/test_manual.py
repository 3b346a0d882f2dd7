"""Runs the commands of the manual that need several hosts."""

import re

import pytest
from cluster import ROOT, eventually

BLOCKS = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/hosts.md").read_text(), re.S | re.M)


@pytest.mark.parametrize("block", BLOCKS, ids=range(1, len(BLOCKS) + 1))
def test_the_commands_work(block, slurm):
    assert slurm.login.run(f"set -e\n{block}").stdout
    eventually(lambda: not slurm.login.run("squeue --noheader").stdout)
    assert all("weights=" in file.read_text() for file in slurm.login.path("").glob("slurm-*.out"))


@pytest.mark.long
def test_the_benchmarks_run(cluster, shell):
    assert "| 1 | 16 |" in shell("python bench/hosts.py --quick").stdout
    assert "\n| 2 |" in shell("python bench/kubernetes_start.py --pods 2 --rounds 1").stdout
    table = shell("python bench/links.py --links 1ms --hosts 2 --sizes 4096 --rounds 1").stdout
    assert all(f"| {row} |" in table for row in ["all-gather, 4 KiB", "a training step"])
