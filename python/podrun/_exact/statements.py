"""Reads from bytecode how statements change attributes and variables.

Two values do not tell `total += x` from `last = x`.
"""

import dis
import functools
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

from podrun.torch._reachable import parts_of

How: TypeAlias = Literal[
    "added", "appended", "written", "extremes", "compared", "measured", "fed", "heaps", "others"
]
"""`compared` is `if value > best: best = value`, and `measured` is `if len(buffer) >= 8`.
`fed` is a call of one of `FEEDS`, and `heaps` one of `heapq`. `others` is any other change that
follows from the old value.
"""
Statement: TypeAlias = list[dis.Instruction]
Start: TypeAlias = tuple[int | None, int | None]

FEEDS = {"add", "add_batch", "add_data", "append", "extend", "partial_fit", "update"}
"""The methods by which libraries' metrics and tables take data."""
_LOADS = {f"STORE_{place}": f"LOAD_{place}" for place in ("ATTR", "GLOBAL", "DEREF")}
_ENDS = ("STORE_", "DELETE_", "POP_", "RETURN_", "RAISE_", "RESUME", "JUMP_BACKWARD", "NOP")
_OF_HEAPS = {"heappush", "heappop", "heappushpop", "heapreplace"}
_EXTREMES = {"max", "min", "maximum", "minimum"}
_ORDERS = {"<", "<=", ">", ">="}
_BY_KEY = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_LAST = (*_LOADS, *_BY_KEY, "POP_TOP")
_METHODS: dict[How, str] = {
    "added": "add_ sub_ index_add_ scatter_add_",
    "appended": "append extend add setdefault",
    "written": "copy_ fill_ zero_ scatter_ index_copy_ index_fill_ index_put_ masked_fill_ discard",
    "others": "mul_ div_ lerp_ scatter_reduce_ pop popleft appendleft insert remove sort",
}
_HOW_OF_METHOD = {name: how for how, names in _METHODS.items() for name in names.split()}


class Target(NamedTuple):
    loads: list[tuple[str, str]]
    """The instructions and the names by which a statement reaches it, but for a local variable."""
    how: How
    depth: int = 0
    """The keys that it goes through, such as the one in `self.outputs[loader].append(...)`."""
    holder: object = None
    """The name before its last attribute."""

    @property
    def attributes(self) -> list[str]:
        return [name for load, name in self.loads if load == "LOAD_ATTR"]


@functools.cache
def targets_in(code: CodeType) -> list[Target]:
    found, compared = list[Target](), set[tuple[str, str]]()
    for statement in _statements(code):
        found += [one for _, one in _targets(statement)]
        stored = {(_LOADS[one.opname], one.argval) for one in statement if one.opname in _LOADS}
        found += [Target([one], "compared") for one in stored & compared]
        feeds = {_start(one) for one in statement if _is_method(one) and one.argval in FEEDS}
        # One whose result is used may be arithmetic.
        feeds &= {_start(one) for one in statement if one.opname == "POP_TOP"}
        fed = (one for one in _loads(statement) if _start(one) in feeds)
        found += [Target([(one.opname, one.argval)], "fed") for one in fed]
        signs = {one.argval for one in statement if one.opname == "COMPARE_OP"}
        loaded = [(one.opname, one.argval) for one in _loads(statement)]
        compared.update(loaded if signs & _ORDERS else ())
        if signs and ("LOAD_GLOBAL", "len") in loaded:
            found += [Target([one], "measured") for one in loaded]
    return found


def set_in_others(code: CodeType, own: str | None) -> set[str]:
    """Returns the attributes that it assigns in objects other than the one named `own`."""
    stores = ((one, it) for one in _statements(code) for it in one if it.opname == "STORE_ATTR")
    return {store.argval for statement, store in stores if _holder(statement, store) != own}


def by_setattr(code: CodeType) -> set[How]:
    """Returns the ways in which it changes attributes by `setattr`."""
    found, has_read = set[How](), False
    for statement in _statements(code):
        starts = {one.argval: _start(one) for one in statement if one.opname == "LOAD_GLOBAL"}
        if "setattr" in starts and "getattr" in starts:
            found.add("added" if _signs_at(statement, starts["getattr"]) == {"+"} else "others")
        elif "setattr" in starts:
            has_sign = any(one.opname == "BINARY_OP" for one in statement)
            found.add("others" if has_read and has_sign else "written")
        has_read |= "getattr" in starts
    return found


