"""Usage: counting.py DIRECTORY [SEED]. Prints each of its 12 steps, and then a hash.

It needs no PyTorch, and so starts quickly. It saves in every other step.
"""

import hashlib
import sys

import numpy as np

import podrun

job, weights = podrun.init(), np.full(4, float(sum(map(int, sys.argv[2:]))))
with podrun.Checkpoints(sys.argv[1], {"weights": weights}, every=2) as checkpoints:
    while checkpoints.step < 12:
        weights[:] = np.sin(weights + job.broadcast(np.arange(4.0) + checkpoints.step))
        if job.instance == 0:
            print(checkpoints.step + 1, flush=True)
        checkpoints.after_step()
if job.instance == 0:
    print(hashlib.sha256(weights).hexdigest())
