"""Holds the Python packages to `python.txt`, which only ever gains lines, and to the manual."""

import os
from pathlib import Path

import python_names

HERE = Path(__file__).resolve().parent


def test_every_released_name_and_parameter_is_still_there_and_each_new_one_is_listed():
    released, offered = set((HERE / "python.txt").read_text().splitlines()), python_names.lines()
    gone, new = ("\n".join(sorted(lines)) for lines in (released - offered, offered - released))
    assert not gone, f"users rely on these; bring them back:\n{gone}"
    assert not new, f"to promise these for good, add them to python.txt:\n{new}"


def test_the_manual_has_every_name_as_it_is():
    page = HERE.parents[1] / "docs/api.md"
    if os.environ.get("UPDATE_EXPECT"):
        page.write_text(python_names.page())
    assert page.read_text() == python_names.page(), "run this test with UPDATE_EXPECT=1"
