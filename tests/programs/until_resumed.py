"""Usage: until_resumed.py DIRECTORY | --steps COUNT. Prints its steps and a hash at the end.

It saves only when it is stopped, and goes on for ever unless it has resumed. So no test of it has a
race. With LOUD set, instance 1 prints more in each step than a pipe holds.
"""

import hashlib
import os
import sys
import tempfile
import time

import numpy as np

import podrun

job, weights = podrun.init(), np.zeros(4)
last = int(sys.argv[2]) if sys.argv[1] == "--steps" else None
with (
    tempfile.TemporaryDirectory() as spare,
    podrun.Checkpoints(spare if last else sys.argv[1], {"weights": weights}) as checkpoints,
):
    first = checkpoints.step
    last = first + 2 if first else last
    while checkpoints.step != last:
        weights[:] = np.sin(weights + job.broadcast(np.arange(4.0) + checkpoints.step))
        checkpoints.after_step()
        if not last:
            if checkpoints.step == 1 and job.instance == 0:
                print("up")
            # A quick step might be saved before a kill arrives, and hide it.
            time.sleep(1)
            if "LOUD" in os.environ and job.instance == 1:
                print("x" * 300_000)
if job.instance == 0:
    print(last, hashlib.sha256(weights).hexdigest())
