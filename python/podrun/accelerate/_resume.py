"""Tells where in its epoch a loop goes on, after `load_state`."""

from typing import NamedTuple

import podrun
from podrun._training import messages


class Place(NamedTuple):
    """That of a loop which has not ended."""

    steps: int
    """Those of its epoch that are done."""
    is_last: bool
    script_epoch: int | None
    """The variable of the script's loop over the epochs."""


def first_step(saved: Place, skipped: int, script_epoch: int | None, is_of_signal: bool) -> int:
    """`skipped` are the steps that the script leaves out. It knows only of its own saves."""
    is_known = None not in (script_epoch, saved.script_epoch)
    is_same_epoch = script_epoch == saved.script_epoch if is_known else not saved.is_last
    if is_same_epoch and not skipped:
        messages.note(
            f"the checkpoint is from after step {saved.steps} of an epoch, so the loop goes on "
            "from there, and that epoch's sums cover only the rest"
        )
        return saved.steps
    fits = skipped == saved.steps if is_same_epoch else saved.is_last
    if is_of_signal and not fits:
        epoch = f"epoch {saved.script_epoch}" if is_known else "an epoch"
        raise podrun.CheckpointError(
            f"podrun saved this checkpoint after step {saved.steps} of {epoch}, and the script "
            f"goes on after step {skipped} of {f'epoch {script_epoch}' if is_known else 'it'}; "
            "keep the loop's counters in an object that you give to `register_for_checkpointing`, "
            "or load one of the script's own checkpoints"
        )
    return skipped
