"""Trains a small convolutional network on Fashion-MNIST, to the same weights on any layout.

python with_jax.py
podrun run -n 3 -r 4 python with_jax.py
"""

import argparse
import functools
import hashlib
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from fashion_mnist import DEBIAN_FOLDER, load

import podrun.jax

Arrays: TypeAlias = dict[str, jax.Array]
CONVOLUTIONS = {"first": (5, 5, 1, 16), "second": (3, 3, 16, 32)}


def initial(key: jax.Array) -> tuple[Arrays, Arrays]:
    """The parameters, and batch norm's means and variances."""
    params, statistics = {"out": jnp.zeros((7 * 7 * 32, 10))}, {}
    for (name, shape), own in zip(CONVOLUTIONS.items(), jax.random.split(key), strict=True):
        params[name] = jax.nn.initializers.he_normal()(own, shape)
        params[f"{name} shift"] = jnp.zeros(shape[-1])
        statistics[name] = jnp.stack([jnp.zeros(shape[-1]), jnp.ones(shape[-1])])
    return params, statistics


def sums(
    params: Arrays, statistics: Arrays, micro_batch: Any, key: jax.Array, is_training: bool = True
) -> tuple[Arrays, int, Arrays]:
    images, labels = micro_batch
    x, updated = images.transpose(0, 2, 3, 1), {}
    for name in CONVOLUTIONS:
        axes = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, params[name], (2, 2), "SAME", dimension_numbers=axes)
        moments = jnp.stack([x.mean((0, 1, 2)), x.var((0, 1, 2))])
        updated[name] = 0.9 * statistics[name] + 0.1 * moments
        mean, variance = moments if is_training else statistics[name]
        x = jax.nn.relu((x - mean) * jax.lax.rsqrt(variance + 1e-5) + params[f"{name} shift"])
    if is_training:
        x *= jax.random.bernoulli(key, 0.8, x.shape) / 0.8
    scores = x.reshape(len(x), -1) @ params["out"]
    loss = optax.softmax_cross_entropy_with_integer_labels(scores, labels).sum()
    return {"loss": loss, "accuracy": (scores.argmax(1) == labels).sum()}, len(labels), updated


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on Fashion-MNIST with podrun.jax.")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    load_in_steps = functools.partial(podrun.jax.Loader, global_batch_size=240, micro_batch_size=40)
    loader = load_in_steps(load(options.data, "train"), shuffle=True, seed=options.seed)
    held_out = load_in_steps(load(options.data, "t10k"))
    params, statistics = jax.jit(initial)(jax.random.key(options.seed))
    optimizer = optax.adamw(optax.cosine_decay_schedule(0.01, options.epochs * len(loader)))
    moments = optimizer.init(params)
    gradients_of = podrun.jax.value_and_grad(sums)
    evaluate = podrun.jax.mean(functools.partial(sums, is_training=False))

    @jax.jit
    def update(params: Arrays, moments: Any, gradients: Arrays) -> tuple[Arrays, Any]:
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    for epoch in range(options.epochs):
        for batch in loader:
            _, gradients, statistics = gradients_of(params, statistics, batch)
            params, moments = update(params, moments, gradients)
        accuracy = evaluate(params, statistics, held_out)["accuracy"]
        if podrun.init().instance == 0:
            weights = b"".join(one.tobytes() for one in jax.tree.leaves((params, statistics)))
            digest = hashlib.sha256(weights).hexdigest()[:16]
            print(f"epoch={epoch + 1} accuracy={accuracy:.4f} weights={digest}")


if __name__ == "__main__":
    main()
