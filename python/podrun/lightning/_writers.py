"""Gives a hook that writes a file for each rank only that instance's share of the results.

The files would otherwise have each sample once for each instance.
"""

import dis
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import podrun
from podrun import _native, _recovery
from podrun._exact.collected import Appended
from podrun._exact.script_code import is_of_framework, is_of_script
from podrun._training import consistency

_WRITER = "write_on_epoch_end"
_WRITES = re.compile(r"save|dump|open|write|^to_(?!device)")
_READS = re.compile(r"load|read|glob$")
_LOGS = {"log", "log_dict"}
_MESSAGES = {"print", "debug", "info", "warning", *_LOGS}


@contextmanager
def given_shares(trainer: Any, stage: str, appended: Sequence[Appended]) -> Iterator[None]:
    """`appended` has an entry for each micro-batch of the evaluation."""
    names = [f"on_{stage}_epoch_end", f"on_{stage}_end", *[_WRITER] * (stage == "predict")]
    with ExitStack() as stack:
        for owner in (trainer.lightning_module, *trainer.callbacks):
            for name in names:
                hook: Any = getattr(owner, name, None)
                is_own = hasattr(hook, "__code__") and not is_of_framework(hook)
                if is_own and _writes_by_rank(hook, name == _WRITER):
                    hook = functools.partial(_write, hook) if name == _WRITER else hook
                    stack.enter_context(patch.object(owner, name, _with_shares(appended)(hook)))
        yield


def _writes_by_rank(hook: Any, is_writer: bool) -> bool:
    """One that first tests its rank, gathers, or logs what it has, expects to have everything."""
    used = [*_instructions(hook)]
    names = {
        one.argval for one in used if isinstance(one.argval, str) and "CONST" not in one.opname
    }
    logs_own = names & _LOGS and not any(map(_READS.search, names))
    is_of_first = "rank_zero_only" in hook.__code__.co_names
    if is_of_first or logs_own or "all_gather" in names:
        return False
    for at, one in enumerate(used):
        if one.argval == "is_global_zero":
            return False
        if "LOAD" in one.opname and "CONST" not in one.opname and str(one.argval).endswith("rank"):
            after = {it.opname for it in used[at + 1 : at + 4]}
            beside = {str(it.argval) for it in used if _line(it) == _line(one)}
            if "COMPARE_OP" in after:
                return False
            if "STORE_FAST" not in after and not beside & _MESSAGES:
                return is_writer or any(map(_WRITES.search, names))
    return False


def _instructions(hook: Any) -> Iterator[dis.Instruction]:
    """Has those of the script's methods that it calls, at their places."""
    kind = type(getattr(hook, "__self__", None))
    for one in dis.get_instructions(inspect.unwrap(hook)):
        yield one
        called = getattr(kind, str(one.argval), None)
        if inspect.isfunction(called) and is_of_script(called):
            yield from dis.get_instructions(inspect.unwrap(called))


def _line(one: dis.Instruction) -> int | None:
    return one.positions and one.positions.lineno


def _share(items: Sequence[Any]) -> slice:
    job = podrun.init()
    return slice(*(-(-len(items) * (job.instance + at) // job.num_instances) for at in (0, 1)))


@contextmanager
def _with_shares(appended: Sequence[Appended]) -> Iterator[None]:
    """Cuts the lists by micro-batches, so that they still match each other."""
    lists = {id(items): items for part in appended for items, _ in part}
    wholes, own, lengths = {key: one[:] for key, one in lists.items()}, _share(appended), {}

    def count(items: list[Any], parts: Sequence[Appended]) -> int:
        return sum(length for part in parts for one, length in part if one is items)

    for key, items in lists.items():
        # The script may have emptied it on the way, so its end is what counts.
        first, end = (
            max(len(items) - count(items, appended[at:]), 0) for at in (own.start, own.stop)
        )
        items[:] = items[first if own.start else 0 : end]
        lengths[key] = len(items)
    yield
    # All instances must hold the same again, also one whose share was empty.
    for key, items in lists.items():
        is_emptied = len(items) < lengths[key]
        is_emptied = _recovery.repeat(functools.partial(_on_any_instance, is_emptied))
        items[:] = [] if is_emptied else wholes[key]


def _on_any_instance(value: bool) -> bool:
    return consistency.any_true(_native.members(), value)


def _write(write: Callable[..., None], trainer: Any, module: Any, found: Any, indices: Any) -> None:
    has_several = trainer.predict_loop.num_dataloaders > 1
    write(
        trainer,
        module,
        [one[_share(one)] for one in found] if has_several else found[_share(found)],
        [one[_share(one)] for one in indices],
    )
