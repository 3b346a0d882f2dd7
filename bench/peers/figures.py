"""Measured values, and how they are compared and written."""

import math
import statistics
from typing import TypeAlias

OURS = "podrun"
Row: TypeAlias = dict[str, list[float]]
"""One value for each round, by contender: a name, and after a comma its setting. Less is better."""
Table: TypeAlias = dict[str, Row]
Tables: TypeAlias = dict[str, Table]


def add(table: Table, row: object, contender: str, value: float) -> None:
    table.setdefault(str(row), {}).setdefault(contender, []).append(value)


def peer_of(contender: str) -> str:
    return contender.partition(",")[0]


def best_settings(row: Row) -> dict[str, str]:
    """For each peer, the contender with the least median."""
    slowest_first = sorted(row, key=lambda contender: -statistics.median(row[contender]))
    return {peer_of(contender): contender for contender in slowest_first}


def fastest_peer(row: Row) -> str:
    peers = (contender for contender in row if peer_of(contender) != OURS)
    return min(peers, key=lambda contender: statistics.median(row[contender]))


def ratio(row: Row, peer: str | None = None) -> float:
    """How many times as fast podrun is as `peer` at its best, or as the fastest of all."""
    best = best_settings(row)
    theirs = row[best[peer] if peer else fastest_peer(row)]
    return statistics.median(theirs) / statistics.median(row[best[OURS]])


def size_name(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size >> (10 * power)} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def number(value: float, like: float | None = None) -> str:
    scale = value if like is None else like
    digits = 2 if scale < 10 else 1 if scale < 100 else 0
    return "never" if math.isinf(value) else f"{value:,.{digits}f}"


def with_spread(samples: list[float]) -> str:
    middle = statistics.median(samples)
    return f"{number(middle)} ({number(min(samples), middle)} to {number(max(samples), middle)})"
