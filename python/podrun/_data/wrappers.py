"""What the program has put round a loader, as far as a resume needs to know."""

import ctypes
import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

_ONE_FOR_ONE = (zip, map, tuple, enumerate, itertools.islice)
_DEPTH = 4


class Caller(NamedTuple):
    site: int
    """Tells the program's loops apart: a hash of the call stack."""
    is_for: bool
    """Whether it is a `for` statement that asks for the batch."""
    wrappers: list[FrameType]
    """The generators and iterators between that and the loader."""


def caller() -> Caller:
    """Of the function that calls this."""
    frames = list(_outwards(sys._getframe(2)))
    wrappers = list(itertools.takewhile(_is_wrapper, frames))
    loop = frames[len(wrappers)]
    # A wrapper that reads ahead does so from several of its lines.
    site = hash(tuple((one.f_code, _is_wrapper(one) or one.f_lineno) for one in frames))
    return Caller(site, dis.opname[loop.f_code.co_code[loop.f_lasti]] == "FOR_ITER", wrappers)


def is_cycled(batches: object) -> bool:
    return any(isinstance(one, itertools.cycle) for one in gc.get_referrers(batches))


def continue_counts(batches: object, wrappers: list[FrameType], done: int) -> None:
    """Makes each `enumerate` round a resumed pass count the `done` batches that it will not see."""
    iterators = [
        batches,
        *(one.f_locals.get("self") for one in wrappers if one.f_code.co_name == "__next__"),
    ]

    def leads_here(iterator: Any, depth: int) -> bool:
        if any(iterator is one for one in iterators if one is not None):
            return True
        if type(iterator) is GeneratorType:
            return iterator.gi_frame in wrappers
        inner = gc.get_referents(iterator) if depth and type(iterator) in _ONE_FOR_ONE else ()
        return any(leads_here(one, depth - 1) for one in inner)

    for counter in [one for one in gc.get_objects() if type(one) is enumerate]:
        start = _index(counter)
        # With any other start, the program has counted them itself.
        if (start == 0 or start == 1 < done) and leads_here(counter, _DEPTH):
            # CPython has no setter. The index is the first field, and is read after the item.
            field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
            if field.value == start:
                field.value += done


def _index(counter: Any) -> int:
    return int(counter.__reduce__()[1][1])


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_wrapper(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"
