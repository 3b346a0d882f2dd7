"""Gives the TorchMetrics objects that a function updates the samples of all instances.

Each micro-batch updates a metric from its empty state. Those states are then merged on every
instance, in the order of the micro-batches. Where states cannot be merged, every instance makes the
calls again. TorchMetrics has no public way to swap a state.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from podrun._patches import PrivateNames
from podrun._patches.torch import tree_map_only

States: TypeAlias = dict[int, dict[str, tuple[int, Any]]]
"""By micro-batch and by a metric's name: its number of updates, and its state or its calls."""
_PRIVATE = PrivateNames("torchmetrics", "a metric inside the function")
# Wrappers keep these beside their declared states.
_UNDECLARED = ("_num_vals_seen", "min_val", "max_val")
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
    "dim_zero_cat": lambda old, new: torch.cat([old, new]),
}


class MetricMerger:
    def __init__(self, metrics: dict[str, Any], modules: Iterable[object]) -> None:
        self._all, self.states = metrics, States()
        for metric in metrics.values():
            _PRIVATE.require(metric, "_defaults", "_reductions", "_update_count", "_computed")
            _PRIVATE.require(metric, "_to_sync")
        self._replayed = {name: one for name, one in metrics.items() if not _is_mergeable(one)}
        inner = {id(part) for one in self._replayed.values() for part in _parts(one)}
        self._mergeable = {name: one for name, one in metrics.items() if id(one) not in inner}
        self.serial_reason = next((f"the function may update {name}" for name in self._all), None)
        for module in modules if metrics else ():
            if isinstance(module, sys.modules["torchmetrics"].MetricCollection):
                _disable_compute_groups(module)

    @contextmanager
    def isolated(self, micro_batch: int | None) -> Iterator[None]:
        """Collects the metrics' updates in this block for `merge`, or with None drops them."""
        calls: dict[str, list[Any]] = {name: [] for name in self._replayed}
        held = {name: _swap(one, 0, _empty(one)) for name, one in self._mergeable.items()}
        try:
            with ExitStack() as stack:
                for name, metric in self._replayed.items():
                    stack.enter_context(_recorded(metric, calls[name]))
                yield
        finally:
            found = {name: _swap(self._mergeable[name], *state) for name, state in held.items()}
        found |= {name: (len(own), own) for name, own in calls.items()}
        if micro_batch is not None and (updated := {k: v for k, v in found.items() if v[0]}):
            self.states[micro_batch] = tree_map_only(Tensor, lambda t: t.detach().cpu(), updated)

    def merge(self, parts: Iterable[States]) -> None:
        states = {index: of_one for part in parts for index, of_one in part.items()}
        for index in sorted(states):
            for name, (count, state) in states[index].items():
                if (metric := self._mergeable.get(name)) is not None:
                    _merge(metric, count, state)
                elif (metric := self._replayed.get(name)) is not None:
                    _replay(metric, state)

    def keep_local(self) -> None:
        """Stops all gathering in `compute`, for a loop whose instances all see the same samples."""
        for metric in self._all.values():
            _keep_local(metric)

    def saved(self, but: Iterable[object] = ()) -> dict[str, Any]:
        """Returns the metrics' states, which their `state_dict` leaves out."""
        left_out = {id(part) for one in but for part in _parts(one)}
        return {
            name: {key: _copied(vars(one)[key]) for key in _keys(one)}
            for name, one in self._all.items()
            if id(one) not in left_out
        }

    def restore(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self._all.keys():
            vars(self._all[name]).update(_moved(saved[name], self._all[name]), _computed=None)


def _keys(metric: Any) -> list[str]:
    return [*metric._defaults, "_update_count", *(it for it in _UNDECLARED if it in vars(metric))]


def _copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda one: one.detach().to("cpu", copy=True), tree)


def _moved(tree: Any, metric: Any) -> Any:
    return tree_map_only(Tensor, lambda one: one.to(metric.device, copy=True), tree)


def _parts(metric: Any) -> list[Any]:
    return [one for one in metric.modules() if hasattr(one, "_defaults")]


def _is_mergeable(metric: Any) -> bool:
    """A wrapper that has states of its own fills them from the metric inside, as for a window."""
    if metric._defaults and len(_parts(metric)) > 1:
        return False
    keys = (key for key in metric._reductions if not isinstance(metric._defaults[key], list))
    return all(getattr(metric._reductions[key], "__name__", "") in _MERGES for key in keys)


@contextmanager
def _recorded(metric: Any, calls: list[Any]) -> Iterator[None]:
    """The metric works on an empty state, which is then dropped."""
    before, depth = [(vars(one), dict(vars(one))) for one in _parts(metric)], 0

    def call(name: str, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        nonlocal depth
        if not depth:
            calls.append((name, *_copied((given, options))))
        depth += 1
        try:
            return original(*given, **options)
        finally:
            depth -= 1

    for part in _parts(metric):
        _swap(part, 0, _empty(part))
    for name in ("forward", "update"):
        vars(metric)[name] = functools.partial(call, name, getattr(metric, name))
    try:
        yield
    finally:
        for attributes, old in before:
            attributes.clear()
            attributes.update(old)


@torch.no_grad()
def _replay(metric: Any, calls: list[Any]) -> None:
    for part in _parts(metric):
        _keep_local(part)
    for name, given, options in _moved(calls, metric):
        getattr(metric, name)(*given, **options)


def _disable_compute_groups(collection: Any) -> None:
    """Each instance would group the metrics by the micro-batch that it saw first."""
    _PRIVATE.require(collection, "_enable_compute_groups", "_compute_groups_create_state_ref")
    if collection._enable_compute_groups:
        _PRIVATE.require(collection, "_groups_checked", "_groups")
        collection._compute_groups_create_state_ref(copy=True)
        vars(collection).update(_enable_compute_groups=False, _groups_checked=False, _groups={})


def _empty(metric: Any) -> dict[str, Any]:
    return {
        key: default.to(metric.device, copy=True) if isinstance(default, Tensor) else []
        for key, default in metric._defaults.items()
    }


def _swap(metric: Any, count: int, state: dict[str, Any]) -> tuple[int, Any]:
    old = metric._update_count, {key: getattr(metric, key) for key in state}
    vars(metric).update(state, _update_count=count, _computed=None)
    return old


def _merge(metric: Any, count: int, state: dict[str, Any]) -> None:
    target_device = "cpu" if metric.compute_on_cpu else metric.device
    for key, new in state.items():
        if isinstance(old := getattr(metric, key), list):
            old += tree_map_only(Tensor, lambda one: one.to(target_device), new)
        else:
            setattr(metric, key, _MERGES[metric._reductions[key].__name__](old, new.to(old.device)))
    _keep_local(metric)
    metric._update_count += count


def _keep_local(metric: Any) -> None:
    """The metric holds all samples, and a gather in `compute` would count each several times."""
    vars(metric).update(sync_on_compute=False, _to_sync=False, _computed=None)
