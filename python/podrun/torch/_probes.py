"""Learns what a function's change means, by running the micro-batch again with and without it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from podrun._patches.torch import tree_leaves
from podrun._training.batch import MicroBatch
from podrun._training.loss_sums import LossOutput
from podrun.torch import _additions, _extremes
from podrun.torch._reachable import Reachable
from podrun.torch._snapshot import MISSING, Change, InPlaceWrite, Refill, Snapshot, is_dense
from podrun.torch._updates import is_real

_FIX = "return what it needs from the function, or gather it, and make the change between steps"
_SIMPLE = (type(None), bool, int, float, str, torch.Size, torch.device, torch.dtype)


@dataclass
class FunctionHistory:
    """What is known about one function's side effects."""

    num_steps: int = 0
    is_checked: bool = False
    strict_reason: str | None = None
    """Why the snapshot is compared after every micro-batch."""
    may_relax: bool = True
    """A cache is often filled only once, so the first step without a change ends strict mode."""
    serial_reason: str | None = None
    written: set[str] = field(default_factory=set)
    ignored: set[str] = field(default_factory=set)
    """Scratch space and collected results, on which no later micro-batch depends."""
    probed: set[tuple[str, str]] = field(default_factory=set)
    """The pairs of a name and a kind of probe that have been run."""
    indexed: set[str] = field(default_factory=set)
    counts: set[str] = field(default_factory=set)
    """Counts of samples or tokens, whose changes are added up."""
    sums: set[str] = field(default_factory=set)
    """The same for a count in a tensor or a float, and for the sums beside it."""
    extremes: dict[str, int] = field(default_factory=dict)
    """1 for a running maximum, and -1 for a minimum."""


class Probes:
    """`run` computes a forward pass, and `discarded` undoes all that its block changes."""

    def __init__(
        self,
        history: FunctionHistory,
        reachable: Reachable,
        run: Callable[[MicroBatch], LossOutput],
        discarded: Callable[[], AbstractContextManager[Snapshot]],
    ) -> None:
        self._history, self._reachable = history, reachable
        self._run, self._discarded = run, discarded

    def classify(self, state: list[Change], micro_batch: MicroBatch) -> None:
        """Notes in the history how to combine those changes, or refuses one."""
        self._check_combinable(state, micro_batch)
        self._find_extremes(state, micro_batch)
        for change in state:
            if isinstance(change, InPlaceWrite) and not is_real(change.new):
                self._find_table(change, micro_batch)

    def read_later(self, changes: list[Change], micro_batch: MicroBatch) -> list[Change]:
        """Returns the changes that give the next micro-batch another result."""

        def result(kept: list[Change]) -> str:
            with self._discarded():
                for change in kept:
                    change.redo()
                try:
                    return _summary(self._run(micro_batch))
                finally:
                    for change in kept:
                        change.undo()

        if not changes or (baseline := result([])) == result(changes):
            return []
        # A generator of the program's own gives another result in every call.
        if result([]) != baseline:
            return []
        return [one for one in changes if result([one]) != baseline] or changes

    def _check_combinable(self, state: list[Change], micro_batch: MicroBatch) -> None:
        for change in state:
            if not is_simple(change):
                raise NotImplementedError(
                    f"the function changes {change.name}, and its next call reads that, so the "
                    "result would follow the layout; keep it in a buffer of fixed shape, without "
                    f"a gradient, or {_FIX}"
                )
        self._find_sums(state, micro_batch)
        state = [one for one in state if one.name not in self._history.sums]
        ambiguities = {one.name: ambiguity for one in state if (ambiguity := ambiguity_of(one))}
        ambiguities = dict({*ambiguities.items()} - self._history.probed)
        if not ambiguities:
            return
        with self._discarded():
            try:
                growing = self._probe(state, ambiguities, micro_batch)
            finally:
                for change in state:
                    change.undo()
        # A queue's write index grows like a count, but it is read, or a queue changes beside it.
        are_counts = all(_is_whole_number(one.new) for one in state)
        if growing and (not are_counts or self.read_later(growing, micro_batch)):
            raise _refusal_of_growth(growing[0])
        self._history.counts.update(one.name for one in growing)
        self._history.probed.update(ambiguities.items())

    def _find_sums(self, state: list[Change], micro_batch: MicroBatch) -> None:
        """A count and the sums beside it must keep their ratio, so all are added up or none."""
        history = self._history
        unknown = [one for one in state if (one.name, "sum") not in history.probed]
        counts = [one for one in unknown if _additions.is_count(one, self._reachable.functions)]
        if are_whole := all(_is_whole_number(one.new) for one in state):
            # Without sums, `_probe` settles all but those that have grown by 1, like a call's.
            counts = [one for one in counts if not ambiguity_of(one)]
        alone = [] if counts else self._sums_without_count(unknown, state)
        if not (counts or alone):
            return
        history.probed.update((one.name, "sum") for one in counts + alone)

        def only_adds(change: Change, beside: list[Change] = state) -> bool:
            def changes_from(start: Any) -> dict[str, Any]:
                return self._changes_from(micro_batch, {change: start}) or {}

            return _additions.only_adds(change, beside, changes_from)

        sums = [*filter(only_adds, alone or (counts if are_whole else state))]
        for count in (one for one in counts if is_real(one.new) and one not in sums):
            if torch.as_tensor(count.new).numel() == 1 and only_adds(count, []):
                raise _refusal_of_growth(count)
        # A whole number that the loss reads, and that divides no sum, may be a place in a queue.
        with_sums = {one.scope.prefix for one in sums if is_real(one.new)}
        single = [one for one in sums if _is_whole_number(one.new)]
        single = [one for one in single if one in counts and one.scope.prefix not in with_sums]
        if {*counts} <= {*sums} and not self.read_later(single, micro_batch):
            history.sums.update(one.name for one in sums)

    def _sums_without_count(self, changes: list[Change], state: list[Change]) -> list[Change]:
        """A count of calls goes up once in a step, so a sum beside one must get the mean."""
        functions = self._reachable.functions
        sums = [it for it in changes if is_real(it.new) and _additions.follows_data(it, functions)]
        # This reads all the state, so it runs only while there is something to decide.
        grown = (one for one in state if _additions.whole_growth(one) == 1)
        return sums if sums and all(_additions.is_count(one, functions) for one in grown) else []

    def _find_extremes(self, state: list[Change], micro_batch: MicroBatch) -> None:
        history = self._history
        unknown = [one for one in state if (one.name, "extreme") not in history.probed]
        history.probed.update((one.name, "extreme") for one in unknown)
        unknown = [one for one in unknown if one.name not in history.sums | history.counts]
        probe = functools.partial(self._changes_from, micro_batch)
        history.extremes |= _extremes.signs_of(unknown, state, probe)

    def _find_table(self, change: InPlaceWrite, micro_batch: MicroBatch) -> None:
        """Tells a write to some integers or flags from a copy that leaves others as they were."""
        history, old, new = self._history, change.old, change.new
        is_known = (change.name, "table") in history.probed
        if (
            is_known
            or (old.shape, old.dtype) != (new.shape, new.dtype)
            or not (is_same := old == new).any()
        ):
            return
        history.probed.add((change.name, "table"))
        # Only values that it has held are sure to be valid, as for an index.
        first, second = old[~is_same][0], new[~is_same][0]
        start = torch.where(is_same, torch.where(old == first, second, first), old)
        found = self._changes_from(micro_batch, {change: start}) or {}
        if not found.get(change.name, start).equal(new):
            history.indexed.add(change.name)

    def _changes_from(
        self, micro_batch: MicroBatch, starts: Mapping[Change, Any]
    ) -> dict[str, Any] | None:
        # It may fail on a value that does not fit the other state, as a table's length.
        with suppress(Exception), self._discarded() as undone:
            for change, start in starts.items():
                replace(change, new=start).redo()
            self._run(micro_batch)
            return {one.name: one.new for one in undone.changes()}
        return None

    def _probe(
        self, state: list[Change], ambiguities: dict[str, str], micro_batch: MicroBatch
    ) -> list[Change]:
        """Returns the changes that recur in a second call, as those of a queue or a count do."""
        for change in state:
            change.redo()
        writes = (one for one in state if isinstance(one, InPlaceWrite))
        marked = [one for one in writes if ambiguities.get(one.name) == "zeros"]
        # Arithmetic turns -0.0 into +0.0, and an indexed write leaves it, which tells them apart.
        for change in marked:
            change.tensor.data.masked_fill_(change.tensor == 0, -0.0)
        with self._discarded() as before:
            self._run(micro_batch)
            for change in marked:
                if (change.tensor.signbit() & (change.tensor == 0)).any():
                    self._history.indexed.add(change.name)
            again = {one.name: ambiguity_of(one) for one in before.changes()}
        recurring = {name for name, why in ambiguities.items() if why == again.get(name) != "zeros"}
        return [one for one in state if one.name in recurring]


