"""Tells instances that hold different data from a data set that draws from its own generator.

All instances read the same micro-batch, with the global generators seeded alike. A part that
differs between them is read again, several times. If an instance then disagrees with itself, the
data set is random: training is right, and cannot be repeated. If none does, the data differs.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

import podrun
from podrun import _exchange
from podrun._training import messages
from podrun._values import checksums, encoding, kinds

Digests: TypeAlias = dict[str, int]
"""A checksum of each part of a micro-batch, by its path."""
# A sample with a random flip reads the same this many times in only one of 30,000 cases.
REREADS = 16
_DEPTH = 8
SAME_DATA = (
    "give each instance the whole data set, in one order: sort what comes from a set or a "
    "directory, and seed all alike (torch.manual_seed, numpy.random.seed, random.seed) before the "
    "data is made or split"
)
OWN_GENERATOR = (
    "the data set or its collator has a random generator of its own, or changes as it is read, so "
    "the bits may follow the layout and may not repeat; draw from the global generators, which "
    "podrun seeds for each micro-batch"
)


def parts(value: Any, path: str = "", depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if kinds.is_scalar(value) or kinds.is_array(value) or not depth:
        yield path, value
    elif hasattr(value, "__array_interface__"):
        yield path, np.asarray(value)
    elif isinstance(value, list | tuple) and all(map(kinds.is_scalar, value)):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from parts(item, f"{path}[{key!r}]", depth - 1)
    else:
        fields = (encoding.fields if encoding.is_record(value) else encoding.attributes_of)(value)
        for name, item in fields.items():
            yield from parts(item, f"{path}.{name}", depth - 1)


def digests(data: Any) -> Digests:
    return {path: _digest(part) for path, part in parts(data)}


def digest(data: Any) -> int:
    return zlib.crc32(repr(sorted(digests(data).items())).encode())


def _digest(part: Any) -> int:
    if kinds.is_array(part):
        return checksums.whole(part)
    values = part if isinstance(part, list | tuple) else [part]
    return zlib.crc32(repr([_portable(one) for one in values if kinds.is_scalar(one)]).encode())


def _portable(value: Any) -> Any:
    """Drops the folder of a path, since hosts may keep the same files in different folders."""
    return os.path.basename(value) if isinstance(value, str) and value.startswith("/") else value


def _differing(all_digests: Iterable[Digests]) -> set[str]:
    first, *others = all_digests
    return {path for other in others for path, _ in first.items() ^ other.items()}


def reread(load: Callable[[], Any]) -> tuple[list[Digests], dict[str, Any]]:
    """The digests of several reads, and the last read's floating-point parts."""
    found = [digests(load()) for _ in range(REREADS - 1)]
    data = load()
    numbers = {path: array for path, part in parts(data) if (array := _floats(part)) is not None}
    return [*found, digests(data)], numbers


def _floats(part: Any) -> Any:
    if kinds.is_tensor(part):
        is_dense = str(part.layout) == "torch.strided" and not part.is_nested
        is_usable = is_dense and part.is_floating_point()
        return part.detach().cpu().float().numpy() if is_usable else None
    return np.asarray(part) if kinds.is_array(part) and part.dtype.kind == "f" else None


class Comparison:
    def __init__(self, job: podrun.Job) -> None:
        self._job = job
        self._explained: set[str] = set()
        """Parts that differ for a reason that does no harm."""

    def check(
        self,
        found: Sequence[Digests],
        read_again: Callable[[int], tuple[list[Digests], dict[str, Any]]],
    ) -> None:
        """Compares the digests of some micro-batches. A slow instance may have read fewer."""
        gathered = _exchange.all_gather(self._job, found)
        for index, of_one in enumerate(zip(*gathered, strict=False)):
            if suspects := _differing(of_one) - self._explained:
                self._explain(suspects, of_one, *read_again(index))

    def _explain(
        self,
        suspects: set[str],
        first: Sequence[Digests],
        again: list[Digests],
        numbers: dict[str, Any],
    ) -> None:
        job = self._job
        own = _differing([first[job.instance], *again])
        if random := set().union(*_exchange.all_gather(job, own)):
            messages.not_repeatable(OWN_GENERATOR)
            self._explained |= random
        for path in sorted(suspects - random):
            theirs, ours = _exchange.broadcast(job, numbers.get(path)), numbers.get(path)
            if not all(_exchange.all_gather(job, _are_close(ours, theirs))):
                other = [one.get(path) == first[0].get(path) for one in first].index(False)
                raise podrun.MismatchError(
                    f"the instances differ in their data: instances 0 and {other} read the same "
                    f"samples, and got different values in micro_batch{path}; {SAME_DATA}"
                )
            messages.not_repeatable(
                "the instances round differently as they load the data, so the bits depend on "
                "the layout; give them the same processors and libraries"
            )
            self._explained.add(path)


def _are_close(ours: Any, theirs: Any) -> bool:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return False
    scale = float(np.nanmax(np.abs(theirs), initial=0, where=np.isfinite(theirs)))
    return bool(np.allclose(ours, theirs, rtol=1e-5, atol=1e-6 * min(scale, 1), equal_nan=True))
