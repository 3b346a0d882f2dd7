"""Takes the calls of `self.log` out of micro-batches, so that every instance can make them all."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from podrun.torch._devices import fetch

_OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
)


class Logged(NamedTuple):
    hook: str
    name: str
    value: Any
    """For a TorchMetrics object, its value for this micro-batch, if it has one."""
    batch_size: int
    options: dict[str, Any]


@contextmanager
def captured(results: Any, batch: Any, logged: list[Logged]) -> Iterator[None]:
    """`results` is the loop's collection of what has been logged."""
    size_of = sys.modules[type(results).__module__].extract_batch_size

    def log(hook: str, name: str, value: Any, **options: Any) -> None:
        size, is_metric = options.pop("batch_size"), not isinstance(value, Tensor)
        if size is None:
            is_weighted = options["on_epoch"] and not is_metric and _reduction(options) == "mean"
            size = size_of(batch) if is_weighted else 1
        for key in ("sync_dist", "sync_dist_fn", "sync_dist_group"):
            del options[key]
        options["metric_attribute"] = options["metric_attribute"] if is_metric else None
        logged.append(
            Logged(hook, name, value._forward_cache if is_metric else value, size, options)
        )

    with patch.object(results, "log", log):
        yield


def replay(results: Any, module: Any, logged: Iterable[Logged]) -> None:
    for hook, name, value, batch_size, options in logged:
        if path := options["metric_attribute"]:
            metric = module.get_submodule(path)
            metric._forward_cache, value = value, metric
        results.log(hook, name, value, batch_size=batch_size, **options)


def sums(results: Any) -> list[dict[str, Any]]:
    """Returns what the epoch has logged so far, as plain values for a checkpoint."""
    return [
        {
            "call": (one.meta.fx, one.meta.name),
            "options": {key: getattr(one.meta, key) for key in _OPTIONS}
            | {"reduce_fx": _reduction(vars(one.meta))},
            "state": {key: getattr(one, key).clone() for key in one._defaults},
        }
        for one in results.values()
        if one.meta.on_epoch and not one.has_reset
    ]


def restore(results: Any, module: Any, saved: Iterable[dict[str, Any]]) -> None:
    for one in saved:
        (hook, name), options = one["call"], one["options"]
        path = options["metric_attribute"]
        value = (
            torch.zeros((), device=module.device) if one["state"] else module.get_submodule(path)
        )
        results.log(hook, name, value, batch_size=1, **options)
        state = {key: part.to(module.device) for key, part in one["state"].items()}
        vars(restored := results[f"{hook}.{name}"]).update(state, _forward_cache=None)
        # Lightning compares the next call's `sync_dist` with this one's, and neither has an effect.
        sync = restored.meta.sync
        sync.__class__ = type("AnySync", (type(sync),), {"__eq__": lambda *_: True})


def metrics_in(results: Any) -> list[object]:
    """Returns the TorchMetrics objects that have been logged, which Lightning resets."""
    return [one.value for one in results.values() if not one.is_tensor]


def combined(logged: Iterable[Logged]) -> Iterator[Logged]:
    """Makes one call for each name out of those of a step's micro-batches."""
    by_name = defaultdict[tuple[str, str], list[Logged]](list)
    for one in logged:
        by_name[one.hook, one.name].append(one)
    for first, *others in by_name.values():
        calls, size = [first, *others], sum(one.batch_size for one in (first, *others))
        if not others or not isinstance(first.value, Tensor) or first.value.numel() != 1:
            yield first._replace(batch_size=size)
            continue
        values = [*map(float, fetch([one.value for one in calls]))]
        reductions: dict[str, Any] = {"sum": sum, "max": max, "min": min}
        if reduce := reductions.get(_reduction(first.options)):
            value = reduce(values)
        else:
            weighted = (one.batch_size * value for one, value in zip(calls, values, strict=True))
            value = sum(weighted) / size if size else math.nan
        dtype = first.value.dtype if first.value.is_floating_point() else None
        yield first._replace(
            value=first.value.new_tensor(value, dtype=dtype or torch.float32), batch_size=size
        )


def _reduction(options: dict[str, Any]) -> str:
    name = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
    return "mean" if name == "avg" else name
