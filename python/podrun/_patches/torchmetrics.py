"""Gives the TorchMetrics objects that a function updates the samples of all instances.

Each micro-batch updates a metric from its empty state. Those states are then merged on every
instance, in the order of the micro-batches. TorchMetrics has no public way to swap a state.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from podrun import _native
from podrun._patches import PrivateNames
from podrun._patches.torch import tree_map_only

States: TypeAlias = dict[int, dict[str, tuple[int, dict[str, Any]]]]
"""By micro-batch and by a metric's name: its number of updates, and its state."""
_PRIVATE = PrivateNames("torchmetrics", "a metric inside the function")
_MERGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
    "dim_zero_cat": lambda old, new: torch.cat([old, new]),
}


class MetricMerger:
    def __init__(self, metrics: dict[str, Any], modules: Iterable[object]) -> None:
        self.job, self.states = _native.members(), States()
        self._all = metrics
        for metric in metrics.values():
            _PRIVATE.require(metric, "_defaults", "_reductions", "_update_count", "_computed")
            _PRIVATE.require(metric, "_to_sync")
        self._mergeable = {name: one for name, one in self._all.items() if _is_mergeable(one)}
        self.serial_reason = next((f"the function may update {name}" for name in self._all), None)
        for module in modules if metrics else ():
            if isinstance(module, sys.modules["torchmetrics"].MetricCollection):
                _disable_compute_groups(module)

    @contextmanager
    def isolated(self, micro_batch: int | None) -> Iterator[None]:
        """Collects the metrics' updates in this block for `merge`, or with None drops them."""
        metrics = self._all if micro_batch is None else self._mergeable
        held = {name: _swap(metric, 0, _empty(metric)) for name, metric in metrics.items()}
        counts = {name: one._update_count for name, one in self._all.items() if name not in held}
        try:
            yield
        finally:
            found = {name: _swap(metrics[name], *state) for name, state in held.items()}
        for name, count in counts.items():
            if self._all[name]._update_count != count:
                self._check_unmerged(name)
        if micro_batch is not None and (updated := {k: v for k, v in found.items() if v[0]}):
            self.states[micro_batch] = tree_map_only(Tensor, lambda t: t.detach().cpu(), updated)

    def merge(self, parts: Iterable[States]) -> None:
        states = {index: of_one for part in parts for index, of_one in part.items()}
        for index in sorted(states):
            for name, (count, state) in states[index].items():
                if (metric := self._mergeable.get(name)) is not None:
                    _merge(metric, count, state)

    def keep_local(self) -> None:
        """Stops all gathering in `compute`, for a loop whose instances all see the same samples."""
        for metric in self._mergeable.values():
            _keep_local(metric)

    def _check_unmerged(self, name: str) -> None:
        # With a process group, the metric gathers by itself.
        if self.job.num_instances > 1 and not torch.distributed.is_initialized():
            raise NotImplementedError(
                f"{name} would see only this instance's share, since podrun cannot merge the "
                'states of this metric; call torch.distributed.init_process_group("podrun") '
                "first, so that its `compute` gathers them on all instances"
            )


def _is_mergeable(metric: Any) -> bool:
    keys = (key for key in metric._reductions if not isinstance(metric._defaults[key], list))
    return all(getattr(metric._reductions[key], "__name__", "") in _MERGES for key in keys)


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


def _swap(metric: Any, count: int, state: dict[str, Any]) -> tuple[int, dict[str, Any]]:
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
