"""Writes the figures as a page of the manual."""

import statistics
import textwrap
from collections.abc import Iterable
from pathlib import Path

from peers import goals, plot
from peers.figures import (
    OURS,
    Row,
    Table,
    Tables,
    best_settings,
    fastest_peer,
    number,
    peer_of,
    ratio,
    size_name,
    with_spread,
)
from peers.libraries import CORES

_TITLES = {
    "all-reduce": "All-reduce, 2 instances, µs",
    "shared": "All-reduce in shared buffers, 2 instances, µs",
    "bandwidth": "The same, beside the memory's bandwidth, µs",
    "crowded-2": f"All-reduce, {2 * CORES} instances, µs",
    "crowded-4": f"All-reduce, {4 * CORES} instances, µs",
    "broadcast": "Broadcast, 2 instances, µs",
    "all-gather": "All-gather, 2 instances, µs",
    "barrier": "Barrier, 2 instances, µs",
    "python": "All-reduce from Python, 2 instances, µs",
    "starts": "Start and end of `true`, ms",
    "deaths": "One of 4 instances dies, until the launcher has exited, ms",
    "training": "A step of exact training, beside DDP, ms",
    "back-end": 'A step of DDP on the back end "podrun", ms',
    "hosts": "A step of exact training on 2 hosts at 1 Gbit/s, beside DDP, ms",
}


def _markdown(head: list[str], rows: Iterable[list[str]], first_number: int = 1) -> str:
    rule = ["---"] * first_number + ["--:"] * (len(head) - first_number)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *rows))


def _label(row: str) -> str:
    return "" if row == "0" else size_name(int(row)) if row.isdigit() else row


def _comparison(table: Table) -> str:
    peers = [*dict.fromkeys(map(peer_of, next(iter(table.values()))))]
    peers.remove(OURS)
    others = peers if len(peers) > 1 else []

    def cells(name: str, row: Row) -> list[str]:
        best, winner, times = best_settings(row), fastest_peer(row), ratio(row)
        shown = f"{times:.2f}" if times >= 1 else f"**{times:.2f}**"
        medians = (number(statistics.median(row[best[peer]])) for peer in others)
        return [
            _label(name),
            winner,
            with_spread(row[winner]),
            with_spread(row[OURS]),
            shown,
            *medians,
        ]

    head = ["", "fastest peer", "its time", OURS, "ratio", *others]
    return _markdown(head, (cells(*item) for item in table.items()), 2)


def _medians(table: Table, first: str, columns: list[str]) -> str:
    rows = (
        [name, *(number(statistics.median(one)) for one in row.values())]
        for name, row in table.items()
    )
    return _markdown([first, *columns], rows)


def _growth(table: Table) -> str:
    calls = [name.split() for name in next(iter(table.values()))]
    return _medians(
        table,
        "instances",
        [f"{name}, {_label(size)}".removesuffix(", ") for name, size in calls],
    )


def write(target: Path, tables: Tables, machine: str) -> str:
    """Returns the table of goals."""
    verdicts = ([*one[:3], "yes" if one.is_met else "**no**"] for one in goals.verdicts(tables))
    summary = _markdown(["work", "goal", "reached", "met"], verdicts, 4)
    introduction = (
        f"`scripts/bench` wrote this page, on {machine}. These are CPU figures. A ratio says how "
        "many times as fast podrun is as the fastest peer of its row, and one before a semicolon "
        "is a geometric mean. Times are medians, with the least and the most. See "
        "[the method](benchmarks.md#beside-the-peers), and "
        "[where we lose](benchmarks.md#where-we-lose)."
    )
    parts = [
        "# Beside the peers",
        textwrap.fill(introduction, 100, break_on_hyphens=False),
        summary,
    ]
    if {"all-reduce", "shared"} <= tables.keys():
        plot.draw(target.with_suffix(".png"), tables["all-reduce"], tables["shared"])
        parts.append("![All-reduce between two instances, beside the peers](peers.png)")
    parts += [
        f"## {title}\n\n{_comparison(tables[name])}"
        for name, title in _TITLES.items()
        if name in tables
    ]
    if "death-alone" in tables:
        table = _medians(tables["death-alone"], "", ["until it is gone"])
        parts.append(f"## An instance dies alone, without a launcher, ms\n\n{table}")
    if "memory" in tables:
        table = _medians(tables["memory"], "", [OURS, "DDP on Gloo", "stated buffers"])
        parts.append(f"## Peak memory of 2 instances together, MiB\n\n{table}")
    if "growth" in tables:
        parts.append(
            f"## What a call takes of a core on each instance, µs\n\n{_growth(tables['growth'])}"
        )
    target.write_text("\n\n".join(parts) + "\n")
    return summary
