"""What a loader hands to the replicas."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NoReturn

import podrun
from podrun import _native, _phases, _recovery

NO_RELOAD = "a stream cannot read again what the dead instance had read"
_NOT_UNPACKED = (
    "a Batch is spread over the instances, and cannot be unpacked; hand it on whole, and unpack "
    "each micro-batch in your loss function, or in a loop over `replicas.micro_batches(batch)`"
)
_NOT_MOVED = (
    "a Batch needs no move, since each micro-batch comes on its replica's device; drop this"
)
is_evaluating = ContextVar("is_evaluating", default=False)
"""Whether an evaluation is asking for the next batch."""


@dataclass(frozen=True)
class MicroBatch:
    index: int
    seed: int
    data: Any
    num_samples: int = 0
    """Only PyTorch's loader sets this."""
    samples: Sequence[Any] = ()
    """Their indices in the data set, if it has any."""


@dataclass(repr=False, eq=False)
class Batch:
    """One step's global batch. It holds this instance's part of it."""

    num_samples: int
    """Samples over all instances."""
    _epoch: int
    _step: int
    _num_micro_batches: int
    _max_micro_batches: int
    _micro_batches: dict[int, MicroBatch]
    """This instance's micro-batches. One for which a stream had nothing left is missing."""
    _seed: int = 0
    _uses: int = 0
    _check: Callable[[], None] | None = None
    """Compares the instances' data. It is collective, so it runs on the loop's own thread."""
    _on_use: Callable[["Batch", bool], None] | None = None
    """Tells the loader of a use, and whether that trains."""
    _weight: Any = None
    """One of JAX's arrays that this use trains."""
    _share: range | None = None
    """This instance's micro-batches, once they have been dealt out in turn."""
    _group: int = field(default_factory=lambda: _recovery.state.number)
    """The group for which `_micro_batches` are this instance's."""
    _reload: Callable[[], dict[int, MicroBatch]] | None = None
    """Loads those that fall to this instance now. A stream cannot."""

    def _fit(self) -> None:
        if self._group != _recovery.state.number:
            if self._reload is None:
                _recovery.end(NO_RELOAD)
            self._micro_batches, self._group = self._reload(), _recovery.state.number

    def _shares(self, job: podrun.Job) -> list[range]:
        """Returns the micro-batches of each of this instance's replicas."""
        if self._share is not None:
            return [self._share]
        return _native.Schedule(job, self._num_micro_batches).shares()

    def _run_check(self) -> None:
        check, self._check = self._check, None
        if check and self._group == _recovery.state.number:
            _recovery.optional(check)

    def _begin_use(self, is_training: bool, weight: Any = None) -> None:
        """Call it first in a step, since a checkpoint may be saved or read here."""
        self._run_check()
        if self._on_use:
            self._weight = weight
            self._on_use(self, is_training)
            self._weight = None
        _phases.enter(_phases.COMPUTE if is_training else _phases.OTHER)

    def _seeded_micro_batches(self) -> dict[int, MicroBatch]:
        """Seeds them anew for each use of the batch, as a GAN's two steps on one batch expect."""
        use, self._uses = self._uses, self._uses + 1
        return {
            index: replace(one, seed=_native.seed(one.seed, "computing", (use,)))
            for index, one in self._micro_batches.items()
        }

    def _seed_of_whole(self) -> int:
        """Returns a seed for this use's work on the whole batch, the same on all instances."""
        return _native.seed(self._seed, "computing", (self._epoch, self._step, self._uses, 0))

    def __repr__(self) -> str:
        return f"<Batch: step {self._step} of epoch {self._epoch}>"

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(_NOT_UNPACKED)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            fixes = dict.fromkeys(["to", "cuda", "cpu"], _NOT_MOVED)
            fix = (fixes | dict.fromkeys(["items", "values", "get"], _NOT_UNPACKED)).get(name)
            raise AttributeError(fix or f"a Batch has no attribute {name!r}")


@contextmanager
def inside_micro_batch(is_inside: bool = True) -> Iterator[None]:
    """Makes a collective call on this thread an error, or with False allows it again."""
    before = _native.set_in_micro_batch(is_inside)
    try:
        yield
    finally:
        _native.set_in_micro_batch(before)


def for_evaluation(batches: Batch | Iterable[Batch]) -> Iterator[Batch]:
    """Yields `batches` so that the pass does not count as an epoch of training."""
    remaining = iter([batches] if isinstance(batches, Batch) else batches)
    while True:
        token = is_evaluating.set(True)
        try:
            batch = next(remaining)
        except StopIteration:
            return
        finally:
            is_evaluating.reset(token)
        if isinstance(batch, Batch):
            batch._begin_use(is_training=False)
        yield batch


def local_range(job: podrun.Job, num_micro_batches: int) -> range:
    shares = _native.Schedule(job, num_micro_batches).shares()
    return range(shares[0].start, shares[-1].stop)
