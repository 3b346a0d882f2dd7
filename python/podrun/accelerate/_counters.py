"""Finds a loop that counts on the number of its turns, which follows the layout."""

from collections.abc import Container
from types import FrameType

import podrun
from podrun._exact.statements import read_names
from podrun.torch._loop_guard import variables_of


def check(loop: FrameType, before: dict[str, int], sums: Container[str]) -> dict[str, int]:
    """Returns the loop's whole numbers. `before` are those of the step's turn before.

    It leaves out `sums`, the numbers that come from the data, which may rise by 1 by chance.
    """
    variables = variables_of(loop).items()
    counts = {name: one for name, one in variables if type(one) is int and name not in sums}
    for name in sorted(read_names(loop.f_code) & counts.keys() & before.keys()):
        if counts[name] == before[name] + 1:
            raise podrun.Error(
                f"`{name}` counts the turns of the loop at {loop.f_code.co_filename}:"
                f"{loop.f_lineno}, and on this layout a step takes several; put the loop's "
                "body under `with accelerator.accumulate(model)`, and count steps only "
                "`if accelerator.sync_gradients`"
            )
    return counts
