"""Audits the one step without a framework, and so starts at once.

Usage: audited.py [unseeded|by_instance]
"""

import json
import os
import sys

import numpy as np

import podrun
from podrun import _native
from podrun._audit.step import Audit
from podrun._training.batch import Batch, MicroBatch, local_range
from podrun._training.reducer import HostReducer
from podrun._training.step import Steps

NUM_STEPS, NUM_MICRO_BATCHES = 100, 6
job = podrun.init()
steps, weights = Steps(job, "exact", HostReducer), np.zeros(5, "f")
computed, calls = [], []


def gradient(micro_batch):
    computed.append(micro_batch.index)
    seed = None if "unseeded" in sys.argv else micro_batch.seed
    noise = np.random.default_rng(seed).random(5, "f") + job.instance * ("by_instance" in sys.argv)
    return weights - micro_batch.data + noise


def try_step(batch, own, audit):
    with steps.begin(batch, [weights.shape], "float32") as step:
        submit = audit.watch(step.submit, own)
        for one in own:
            submit(one.index, {0: gradient(one)})
        step.finish()
        is_right = audit.passes(lambda one: submit(one.index, {0: gradient(one)}))
        return is_right and step.quotients([0], NUM_MICRO_BATCHES)


share = local_range(job, NUM_MICRO_BATCHES)
for number in range(NUM_STEPS):
    own = {at: MicroBatch(at, 10 * number + at, np.full(5, at, "f")) for at in share}
    batch = Batch(NUM_MICRO_BATCHES, 0, number, NUM_MICRO_BATCHES, NUM_MICRO_BATCHES, own)
    own, before = [*batch._seeded_micro_batches().values()], _native.num_calls()
    audit = Audit(job, batch)
    while not (mean := try_step(batch, own, audit)):
        pass
    weights -= mean[0] / 128
    calls.append(_native.num_calls() - before)

again = job.all_gather_object([index for index in computed if index not in share])
if job.instance == 0:
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    print(json.dumps({"weights": weights.tolist(), "again": again, "calls": calls, "gpus": gpus}))
