"""The one training step, under PyTorch, Keras and JAX. It is told of gradients, and owns no loop.

    with steps.begin(batch, shapes, dtype) as step:
        step.submit(micro_batch, values)  # for each of the instance's micro-batches
        totals = step.finish()
        gradients = step.quotients(entries, totals.weight)

It changes nothing of the model, so a caller that drops its results can repeat it.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import podrun
from podrun import _native, _phases, _recovery
from podrun._training import consistency, messages
from podrun._training.batch import Batch
from podrun._training.loss_sums import Fetch, LossSums, Totals
from podrun._training.reducer import NoReducer, Reducer, Shape, Values

_IS_PLAIN = 'accumulation="plain" gives other bits on fewer instances'
NewReducer: TypeAlias = Callable[[podrun.Job, list[Shape], str, _native.Schedule], Reducer]


def is_exact(accumulation: str) -> bool:
    if accumulation not in ("exact", "plain"):
        raise ValueError(f'there is no accumulation {accumulation!r}; give "exact" or "plain"')
    return accumulation == "exact"


def sum_type(arrays: Sequence[Any]) -> str:
    return "float64" if any(one.dtype == "float64" for one in arrays) else "float32"


class Steps:
    """The steps of one model, which share a reducer and its buffers.

    With `agrees_first`, the instances compare their steps before they begin. NCCL needs that, since
    it hangs where calls differ. A reducer for which micro-batches `are_dealt` in turn has no cost
    that depends on the layout.
    """

    def __init__(
        self,
        job: podrun.Job,
        accumulation: str,
        new_reducer: NewReducer,
        fetch: Fetch | None = None,
        agrees_first: bool = False,
        are_dealt: bool = False,
    ) -> None:
        self._job, self._is_exact, self._new_reducer = job, is_exact(accumulation), new_reducer
        self._fetch, self._agrees_first = fetch, agrees_first
        self._are_dealt = are_dealt
        self._reducer: Reducer | None = None
        self._form: object = None
        self._max_micro_batches = self._checksum = 0
        self._loss_names: list[str | None] = []
        self._group = _recovery.state.number
        if not self._is_exact:
            _recovery.forbid_in_place(_IS_PLAIN)

    @contextmanager
    def begin(
        self, batch: Batch, shapes: list[Shape], dtype: str, details: str = ""
    ) -> Iterator["Step"]:
        """`details` are further things on which all instances must agree."""
        if self._group != _recovery.state.number:
            if not self._is_exact and shapes:
                _recovery.end(_IS_PLAIN)
            self._group, self._form = _recovery.state.number, None
            self._max_micro_batches, self._loss_names = 0, []
        if shapes:
            _phases.enter(_phases.COMPUTE)
        job, most = self._job, max(self._max_micro_batches, batch._max_micro_batches)
        if (form := (shapes, dtype, most)) != self._form:
            self._reducer, self._form, self._max_micro_batches = None, form, most
            self._checksum = zlib.crc32(repr(form).encode())
        count = batch._num_micro_batches
        title = f"{batch!r} ({details}micro-batches: {count}, shapes: {self._checksum:08x})"
        if self._agrees_first:
            consistency.check_equal(job, "their step", title)
        if self._reducer is None and not shapes:
            self._reducer = NoReducer()
        elif self._reducer is None:
            longest = _native.Schedule(job, most, self._is_exact)
            if not (self._are_dealt or self._group) and (cost := longest.cost_note()):
                messages.note(cost)
            self._reducer = self._new_reducer(job, shapes, dtype, longest)
        losses = LossSums(self._fetch, self._loss_names)
        step = Step(job, self._reducer, len(shapes), losses, title)
        try:
            self._reducer.begin(_native.Schedule(job, count, self._is_exact))
            yield step
        finally:
            self._reducer.end(step.is_finished)
            _phases.enter(_phases.OPTIMIZER if shapes else _phases.OTHER)


class Step:
    def __init__(
        self, job: podrun.Job, reducer: Reducer, num_entries: int, losses: LossSums, title: str
    ) -> None:
        self._job, self._reducer, self._title = job, reducer, title
        self._has_value = [0] * num_entries
        self.losses, self.is_finished = losses, False

    def submit(self, micro_batch: int, values: Values | None) -> None:
        """See `Reducer.submit`. None stands for all entries of a micro-batch that is empty."""
        values = dict.fromkeys(range(len(self._has_value))) if values is None else values
        for entry, value in values.items():
            if value is not None:
                self._has_value[entry] = 1
        self._reducer.submit(micro_batch, values)

    def finish(
        self, payload: object = None, witness: object = None, metrics: _native.Metrics | None = None
    ) -> Totals:
        """Waits for all instances. See `LossSums.totals` for the arguments."""
        is_training = bool(self._has_value)
        _phases.enter(_phases.COMMUNICATION if is_training else _phases.OTHER)
        self._reducer.finish()
        if is_training:
            # On a GPU, this is where the host first waits for the passes.
            _phases.enter(_phases.COMPUTE)
            self.losses.flush()
            _phases.enter(_phases.COMMUNICATION)
        subject = "their step", self._title
        totals = self.losses.totals(self._job, subject, payload, witness, metrics, self._has_value)
        self._has_value, self.is_finished = totals.counts, True
        return totals

    def quotients(self, entries: Sequence[int], divisor: float) -> list[Any]:
        """Returns each sum over `divisor`, or None where no micro-batch had a value."""
        filled = [entry for entry in entries if self._has_value[entry]]
        found = iter(self._reducer.quotients(filled, divisor or 1) if filled else ())
        return [next(found) if self._has_value[entry] else None for entry in entries]
