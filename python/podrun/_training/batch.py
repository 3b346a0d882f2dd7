"""What a loader hands to the replicas."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, NoReturn, Self

import podrun
from podrun import _native


@dataclass(frozen=True)
class MicroBatch:
    index: int
    seed: int
    data: Any
    num_samples: int = 0
    """Only PyTorch's loader counts them."""

    @classmethod
    def at(
        cls, seed: int, epoch: int, step: int, index: int, data: Any, num_samples: int = 0
    ) -> Self:
        return cls(index, _native.seed(seed, "computing", (epoch, step, index)), data, num_samples)


@dataclass(frozen=True, repr=False, eq=False)
class Batch:
    """One step's global batch. It holds this instance's part of it."""

    num_samples: int
    """Samples over all instances."""
    _epoch: int
    _step: int
    _num_micro_batches: int
    _max_micro_batches: int
    _micro_batches: dict[int, MicroBatch]
    """Those of this instance. One for which a stream had nothing left is missing."""
    _uses: Iterator[int] = field(default_factory=count)

    def _for_one_use(self) -> dict[int, MicroBatch]:
        """Each use draws anew, as a GAN's two steps on one batch expect."""
        use = next(self._uses)
        return {
            index: replace(one, seed=_native.seed(one.seed, "computing", (use,)))
            for index, one in self._micro_batches.items()
        }

    def __repr__(self) -> str:
        return f"<Batch: step {self._step} of epoch {self._epoch}>"

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(
            "a Batch is spread over the instances, and cannot be unpacked; hand it on whole, and "
            "unpack each micro-batch in your loss function"
        )


def own_share(job: podrun.Job, num_micro_batches: int) -> range:
    shares = _native.Schedule(job, num_micro_batches).shares()
    return range(shares[0].start, shares[-1].stop)
