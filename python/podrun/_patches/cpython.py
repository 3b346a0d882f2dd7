"""Finds what wraps a loader, by CPython's frames and collector, and sets a loop's variables."""

import ctypes
import dis
import gc
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, GeneratorType
from typing import Any, NamedTuple

from podrun._native import CheckpointError

_ONE_FOR_ONE = (zip, map, tuple, enumerate, itertools.islice)
_DEPTH = 4
_INDEX_OFFSET = object.__basicsize__


class Caller(NamedTuple):
    site: int
    """Tells the program's loops apart: a hash of the call stack."""
    is_for: bool
    """Whether it is a `for` statement that asks for the batch."""
    wrappers: list[FrameType]
    """The generators and iterators between that and the loader."""


def caller() -> Caller:
    """Describes the code that called the caller of this function."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    wrappers = list(itertools.takewhile(_is_wrapper, frames))
    loop = frames[len(wrappers)]
    # A wrapper that reads ahead does so from several of its lines.
    site = hash(tuple((one.f_code, _is_wrapper(one) or one.f_lineno) for one in frames))
    return Caller(site, dis.opname[loop.f_code.co_code[loop.f_lasti]] == "FOR_ITER", wrappers)


def loop_frame() -> FrameType:
    """Returns the frame of the loop that asks the calling generator for its next item."""
    return next(one for one, _ in traceback.walk_stack(sys._getframe(2)) if not _is_wrapper(one))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def caller_outside(*prefixes: str) -> FrameType:
    """Returns the innermost frame of a module whose name starts with none of `prefixes`."""
    frames = (one for one, _ in traceback.walk_stack(sys._getframe(1)))
    return next(one for one in frames if not module_of(one).startswith(prefixes))


def is_cycled(batches: object) -> bool:
    return any(isinstance(one, itertools.cycle) for one in gc.get_referrers(batches))


def continue_counts(batches: object, wrappers: list[FrameType], done: int) -> None:
    """Advances each `enumerate` around a resumed pass by the `done` batches that it skips."""
    for counter in _counters_around(batches, wrappers):
        # If it starts above 1, or at `done`, the program has counted those batches itself.
        if _index(counter).value in range(min(done, 2)):
            _index(counter).value += done


class Enumeration:
    """Advances an `enumerate`. A reference to that would keep its generator from closing."""

    def __init__(self, counter: object, generator: object) -> None:
        self._index, self._generator = _index(counter), weakref.ref(generator)

    def advance(self, count: int) -> None:
        # Only the `enumerate` holds the generator, so the two end together.
        if self._generator():
            self._index.value += count


def enumerations_around(generator: FrameType) -> list[Enumeration]:
    frames = (one for one, _ in traceback.walk_stack(generator))
    counters = _counters_around(None, [*itertools.takewhile(_is_wrapper, frames)])
    once = _generators_in(enumerate(one for one in ""))[0][1]
    return [
        Enumeration(counter, inner)
        for counter in counters
        for inner, references in _generators_in(counter)
        if references == once
    ]


def _generators_in(counter: object) -> list[tuple[object, int]]:
    inner = [one for one in gc.get_referents(counter) if type(one) is GeneratorType]
    return [(one, sys.getrefcount(one)) for one in inner]


def _counters_around(batches: object, wrappers: list[FrameType]) -> list[object]:
    objects = [one.f_locals.get("self") for one in wrappers if one.f_code.co_name == "__next__"]
    iterators = [batches, *objects]

    def leads_here(iterator: Any, depth: int) -> bool:
        if any(iterator is one for one in iterators if one is not None):
            return True
        if type(iterator) is GeneratorType:
            return iterator.gi_frame in wrappers
        inner = gc.get_referents(iterator) if depth and type(iterator) in _ONE_FOR_ONE else ()
        return any(leads_here(one, depth - 1) for one in inner)

    counters = [one for one in gc.get_objects() if type(one) is enumerate]
    return [one for one in counters if leads_here(one, _DEPTH)]


def _index(counter: object) -> ctypes.c_ssize_t:
    """Returns the index in memory, since CPython has no setter. It is read after the item."""
    probe = enumerate("", 0x5EED)
    if ctypes.c_ssize_t.from_address(id(probe) + _INDEX_OFFSET).value != 0x5EED:
        raise CheckpointError(
            "podrun cannot continue `enumerate` after a resume in Python "
            f"{sys.version.split()[0]}; upgrade podrun, or count with `checkpoints.step`"
        )
    return ctypes.c_ssize_t.from_address(id(counter) + _INDEX_OFFSET)


def running(code: CodeType) -> FrameType:
    """Returns a frame of `code` among the callers, or raises a `LookupError`."""
    return {one.f_code: one for one, _ in traceback.walk_stack(sys._getframe(1))}[code]


def get_variable(code: CodeType, name: str) -> Any:
    with _variables(code, name) as variables:
        return variables[name]


def set_variable(code: CodeType, name: str, value: object) -> None:
    with _variables(code, name) as variables:
        variables[name] = value


@contextmanager
def _variables(code: CodeType, name: str) -> Iterator[dict[str, Any]]:
    """Gives those of the running call of `code` that `name` is among."""
    frame = running(code)
    is_local = name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    yield (variables := frame.f_locals if is_local else frame.f_globals)
    if is_local and sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        # They are a copy, which would keep the last batch's tensors alive.
        variables.clear()


def _is_wrapper(frame: FrameType) -> bool:
    code = frame.f_code
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"
