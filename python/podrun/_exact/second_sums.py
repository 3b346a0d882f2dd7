"""Refuses a script's own sum or gather of values that podrun has joined already.

Under DDP each process has a share, and the script combines them. Here each has the whole, so that
call would count every sample once for each instance.
"""

import dis
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from unittest.mock import patch

import torch
from torch import Tensor

import podrun
from podrun import _native
from podrun._patches.cpython import caller_outside, module_of
from podrun._training import consistency
from podrun._values import checksums
from podrun.torch import _backend
from podrun.torch._reachable import is_of_program

# These only pass a call on.
_WRAPPERS = (
    "accelerate.",
    "podrun.",
    "torch.distributed.",
    "torch.utils._contextlib",
    "torchmetrics.utilities.",
    "transformers.trainer_pt_utils",
)
# A gather of objects, or of uneven tensors, starts with one of their sizes.
_MAX_DIMENSIONS = 8


@contextmanager
def refused(has_joined: Callable[[], bool]) -> Iterator[None]:
    def check(own: Tensor, is_gather: bool) -> None:
        caller = caller_outside(*_WRAPPERS)
        are_sizes = is_gather and own.dtype == torch.int64 and own.numel() <= _MAX_DIMENSIONS
        if (
            are_sizes
            or not is_of_program(module_of(caller))
            or "mean" in words_of_statement(caller)
        ):
            return
        is_harmless = not (has_joined() and own.any())
        if consistency.all_equal(_native.members(), checksums.whole(own), has_veto=is_harmless):
            raise podrun.Error(
                f"{caller.f_code.co_filename}:{caller.f_lineno} "
                f"{'gathers' if is_gather else 'sums'} a value that is the same on all instances, "
                "since podrun has already joined what the micro-batches have collected; drop that "
                "call, and any division by the number of processes, or each sample counts once "
                "for each instance"
            )

    with patch.object(_backend, "check_combined", check):
        yield


def words_of_statement(frame: FrameType) -> set[object]:
    """Returns the names and the texts on the lines that `frame` is running."""
    return _words_at(frame.f_code, frame.f_lasti)


@functools.cache
def _words_at(code: CodeType, offset: int) -> set[object]:
    """A script may ask in every turn of its loop."""
    instructions = [*dis.get_instructions(code)]
    now = next(one for one in reversed(instructions) if one.offset <= offset).positions
    lines = range(now.lineno, now.end_lineno + 1) if now and now.lineno and now.end_lineno else ()
    near = (one for one in instructions if one.positions and one.positions.end_lineno in lines)
    return {one.argval for one in near if isinstance(one.argval, str)}
