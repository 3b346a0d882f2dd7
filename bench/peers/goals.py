"""The goals, and whether the figures meet them."""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from peers import training
from peers.figures import OURS, Table, Tables, number, ratio, size_name
from peers.libraries import CORES


class Verdict(NamedTuple):
    work: str
    goal: str
    reached: str
    is_met: bool


def _aim(least: float) -> str:
    return "no slower" if least == 1 else f"{least:g}"


def _between(table: Table, least: int, most: int = 1 << 40) -> Table:
    return {size: row for size, row in table.items() if least <= int(size) <= most}


def _each(work: str, table: Table, least: float = 1, peer: str | None = None) -> Verdict:
    ratios = [ratio(row, peer) for row in table.values()]
    if not all(map(math.isfinite, ratios)):
        return Verdict(work, _aim(least), "no figure: the peer never ended", False)
    reached = " to ".join(dict.fromkeys(f"{of(ratios):.2f}" for of in (min, max)))
    return Verdict(work, _aim(least), reached, min(ratios) >= least)


def _mean(work: str, table: Table, least: float, must_all_win: bool = False) -> Verdict:
    ratios = {size_name(int(size)): ratio(row) for size, row in table.items()}
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    goal = _aim(least) + ", and no size slower" * must_all_win
    reached = f"{mean:.2f}; least {ratios[worst]:.2f}, at {worst}"
    return Verdict(work, goal, reached, mean >= least and (ratios[worst] >= 1 or not must_all_win))


def _rows(table: Table, *names: str) -> Table:
    return {name: table[name] for name in names}


def _all_reduce(table: Table) -> Iterator[Verdict]:
    yield _each("all-reduce, 2 instances, 8 B to 4 KiB", _between(table, 8, 4 << 10))
    yield _mean("the same, 64 KiB to 256 MiB", _between(table, 64 << 10), 1.5, must_all_win=True)


def _bandwidth(table: Table) -> Iterator[Verdict]:
    ((size, row),) = table.items()
    share, passed = ratio(row), 4 * int(size) / statistics.median(row[OURS]) / 1000
    reached = f"{share:.0%} of {passed / share:.0f} GB/s"
    yield Verdict(
        f"the same at {size_name(int(size))}",
        "80% of the memory's bandwidth",
        reached,
        share >= 0.8,
    )


def _starts(table: Table) -> Iterator[Verdict]:
    for name, row in table.items():
        yield _each(f"start and end {name} of `true`", {name: row})
        yield _each("the same, against Open MPI 5", {name: row}, 3, "Open MPI 5")


def _training(table: Table) -> Iterator[Verdict]:
    yield _each(
        "exact training of ResNet-8 and ResNet-50, against DDP on Gloo",
        _rows(table, *training.RESNETS),
    )
    yield _each("the same with a transformer", _rows(table, *training.TRANSFORMERS))
    yield _each(
        f"the same with {training.DENSE} and a small batch", _rows(table, training.DENSE), 1.5
    )
    yield _each(training.UNALIGNED, _rows(table, training.UNALIGNED))


def _memory(table: Table) -> Iterator[Verdict]:
    added = [row[OURS][0] - row["Gloo"][0] for row in table.values()]
    stated = [row[training.STATED][0] for row in table.values()]
    reached = ", ".join(
        f"{more:.0f} of {number(most)}" for more, most in zip(added, stated, strict=True)
    )
    is_met = all(more <= most for more, most in zip(added, stated, strict=True))
    yield Verdict(
        "peak memory of exact training, above DDP's", "the stated buffers", f"{reached} MiB", is_met
    )


def _crowded(factor: int) -> Callable[[Table], list[Verdict]]:
    return lambda table: [
        _mean(f"all-reduce, {factor * CORES} instances on {CORES} cores", table, 2)
    ]


def _no_slower(work: str) -> Callable[[Table], list[Verdict]]:
    return lambda table: [_each(work, table)]


_JUDGES: dict[str, Callable[[Table], Iterator[Verdict] | list[Verdict]]] = {
    "all-reduce": _all_reduce,
    "shared": lambda table: [_mean("the same, in shared buffers", table, 2.5)],
    "bandwidth": _bandwidth,
    "crowded-2": _crowded(2),
    "crowded-4": _crowded(4),
    "broadcast": _no_slower("broadcast, 8 B to 64 MiB"),
    "all-gather": _no_slower("all-gather, 8 B to 64 MiB"),
    "barrier": _no_slower("barrier"),
    "python": _no_slower("small all-reduce from Python, against mpi4py"),
    "starts": _starts,
    "training": _training,
    "back-end": lambda table: [_each('DDP on the back end "podrun", against Gloo', table, 1.3)],
    "hosts": _no_slower("exact training on 2 hosts at 1 Gbit/s, against DDP on Gloo"),
    "memory": _memory,
}


def verdicts(tables: Tables) -> list[Verdict]:
    return [one for name, judge in _JUDGES.items() if name in tables for one in judge(tables[name])]
