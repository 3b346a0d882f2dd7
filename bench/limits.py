"""Measures large collectives of two instances, beside Open MPI and beside what one core allows.

It needs `scripts/setup`, and `cargo build --release`.
"""

import argparse
import statistics
from functools import partial

from peers import calls
from peers.figures import OURS, number, ratio, size_name
from peers.libraries import INSTALLED, OPEN_MPI_4, OPEN_MPI_5, compiled

SIZES = [1 << power for power in (16, 18, 19, 20, 22, 24, 26)]
# With the work that it cannot do without, where that is measured. See collectives.c.
LIMITS = {"all-reduce": "passes", "shared-all-reduce": "", "broadcast": "", "all-gather": ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=LIMITS, default=[*LIMITS])
    options = parser.parse_args()
    INSTALLED.mkdir(parents=True, exist_ok=True)
    print(f"| times as fast as Open MPI | {' | '.join(map(size_name, SIZES))} | mean |")
    print(f"|---|{'--:|' * (len(SIZES) + 1)}")
    for name in options.only:
        runs = calls.contenders(2, name, SIZES, [OPEN_MPI_4, OPEN_MPI_5])
        if limit := LIMITS[name]:
            command = [*OPEN_MPI_4.job(2), compiled(OPEN_MPI_4), limit]
            runs[limit] = partial(calls.printed, command, SIZES)
        rows = [*calls.in_turns(runs, options.rounds).values()]
        least = [row.pop(limit) for row in rows if limit]
        at_limit = [row | {OURS: times} for row, times in zip(rows, least, strict=False)]
        for title, some in {name: rows, "its limit": at_limit}.items():
            if ratios := [*map(ratio, some)]:
                cells = map(number, [*ratios, statistics.geometric_mean(ratios)])
                print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
