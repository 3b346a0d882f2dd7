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
def test_the_benchmark_runs(cluster, shell):
    table = shell("python bench/hosts.py --quick").stdout
    assert all(f"| {row} |" in table for row in ["podrun, MPI", "Gloo", "1 | 16"])