@functools.cache
def uses_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Returns the names that it changes, and those whose old values it looks at."""
    changed, read, assigned = set[str](), set[str](), set[str]()
    for statement in (one for part in parts_of(code) for one in _statements(part)):
        targets = [*_targets(statement)]
        starts = {start for start, one in targets if one.how not in ("others", "extremes")}
        sums = {name for _, one in targets if one.how == "added" for _, name in one.loads}
        changed.update(name for _, one in targets for _, name in one.loads)
        loaded = {one.argval for one in _loads(statement) if _start(one) not in starts}
        read |= loaded - sums - assigned
        assigned |= {one.argval for one in statement if one.opname in _LOADS} - sums
    return changed | assigned, read


@functools.cache
def read_names(code: CodeType) -> set[str]:
    """From Python 3.13 on, one instruction may name two variables."""
    loads = (one for one in dis.get_instructions(code) if "LOAD" in one.opname)
    values = (one.argval for one in loads if one.opname not in ("LOAD_ATTR", "LOAD_CONST"))
    return {name for one in values for name in (one if isinstance(one, tuple) else [one])}


def _statements(code: CodeType) -> Iterator[Statement]:
    """Yields whole lines, and joins those of a statement that has several."""
    statement: Statement = []
    instructions = [one for one in dis.get_instructions(code) if one.opname != "NOT_TAKEN"]
    for at, one in enumerate(instructions):
        has_ended = statement and statement[-1].opname.startswith(_ENDS)
        if has_ended and (
            _start(statement[-1])[0] != _start(one)[0]
            or _is_beside(statement, one)
            or _is_after_test(statement, islice(instructions, at, None))
        ):
            yield statement
            statement = []
        statement.append(one)
    yield statement


def _is_beside(statement: Statement, following: dis.Instruction) -> bool:
    """Whether a semicolon stands between a statement and that instruction."""
    line, column = _start(following)
    ends = (one.positions for one in statement if one.positions)
    is_left = all((it.end_col_offset or 0) < (column or 0) for it in ends if it.end_lineno == line)
    return is_left and statement[-1].opname in _LAST


def _is_after_test(statement: Statement, following: Iterable[dis.Instruction]) -> bool:
    """Tells `if test: last = value` on one line from `last = value if test else last`."""
    if not statement[-1].opname.startswith("POP_JUMP"):
        return False
    end = next((one for one in following if one.opname in _LAST), statement[0])
    test = max((_start(it)[1] or 0 for it in statement if "LOAD" in it.opname), default=0)
    return _start(end)[0] == _start(statement[-1])[0] and (_start(end)[1] or 0) > test


def _is_method(one: dis.Instruction) -> bool:
    """From Python 3.12 on, one instruction loads both methods and attributes."""
    return one.opname == "LOAD_METHOD" or (one.opname == "LOAD_ATTR" and "NULL" in one.argrepr)


def _loads(statement: Statement) -> Statement:
    return [one for one in statement if one.opname in _LOADS.values() and not _is_method(one)]


def _targets(statement: Statement) -> Iterator[tuple[Start, Target]]:
    """A target starts where its statement does, so `loss += self.term` does not add to `term`."""
    loads = [(_start(one), (one.opname, one.argval)) for one in _loads(statement)]
    sums = {_start(one) for one in statement if one.argrepr in ("+=", "-=")}
    found: list[tuple[Start, How]] = [(start, "added") for start in sums]
    for store in (one for one in statement if _start(one) not in sums):
        start = _start(store)
        if store.opname in _LOADS:
            stored = _LOADS[store.opname], store.argval
            if _asks_for(statement, store):
                starts = [_start(one) for one in statement if one.argval == "getattr"]
                is_sum = len(starts) == 1 and _is_sum_from_zero(statement, starts[0])
                way: How = "added" if is_sum else "others"
                yield starts[0], Target([stored], way, holder=_holder(statement, store))
            how: How = "extremes" if _is_extreme(statement, stored) else "others"
            for load in (one for one in _loads(statement) if (one.opname, one.argval) == stored):
                holder = _holder(statement, load)
                if _start(load) == start or holder == _holder(statement, store):
                    yield _start(load), Target([stored], how, holder=holder)
        elif store.opname in _BY_KEY:
            last = [one for at, one in loads if at == start][-1:]
            again = [at for at, one in loads if at != start and one in last]
            again += [] if last else _again_of_local(statement, start)
            is_sum = len(again) == 1 and _is_sum_from_zero(statement, again[0])
            found.append((start, "added" if is_sum else "others" if again else "written"))
        elif _is_method(store) and store.argval == "update":
            own = [name for at, (_, name) in loads if at == start][-1:]
            again = [name for at, (_, name) in loads if at != start and name in own]
            inner = (it.argval for it in statement if isinstance(it.argval, CodeType))
            again += [name for code in inner for name in own if name in code.co_names]
            found += [(start, "others")] * bool(again)
        elif _is_method(store) and store.argval == "setdefault" and _names_sums(statement):
            continue
        elif _is_method(store) and store.argval in _HOW_OF_METHOD:
            found.append((start, _HOW_OF_METHOD[store.argval]))
    for name in _OF_HEAPS & {one.argval for one in statement if isinstance(one.argval, str)}:
        found += [(at, "heaps") for at, _ in loads]
        found += [(at, "others") for at, _ in loads if name != "heappush"]
    names = [one.argval for one in statement if one.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    if names[:2] == ["add", "at"]:
        found += [(at, "added") for at, (_, name) in loads if [name] == names[2:3]]
    keyed = {_start(one) for one in statement if one.opname in _BY_KEY}
    for start, kind in found:
        own = [one for one in _loads(statement) if _start(one) == start]
        if own or start in keyed:
            depth = sum(_start(one) == start and _is_by_key(one) for one in statement)
            holder = _holder(statement, own[-1]) if own else None
            yield start, Target([(one.opname, one.argval) for one in own], kind, depth, holder)


def _asks_for(statement: Statement, store: dis.Instruction) -> bool:
    """As `layer.calls = getattr(layer, "calls", 0) + 1` does."""
    if not any(one.argval == "getattr" for one in statement):
        return False
    pairs = pairwise(one for one in statement if one.opname != "EXTENDED_ARG")
    asked = [(holder.argval, name.argval) for holder, name in pairs if name.opname == "LOAD_CONST"]
    has_sign = any(one.opname == "BINARY_OP" for one in statement)
    return has_sign and (_holder(statement, store), store.argval) in asked


def _names_sums(statement: Statement) -> bool:
    """As `totals = self.by_name.setdefault(name, {...})` does. What follows tells the change."""
    built = [(one.opname, one.arg) for one in statement if one.opname.startswith("BUILD_")]
    has_list = built[-1:] == [("BUILD_LIST", 0)]
    return any(one.opname.startswith("STORE_FAST") for one in statement) and not has_list


def _is_by_key(one: dis.Instruction) -> bool:
    is_lookup = _is_method(one) and one.argval in ("get", "setdefault")
    return is_lookup or one.opname == "BINARY_SUBSCR" or one.argrepr == "[]"


def _holder(statement: Statement, access: dis.Instruction) -> object:
    """Tells `outputs.loss` from `self.loss`."""
    if not access.opname.endswith("_ATTR"):
        return None
    before = statement[: statement.index(access)]
    before = [one for one in before if one.opname not in ("EXTENDED_ARG", "COPY")]
    name = before[-1].argval if before and "LOAD" in before[-1].opname else "an expression"
    return name[-1] if isinstance(name, tuple) and name else name


def _again_of_local(statement: Statement, start: Start) -> list[Start]:
    """Returns where else it reads the local variable that is at `start`."""
    loads = [(_start(one), one.argval) for one in statement if one.opname.startswith("LOAD_FAST")]
    names = [(at, one[0] if isinstance(one, tuple) else one) for at, one in loads]
    own = [name for at, name in names if at == start]
    return [at for at, name in names if at != start and name in own]


def _signs_at(statement: Statement, start: Start) -> set[str]:
    return {one.argrepr for one in statement if one.opname == "BINARY_OP" and _start(one) == start}


def _is_extreme(statement: Statement, stored: tuple[str, str]) -> bool:
    """Whether it is `best = max(best, value)`, or that with `min` or a library's function."""
    named = [one for one in statement if one.opname in (*_LOADS.values(), "LOAD_METHOD")]
    names = [one.argval for one in named[:2]]
    function = names[1:] if names[:1] in (["torch"], ["np"], ["numpy"]) else names[:1]
    own = [one for one in _loads(statement) if (one.opname, one.argval) == stored]
    has_arithmetic = any(one.opname == "BINARY_OP" and one.argrepr != "[]" for one in statement)
    if len(own) != 1 or has_arithmetic or _EXTREMES.isdisjoint(function):
        return False
    return not _is_method(statement[statement.index(own[0]) + 1])


def _is_sum_from_zero(statement: Statement, start: Start) -> bool:
    """Whether `totals.get(key, 0) + value` starts there."""
    own = [one for one in statement if _start(one) == start]
    signs = _signs_at(statement, start)
    constants = (one for one in statement if one.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    has_zero = any(one.argval == 0 for one in constants)
    return signs == {"+"} and has_zero and any(one.argval in ("get", "getattr") for one in own)


def _start(one: dis.Instruction) -> Start:
    return (one.positions.lineno, one.positions.col_offset) if one.positions else (None, None)
