"""Makes every micro-batch start from the step's state, whatever the function changes.

Most functions change nothing, so the snapshot is compared after a function's first micro-batch,
and then once in each step. After a change, *strict* mode compares and restores it after every
micro-batch. A change that shows only at a step's end makes all instances retry that step.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from podrun import _native
from podrun._patches.torchmetrics import MetricMerger
from podrun._training import consistency, messages
from podrun._training.batch import MicroBatch
from podrun._training.loss_sums import LossOutput
from podrun.torch import _gradients, _updates
from podrun.torch._input_copies import copied
from podrun.torch._model import ModelInfo, statistics_of
from podrun.torch._probes import FunctionHistory, Probes, ambiguity_of, is_simple, tensors_in
from podrun.torch._reachable import Reachable, scopes_of
from podrun.torch._snapshot import MISSING, Change, InPlaceWrite, Refill, Snapshot
from podrun.torch._updates import Update
from podrun.torch._user_generators import UserGenerators


class StepChanges(NamedTuple):
    """What an instance tells the others after a training step."""

    updates: dict[int, dict[str, Update]]
    retry_reason: str | None


class StateGuard:
    """Guards the state during one step. `rerun` computes a micro-batch's forward pass."""

    def __init__(
        self,
        info: ModelInfo,
        reachable: Reachable,
        history: FunctionHistory,
        rerun: Callable[[MicroBatch], LossOutput],
        is_training: bool,
    ) -> None:
        self._reachable, self._history, self._rerun = reachable, history, rerun
        self._is_training, self._device = is_training, info.original.device
        self.metrics = MetricMerger(reachable.metrics, reachable.modules.values())
        history.num_steps += 1
        self._is_thorough = not history.is_checked or consistency.is_due(history.num_steps)
        # `Statistics` combines the model's own statistics. Other models' are left as they were.
        left_out = {*map(id, info.original.statistics)}
        self.watched = self._external_modules(info)
        for name, module in reachable.modules.items():
            if module not in self.watched:
                left_out.update(map(id, statistics_of(module)))
            _add_known_changes(name, module, history)
        self._start = self._snapshot(left_out)
        self._generators = UserGenerators(reachable.generators if self._is_thorough else {})
        self._clone_snapshots: list[Snapshot] = []
        self._updates: dict[int, dict[str, Update]] = {}
        self._latest: dict[str, Update] = {}
        self._has_changed, self._began_strict = False, bool(history.strict_reason)
        info.on_copy = self._watch_clones

    @property
    def _probes(self) -> Probes:
        return Probes(self._history, self._reachable, self._run, self.discarded)

    def _external_modules(self, info: ModelInfo) -> set[nn.Module]:
        external = {*self._reachable.modules.values()} - {*info.modules.values()}
        models = _gradients.managed_models if external else ()
        return external - {module for model in models for module in model.modules()}

    def _snapshot(self, left_out: Collection[int] = ()) -> Snapshot:
        scopes, containers = self._reachable.scopes, self._reachable.containers
        # After the first step, the optimizer's state has taken the room for a copy of the weights.
        written, is_first = self._history.written, self._history.num_steps == 1
        return Snapshot(
            scopes, containers, written, left_out, self._is_thorough, copies_weights=is_first
        )

    def _watch_clones(self, clones: dict[nn.Module, nn.Module]) -> None:
        names = ((name, clones.get(module)) for name, module in self._reachable.modules.items())
        pairs = [(name, clone) for name, clone in names if clone is not None]
        scopes = [one for name, clone in pairs for one in scopes_of(name, clone, "model")[:2]]
        statistics = {id(one) for _, clone in pairs for one in statistics_of(clone)}
        self._clone_snapshots.append(Snapshot(scopes, [], left_out=statistics, has_contents=False))

    @property
    def serial_reason(self) -> str | None:
        """Why the replicas must run in turn."""
        history = self._history
        return history.strict_reason or history.serial_reason or self.metrics.serial_reason

    @property
    def is_strict(self) -> bool:
        return bool(self._history.strict_reason) or not self._history.is_checked

    @contextmanager
    def around(self, micro_batch: MicroBatch | None) -> Iterator[None]:
        """Wraps a micro-batch that runs while no other does."""
        if micro_batch is None:
            yield
            return
        input_copy = self.is_strict and replace(micro_batch, data=copied(micro_batch.data))
        with self.metrics.isolated(micro_batch.index):
            yield
        if input_copy:
            self._record_changes(input_copy)
            self._history.is_checked = True

    @contextmanager
    def discarded(self) -> Iterator[Snapshot]:
        """Wraps a call of the function, and undoes all its changes."""
        before = self._snapshot()
        try:
            with self.metrics.isolated(None):
                yield before
        finally:
            before.restore()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Wraps a recomputed forward pass: it sees the step's values, and leaves no trace."""
        changes = self._start.changes(self._history.ignored) if self.is_strict else []
        changes = [one for one in changes if one.scope.kind != "other"]
        try:
            with self.metrics.isolated(None):
                for change in changes:
                    change.undo()
                yield
        finally:
            for change in changes:
                change.redo()

    def dry_run(self, micro_batch: MicroBatch) -> LossOutput:
        with self.discarded():
            return self._run(micro_batch)

    def _run(self, micro_batch: MicroBatch) -> LossOutput:
        return self._rerun(replace(micro_batch, data=copied(micro_batch.data)))

    def finish(self) -> str | None:
        """Returns a reason to retry, if the function changed anything since the last check."""
        self._generators.warn_of_draws()
        history = self._history
        snapshots = (self._start, *self._clone_snapshots)
        late = [one for snapshot in snapshots for one in snapshot.changes(history.ignored)]
        # If the step began in strict mode, only another thread can have changed something unseen.
        late = [one for one in late if self._is_tracked(one) and not self._began_strict]
        for change in late:
            _check_undoable(change)
        history.written.update(one.name for one in late if isinstance(one, InPlaceWrite))
        if not late:
            if history.strict_reason and history.may_relax and not self._has_changed:
                history.strict_reason, history.may_relax = None, False
            return None
        cause = history.strict_reason = f"the function changes {late[0].name}"
        if not self._is_training:
            for change in (one for one in late if one.scope.kind == "model"):
                change.undo()
        return cause

    def step_changes(self, retry_reason: str | None) -> StepChanges | None:
        return StepChanges(self._updates, retry_reason) if self._updates or retry_reason else None

    def roll_back(self, cause: str | None = None) -> None:
        """Undoes all that the step has changed. With `cause`, the retry is in strict mode."""
        self._start.restore()
        self._history.strict_reason = cause or self._history.strict_reason

    def apply(self, step_changes: list[StepChanges]) -> None:
        if updates := {index: one for part in step_changes for index, one in part.updates.items()}:
            _updates.apply(self._reachable, updates, self._device)

    def _record_changes(self, micro_batch: MicroBatch) -> None:
        history = self._history
        changes = self._start.changes(history.ignored)
        writes = (one for one in changes if isinstance(one, InPlaceWrite))
        history.written.update(one.name for one in writes if one.old is not MISSING)
        changes = [one for one in changes if self._is_tracked(one)]
        if not changes:
            return
        for change in changes:
            _check_undoable(change)
            change.undo()
        maybe_scratch = [one for one in changes if self._may_be_scratch(one)]
        read = self._probes.read_later(maybe_scratch, micro_batch)
        for change in maybe_scratch:
            if change not in read:
                change.redo()
                self._ignore(change)
        state = [one for one in changes if one.name not in history.ignored]
        if not state:
            return
        for change in state:
            history.probed.add((change.name, "effect"))
        if self._is_training:
            self._probes.classify(state, micro_batch)
            self._updates[micro_batch.index] = {one.name: self._update(one) for one in state}
        if not history.strict_reason:
            effect = "each step combines the micro-batches' changes"
            effect = effect if self._is_training else "`evaluate` leaves it as it was"
            messages.note(f"the function changes {state[0].name}; {effect}")
        self._has_changed, history.strict_reason = True, f"the function changes {state[0].name}"

    def _update(self, change: Change) -> Update:
        """Reuses the last update if equal, as for an average of the weights, so it is sent once."""
        update = Update.of(change, self._reachable, change.name in self._history.indexed)
        is_count = change.name in self._history.counts and ambiguity_of(change) == "count"
        if is_count or change.name in self._history.sums:
            update = update._replace(is_count=True)
        update = update._replace(extreme=self._history.extremes.get(change.name, 0))
        latest = self._latest.get(change.name)
        self._latest[change.name] = latest if latest and latest.equals(update) else update
        return self._latest[change.name]

    def _is_tracked(self, change: Change) -> bool:
        """Returns False, and ignores it from now on, for a plain collection of results."""
        if change.scope.kind != "other":
            return True
        if isinstance(change, Refill):
            may_be_read = any(one.ndim for one in tensors_in(change.newest()))
        else:
            is_numeric = isinstance(change.new, Tensor | np.ndarray | np.number | int | float)
            may_be_read = change.old is not MISSING and is_numeric
        is_state = (change.name, "effect") in self._history.probed
        if is_state or (may_be_read and self._is_training):
            return True
        self._ignore(change)
        return False

    def _ignore(self, change: Change) -> None:
        history, is_container = self._history, isinstance(change, Refill)
        history.ignored.add(change.name)
        history.written.discard(change.name)
        newest = change.newest() if isinstance(change, Refill) else []
        has_graph = any(one.grad_fn for one in tensors_in(newest))
        # Threads can safely append to one list, but their reads and writes of a value would race.
        may_race = change.scope.is_shared and (has_graph or not is_container)
        if isinstance(change, InPlaceWrite) or may_race:
            reason = f"the function writes to {change.name}, which threads would share"
            history.serial_reason = reason
        is_result = change.scope.kind == "other" or not self._is_training
        if is_result and not change.scope.is_shared:
            # A model's own containers also hold caches, and terms of the loss.
            are_numbers = {*map(type, newest or [change.new])} <= {int, float}
            is_list = is_container and type(change.new) in (list, set)
            has_grown = is_list and len(change.new) > _length(change.old)
            is_result = (
                change.scope.kind == "other" and (are_numbers or has_grown) and not has_graph
            )
            if is_result:
                reason = f"the function adds to {change.name}, of which each thread has a copy"
                history.serial_reason = reason
        if is_result and _native.members().num_instances > 1:
            holders = (
                it for it in self._reachable.containers if it.content is change.scope.entries
            )
            name = next((it.name for it in holders), change.name.removesuffix("[...]"))
            messages.note(
                f"the function collects into {name}, which on each instance sees only that one's "
                "share; return sums from the function instead, or get the outputs of all samples "
                "from `predict`"
            )

    def _may_be_scratch(self, change: Change) -> bool:
        """Whether the change may be scratch space or a collected result, and not state."""
        if (change.name, "effect") in self._history.probed and is_simple(change):
            return False
        if self._is_training:
            return change.scope.kind == "other" or not is_simple(change)
        return change.scope.kind != "model"


def _add_known_changes(name: str, module: nn.Module, history: FunctionHistory) -> None:
    """Records in `history` what PyTorch's own layers are known to change."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        history.written.add(f"{name}.weight")
    # Weight norm, spectral norm and pruning compute an attribute anew before each call.
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils."):
            key = getattr(hook, "name", None) or getattr(hook, "_tensor_name", "")
            history.ignored.add(f"{name}.{key}")
    if isinstance(module, nn.RNNBase):
        history.ignored.update(f"{name}._flat_weight{end}" for end in ("s", "s[...]", "_refs"))


def _check_undoable(change: Change) -> None:
    if isinstance(change, InPlaceWrite) and change.old is MISSING:
        raise NotImplementedError(
            f"the function writes to {change.name} in place, which is too large to keep a copy of "
            "for each micro-batch to start from; assign a new tensor to it, or make the change "
            "between steps"
        )


def _length(old: Any) -> int:
    """Takes that of a `Refill`."""
    return old if isinstance(old, int) else len(old)
