"""Measures podrun beside its peers, in turns, and writes the page and the plot of the manual.

Start it through scripts/bench, which installs them.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from peers import calls, launchers, machine, page, training
from peers.libraries import INSTALLED, ROOT

PARTS = {
    "all-reduce": calls.all_reduce,
    "shared": calls.shared,
    "crowded": calls.crowded,
    "others": calls.others,
    "python": calls.from_python,
    "growth": calls.growth,
    "launchers": launchers.measure,
    "training": training.on_one_host,
    "hosts": training.on_two_hosts,
    "memory": training.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=PARTS, help="the others keep their last figures"
    )
    parser.add_argument("--rounds", type=int, default=5, help="turns that each contender gets")
    parser.add_argument("--quick", action="store_true", help="only show that it all runs")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("give at least 1 round")
    folder = INSTALLED / ("quick" if options.quick else "results")
    folder.mkdir(parents=True, exist_ok=True)
    for part in PARTS if options.only is None else options.only:
        start = time.monotonic()
        tables = PARTS[part](1 if options.quick else options.rounds, options.quick)
        (folder / f"{part}.json").write_text(json.dumps(tables))
        print(f"{part}: {time.monotonic() - start:.0f} s", file=sys.stderr)

    files = {part: folder / f"{part}.json" for part in PARTS}
    found = [json.loads(file.read_text()) for file in files.values() if file.exists()]
    # The manual gets whole pages only.
    is_whole = len(found) == len(PARTS) and not options.quick
    target: Path = (ROOT / "docs" if is_whole else folder) / "peers.md"
    print(
        page.write(
            target,
            {name: one for tables in found for name, one in tables.items()},
            machine.describe(),
        )
    )
    print(f"\nAll tables are in {target}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ |= {"PODRUN_HOME": home, "CUDA_VISIBLE_DEVICES": ""}
        main()
