"""Adds up what the user's function returns, without rounding."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import podrun
from podrun import _native
from podrun._training import consistency, messages

Fetch: TypeAlias = Callable[[list[Any]], list[Any]]
"""Brings values from a device, with one wait for all of them."""
MEAN_FOR_SUM = (
    "the function returns a mean over the samples or tokens that it counts, where podrun takes "
    "their sum, so the loss and the gradients would be too small by that count"
)


class LossOutput(NamedTuple):
    sums: dict[str | None, Any]
    """A single sum has the name None."""
    weight: Any
    """The count of samples or tokens that the function returned."""
    outputs: Any = None
    """What a function returned that gives its samples' outputs, and no sums."""

    @property
    def loss(self) -> Any:
        if None not in self.sums and "loss" not in self.sums:
            names = list(self.sums)
            raise TypeError(f'the function returned the sums {names}; one must be named "loss"')
        return self.sums.get(None, self.sums.get("loss"))


def parse(returned: object) -> LossOutput:
    if not (isinstance(returned, tuple | list) and len(returned) == 2):
        type_name = type(returned).__name__
        kind = "one array" if "Tracer" in type_name else f"a {type_name}"
        raise TypeError(
            f"the function returned {kind}; return two values: a sum over the micro-batch (or a "
            "dictionary of sums), and the count of samples or tokens in it"
        )
    sums, count = returned
    named = {str(name): one for name, one in sums.items()} if isinstance(sums, Mapping) else None
    output = LossOutput({None: sums} if named is None else {**named}, count)  # type: ignore[dict-item]
    labelled = [(f"sum {name!r}" if name else "sum", one) for name, one in output.sums.items()]
    for label, value in (*labelled, ("count", count)):
        if not (isinstance(value, Real) or math.prod(getattr(value, "shape", (0,))) == 1):
            found = f"of shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)
            raise TypeError(f"the function's {label} is {found}; it must be one number")
    return output


class Totals(NamedTuple):
    """What all instances know after a step or an evaluation."""

    sums: dict[str | None, float]
    weight: float
    num_micro_batches: int
    payloads: list[Any]
    is_witness_equal: bool
    metrics: list[float]
    counts: list[int]

    @property
    def means(self) -> Any:
        weight = self.weight or math.nan
        means = {name: total / weight for name, total in self.sums.items()}
        return means.get(None, means or math.nan)


class LossSums:
    """`names` are those of the sums in the last step, on all instances alike. It is kept so."""

    def __init__(self, fetch: Fetch | None = None, names: list[str | None] | None = None) -> None:
        self._fetch, self._names = fetch, [] if names is None else names
        self._pending: list[LossOutput] = []
        self._sums = defaultdict[str | None, _native.Metrics](lambda: _native.Metrics(1))
        self._weight, self._num_micro_batches = _native.Metrics(1), 0
        self.has_empty = False
        """Whether a micro-batch had a count of 0, as of the last `flush`."""

    def add(self, output: LossOutput) -> None:
        """Any thread may call it. It does not wait for a GPU."""
        sums = {name: _detached(value) for name, value in output.sums.items()}
        self._pending.append(LossOutput(sums, _detached(output.weight)))

    def flush(self) -> None:
        for sums, count, _ in numbers_of(self._pending, self._fetch):
            self._weight.add([count])
            self.has_empty |= count == 0
            for name, number in sums.items():
                # A mean of nothing, times its count of 0, is NaN.
                self._sums[name].add([0.0 if count == 0 and math.isnan(number) else number])
        self._num_micro_batches += len(self._pending)
        self._pending.clear()

    def totals(
        self,
        job: podrun.Job,
        subject: tuple[str, str],
        payload: object = None,
        witness: object = None,
        metrics: _native.Metrics | None = None,
        counts: Sequence[int] = (),
    ) -> Totals:
        """A collective call, which is one message of integers unless an instance has more to say.

        Args:
            subject: What all instances must agree on, and this one's value. See `check_equal`.
            payload: Goes to all instances, if it is true.
            witness: Is compared between the instances.
            metrics: Are summed too, and so are `counts`.
        """
        self.flush()
        own_names, payloads = {*self._sums}, list[Any]()
        has_news = bool(payload or messages.pending or own_names.difference(self._names))
        digests = [consistency.digest(subject), consistency.digest(witness)]

        def exchange() -> tuple[list[list[float]], list[int]]:
            sums = [metrics or _native.Metrics(0), self._weight, *map(self._sum_of, self._names)]
            has_names = [name in own_names for name in self._names]
            numbers = [*digests, has_news, self._num_micro_batches, *has_names, *counts]
            return _native.Metrics.totals(job, sums, numbers)

        sums, numbers = exchange()
        are_equal = [numbers[at] == own * job.num_instances for at, own in enumerate(digests)]
        if numbers[2] or not are_equal[0]:
            payloads, of_all = consistency.share_news(job, subject, payload, own_names)
            names = sorted({name for of_one in of_all for name in of_one}, key=str)
            if names != self._names:
                self._names[:] = names
                sums, numbers = exchange()
        of_metrics, (weight,), *of_names = sums
        rest = iter(numbers[4:])
        found = zip(self._names, of_names, rest, strict=False)
        named = {name: total for name, (total,), is_there in found if is_there}
        return Totals(named, weight, numbers[3], payloads, are_equal[1], of_metrics, [*rest])

    def _sum_of(self, name: str | None) -> _native.Metrics:
        return self._sums.get(name) or _native.Metrics(1)


def numbers_of(outputs: list[LossOutput], fetch: Fetch | None) -> list[LossOutput]:
    """Turns the sums and the counts into floats."""
    values = [value for one in outputs for value in (*one.sums.values(), one.weight)]
    numbers = map(_number, fetch(values) if fetch and values else values)
    return [
        LossOutput(dict(zip(one.sums, numbers, strict=False)), next(numbers)) for one in outputs
    ]


def _detached(value: Any) -> Any:
    return value.detach() if hasattr(value, "detach") else value


def _number(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)
