"""Puts a resumed loop at the start of an epoch, or between two steps.

Lightning guesses from its counts where a checkpoint was saved, and may leave out a validation, or
repeat an epoch's end.
"""

from typing import Any


def place_of(trainer: Any) -> dict[str, bool]:
    """Returns what the counts do not tell."""
    epochs = trainer.fit_loop.epoch_loop
    batches = epochs.batch_progress.current
    return {
        "lacks_validation": batches.completed < batches.processed,
        "is_cut_short": _is_at_limit(trainer) and not epochs._num_ready_batches_reached(),
    }


def _is_at_limit(trainer: Any) -> bool:
    return bool(0 <= trainer.max_steps <= trainer.global_step)


def settle(trainer: Any, place: dict[str, bool]) -> bool:
    """Returns whether an epoch is open."""
    loop, epochs = trainer.fit_loop, trainer.fit_loop.epoch_loop
    now = loop.epoch_progress.current
    # With a higher `max_steps`, the epoch that the limit has ended goes on.
    is_reopened = place["is_cut_short"] and not _is_at_limit(trainer)
    is_open = bool(now.started > now.processed or is_reopened)
    for counts in (now, loop.epoch_progress.total):
        counts.ready = counts.started
        counts.processed = counts.completed = counts.started - is_open
    for counts in (epochs.batch_progress.current, epochs.batch_progress.total):
        counts.ready = counts.started = counts.completed = counts.processed
    loop._restarting = epochs._restarting = is_open
    epochs.val_loop._restarting = False
    return is_open


def go_on(trainer: Any, fetcher: Any, lacks_validation: bool) -> None:
    """Call it as the first epoch's steps start."""
    epochs = trainer.fit_loop.epoch_loop
    # Lightning would leave out the plateau schedules at this epoch's end.
    trainer.fit_loop._restarting = False
    epochs.on_iteration_done()
    epochs._batches_that_stepped = trainer.global_step - lacks_validation
    if lacks_validation:
        type(epochs).on_advance_end(epochs, fetcher)


def num_validated(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.val_loop.batch_progress.total.ready)
