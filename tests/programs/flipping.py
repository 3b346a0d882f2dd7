"""Runs a program in which one instance's device flips a bit of a gradient.

Usage: flipping.py INSTANCE STEP first|again|always PROGRAM ARGUMENT...

It happens in the job's first attempt, after so many steps: once in a micro-batch of the
instance's own, once in one that it computes again for another, or in all from then on.
"""

import itertools
import os
import runpy
import sys

import numpy as np

from podrun._audit.step import Audit

_, instance, step, when, *sys.argv = sys.argv
watch, has_flipped, numbers_of_steps = Audit.watch, False, itertools.count()


def flipped(gradient):
    if isinstance(gradient, np.ndarray):
        numbers = copy = gradient.copy()
    else:
        numbers = (copy := gradient.detach().contiguous().clone()).numpy()
    numbers.reshape(-1).view("u4")[np.abs(numbers).argmax()] ^= 1 << 22
    return copy


def watch_and_flip(audit, submit, micro_batches):
    watched, number = watch(audit, submit, micro_batches), next(numbers_of_steps)

    def flip(index, values):
        global has_flipped
        entry = next((at for at, one in (values or {}).items() if one is not None), None)
        is_due = not has_flipped and number == int(step)
        is_due &= audit._is_computing_again == (when == "again")
        if entry is not None and (is_due or (has_flipped and when == "always")):
            values, has_flipped = {**values, entry: flipped(values[entry])}, True
        watched(index, values)

    return flip


if os.environ["RANK"] == instance and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    Audit.watch = watch_and_flip
runpy.run_path(sys.argv[0], run_name="__main__")
