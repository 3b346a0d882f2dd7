"""Ends instances at chosen places of a program.

`DEATHS` lists them, each as PLACE:STEP:INSTANCE, and with `:raise` for an exception in place of
SIGKILL. Each comes once, whatever starts the instance again.
"""

import os
import signal
import time
from pathlib import Path

from podrun import _native, _recovery

DEATHS = [one.split(":") for one in os.environ.get("DEATHS", "").split(",") if one]
PAUSE = float(os.environ.get("PAUSE", 0))
"""Each step takes this much longer, so that faults from outside find the job still running."""
short_steps = set()


def at(place, step):
    for death in DEATHS:
        mark = Path("died-" + "-".join(death))
        if death[:3] == [place, str(step), os.environ.get("RANK")] and not mark.exists():
            mark.touch()
            if death[3:]:
                raise ValueError("a bad sample")
            os.kill(os.getpid(), signal.SIGKILL)


def await_replacements(step):
    """The survivors would make all steps of a small program before a replacement has started."""
    if DEATHS and _recovery.state.purpose == "train" and _recovery.is_short():
        short_steps.add(step)
        while step - 2 in short_steps and not _native.are_replacements_ready(_native.members()):
            time.sleep(0.02)
