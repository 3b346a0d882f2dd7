"""Usage: paced.py STEPS PROGRAM ARGUMENTS. Runs a program that waits for resizes.

In each of STEPS, such as 3,6, it makes the file `at-STEP`, and waits until it is asked to save or
there is a file `go`. So no resize races with the end of the program.
"""

import runpy
import sys
import time
from pathlib import Path

import podrun
from podrun import _native

STEPS, FOLDER = sys.argv[1].split(","), Path.cwd()


def pace(owner, step_of):
    original = owner.after_step

    def after_step(self, *arguments):
        if (step := str(step_of(self, *arguments))) in STEPS:
            (FOLDER / f"at-{step}").touch()
            while not (_native.stop_request(_native.members()) or (FOLDER / "go").exists()):
                time.sleep(0.02)
        return original(self, *arguments)

    owner.after_step = after_step


del sys.argv[:2]
if Path(sys.argv[0]).name.startswith("with_"):
    from podrun._exact.training import Training

    pace(Training, lambda _, step, *__: step)
else:
    pace(podrun.Checkpoints, lambda checkpoints: checkpoints.step + 1)
runpy.run_path(sys.argv[0], run_name="__main__")
