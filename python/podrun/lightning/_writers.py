"""Gives a `BasePredictionWriter` that writes a file for each rank only that instance's share."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import podrun

_HOOK = "write_on_epoch_end"


@contextmanager
def given_shares(callbacks: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for writer in callbacks:
            if (write := getattr(writer, _HOOK, None)) and _writes_by_rank(write):
                stack.enter_context(patch.object(writer, _HOOK, functools.partial(_write, write)))
        yield


def _writes_by_rank(write: Any) -> bool:
    """One that compares its rank, or gathers, expects to have everything."""
    used = [*dis.get_instructions(inspect.unwrap(write))]
    after = [used[at + 1 : at + 3] for at, one in enumerate(used) if one.argval == "global_rank"]
    is_compared = any(one.opname == "COMPARE_OP" for part in after for one in part)
    names = {one.argval for one in used if isinstance(one.argval, str)}
    return bool(after) and not is_compared and "all_gather" not in names


def _write(write: Callable[..., None], trainer: Any, module: Any, found: Any, indices: Any) -> None:
    job = podrun.init()

    def share(batches: list[Any]) -> list[Any]:
        start, end = (-(-len(batches) * (job.instance + at) // job.num_instances) for at in (0, 1))
        return batches[start:end]

    has_several = trainer.predict_loop.num_dataloaders > 1
    write(
        trainer,
        module,
        [*map(share, found)] if has_several else share(found),
        [*map(share, indices)],
    )
