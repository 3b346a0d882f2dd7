"""`--audit` between hosts."""

import json
import re

import pytest
from cluster import ROOT
from support import on_one_machine

BARE = f"{ROOT}/tests/programs/audited.py"


@pytest.mark.long
@pytest.mark.parametrize("options", ["", "--engine mpi"])
def test_a_restart_goes_on_without_a_host_whose_cores_are_faulty(options, make_cluster):
    start = f"podrun run --no-tags -H node0,node1,node2 {options} --audit 1 --restarts 1"
    program = f"python {ROOT}/tests/programs/flipping.py 1 3 first {BARE}"
    done = make_cluster(3).login.start(f"{start} {program}").finish(0)
    assert re.search(r"instance 1, on cores? \S+ of host node1, computed", done.stderr)
    assert "there is no instance for host node1" in done.stderr
    result, unbroken = json.loads(done.stdout), json.loads(on_one_machine(f"python {BARE}"))
    assert (result["weights"], len(result["again"])) == (unbroken["weights"], 2)
