"""Like keras_scenarios.py, with the same arguments, for `podrun.jax`."""

import contextlib
import hashlib
import json
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podrun.jax

directory, *fault = sys.argv[1:]
job = podrun.init()
rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(56, 12, 12, 3)).astype("f")
LABELS = (IMAGES.mean((1, 2, 3)) > 0).astype("f")
SHAPES = {"first": (3, 3, 3, 16), "second": (3, 3, 16, 16), "out": (12 * 12 * 16,)}
START = {name: jnp.array(rng.normal(0, 0.1, shape), "float32") for name, shape in SHAPES.items()}
SIZES = {"global_batch_size": 24, "micro_batch_size": 2, "shuffle": True}
optimizer = optax.chain(
    optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0.01, 0, 20))
)


class Noisy:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index] + np.random.normal(), LABELS[index]


class Stream:
    """Each pass depends on all before it."""

    def __init__(self):
        self.rng = np.random.default_rng(1)

    def __iter__(self):
        for own in np.array_split(self.rng.permutation(len(IMAGES)), [24, 48]):
            yield IMAGES[own] + np.random.normal(), LABELS[own]


@jax.jit
def loss(params, state, micro_batch, key):
    x, labels = micro_batch
    for name in ("first", "second"):
        layout = ("NHWC", "HWIO", "NHWC")
        x = jnp.tanh(
            jax.lax.conv_general_dilated(x, params[name], (1, 1), "SAME", None, None, layout)
        )
    mean = x.mean((0, 1, 2))
    state = {"mean": 0.9 * state["mean"] + 0.1 * mean, "count": state["count"] + 1}
    x = (x - mean) / x.std((0, 1, 2)) * jax.random.bernoulli(key, 0.7, x.shape)
    losses = optax.sigmoid_binary_cross_entropy(x.reshape(len(x), -1) @ params["out"], labels)
    return losses.sum(), len(labels), state


@jax.jit
def update(params, moments, gradients):
    updates, moments = optimizer.update(gradients, moments, params)
    return optax.apply_updates(params, updates), moments


exact = podrun.jax.value_and_grad(loss)
plain = podrun.jax.value_and_grad(loss, accumulation="plain")
SCENARIOS = {
    "arrays": lambda: (exact, podrun.jax.Loader((IMAGES, LABELS), **SIZES)),
    "samples": lambda: (exact, podrun.jax.Loader(Noisy(), **SIZES)),
    "stream": lambda: (exact, podrun.jax.Loader(Stream(), micro_batch_size=2)),
    "plain_accumulation": lambda: (plain, podrun.jax.Loader((IMAGES, LABELS), **SIZES)),
}


def train(name, is_saved):
    gradients_of, loader = SCENARIOS[name]()
    state = {"mean": jnp.zeros(16), "count": jnp.zeros((), int)}
    own = {"params": START, "state": state, "moments": optimizer.init(START), "losses": []}
    saving = contextlib.nullcontext()
    if is_saved:
        saving = podrun.Checkpoints(f"{directory}/{name}", {"own": own, "data": loader}, every=1)
    with saving as checkpoints:
        for _ in range(loader.epoch, 4):
            for batch in loader:
                mean, gradients, own["state"] = gradients_of(own["params"], own["state"], batch)
                own["params"], own["moments"] = update(own["params"], own["moments"], gradients)
                own["losses"].append(mean)
                if not checkpoints:
                    continue
                is_due = fault == [name, str(checkpoints.step + 1)]
                if is_due and job.instance == job.num_instances - 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                checkpoints.after_step()
    assert own["state"]["count"] == 12
    leaves = map(np.asarray, jax.tree.leaves(own))
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()[:16]


for is_saved in (False, True):
    hashes = {name: train(name, is_saved) for name in SCENARIOS}
    if job.instance == 0:
        print(json.dumps(hashes))
