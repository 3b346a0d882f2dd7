"""Finds the line of the user's program that made a collective call."""

import sys
import traceback

_OURS = ("podrun", "popdist", "torch", "keras", "contextlib")


def describe() -> str | None:
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OURS:
            return f"{frame.f_code.co_filename}:{line}"
    return None
