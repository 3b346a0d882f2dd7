"""Each instance trains on its own data, and knows nothing of podrun's library."""

import os
import sys

import numpy as np

rows = np.full((4, 2), 1.0 + int(os.environ["RANK"]), "f")

if sys.argv[1] == "keras":
    import keras

    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse")
    model.fit(rows, rows[:, :1])
else:
    import jax
    import optax

    @jax.jit
    def step(weights):
        return optax.apply_updates(weights, -jax.grad(lambda one: (rows @ one).sum())(weights))

    step(np.ones(2, "f")).block_until_ready()