def _refusal_of_growth(change: Change) -> NotImplementedError:
    return NotImplementedError(
        f"the function adds to {change.name} in every call and computes from it, as for a queue "
        "or a running mean, which a step's micro-batches cannot share; keep plain sums beside a "
        f"count, and divide them where they are read, or {_FIX}"
    )


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def is_simple(change: Change) -> bool:
    """Whether its value can travel to the other instances."""
    return not isinstance(change, Refill) and all(
        type(leaf) is Tensor and is_dense(leaf) and not leaf.requires_grad
        if isinstance(leaf, Tensor)
        else type(leaf) in _SIMPLE or isinstance(leaf, np.number)
        for leaf in tree_leaves(change.new)
    )


def _is_whole_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not is_real(value)
    return type(value) is int


def ambiguity_of(change: Change) -> str | None:
    """Returns why a probe must decide how to combine the change: "shape", "zeros" or "count"."""
    old, new = change.old, change.new
    if old is MISSING or old is None or change.key == "num_batches_tracked":
        return None
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if old.shape != new.shape:
            return "shape"
        if is_real(new):
            is_partial = isinstance(change, InPlaceWrite) and new.is_floating_point()
            return "zeros" if is_partial and ((old == 0) & (new == 0)).any() else None
        is_tick = new.numel() == 1 and abs(int(new) - int(old)) <= 1
        return None if is_tick or torch.equal(old, new) else "count"
    if type(old) is type(new) is int:
        return "count" if abs(new - old) > 1 else None
    if isinstance(old, list | tuple | dict) and isinstance(new, list | tuple | dict):
        return "shape" if len(old) != len(new) else None
    return None


def _summary(output: LossOutput) -> str:
    arrays = [one.float().sum() for one in tensors_in(output.outputs) if not one.is_complex()]
    values = [*output.sums.values(), output.weight, *arrays]
    return repr([one.item() if hasattr(one, "item") else one for one in values])
