"""Draws all-reduce beside the peers."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from peers.figures import OURS, Table, best_settings, ratio, size_name

_SHARED = f"{OURS}, shared buffers"
_STYLES = {OURS: ("#0b5cad", "o"), _SHARED: ("#c2410c", "s")}
_PEERS = [("#6b7280", "^"), ("#111827", "v"), ("#15803d", "D"), ("#7e22ce", "x"), ("#a16207", "+")]


def _speeds(table: Table, name: str) -> list[float]:
    """In GB/s."""
    medians = {
        int(size): statistics.median(row[best_settings(row)[name]]) for size, row in table.items()
    }
    return [size / micros / 1000 for size, micros in medians.items()]


def _finish(axes: Axes, title: str, label: str) -> None:
    axes.set_xscale("log", base=2)
    ticks = [8, 512, 32 << 10, 2 << 20, 128 << 20]
    axes.set_xticks(ticks, list(map(size_name, ticks)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(title=title, xlabel="size of the buffer", ylabel=label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def draw(target: Path, ordinary: Table, shared: Table) -> None:
    figure = Figure(figsize=(10, 3.9), dpi=100, layout="constrained")
    speeds, ratios = figure.subplots(1, 2)
    for name, table in {OURS: ordinary, _SHARED: shared}.items():
        sizes, (color, marker) = list(map(int, table)), _STYLES[name]
        speeds.plot(sizes, _speeds(table, OURS), color=color, marker=marker, ms=4, lw=2, label=name)
        ratios.plot(sizes, list(map(ratio, table.values())), color=color, marker=marker, ms=4, lw=2)
    peers = sorted(best_settings(next(iter(ordinary.values()))).keys() - {OURS})
    for name, (color, marker) in zip(peers, _PEERS, strict=False):
        sizes = list(map(int, ordinary))
        speeds.plot(
            sizes, _speeds(ordinary, name), color=color, marker=marker, ms=3, lw=1, label=name
        )
    ratios.axhline(1, color="black", lw=1)
    ratios.set_ylim(bottom=0)
    _finish(speeds, "All-reduce, 2 instances on CPU cores", "GB/s")
    _finish(ratios, "Against the fastest peer at each size", "times as fast")
    speeds.legend(frameon=False, fontsize=9, loc="upper left")
    figure.savefig(target, metadata={"Software": None})
