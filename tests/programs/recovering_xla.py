"""`recovering.py`, for the framework that `FRAMEWORK` names: "jax" or "keras"."""

import hashlib
import os

import deaths
import numpy as np

import podrun

POINTS = np.random.default_rng(0).normal(size=(30, 4)).astype("f4")


def with_jax():
    import jax

    import podrun.jax

    def loss(weights, points, key):
        noisy = points + jax.random.normal(key, points.shape)
        return ((noisy @ weights - 1) ** 2).sum(), len(points)

    loader = podrun.jax.Loader(POINTS, global_batch_size=12, micro_batch_size=2, seed=0)
    own, gradients_of = {"weights": jax.numpy.zeros(4)}, podrun.jax.value_and_grad(loss)
    with podrun.Checkpoints("saved", {"own": own, "loader": loader}) as checkpoints:
        for _ in range(loader.epoch, 3):
            for batch in loader:
                deaths.at("step", checkpoints.step)
                own["weights"] -= 0.1 * gradients_of(own["weights"], batch)[1]
                checkpoints.after_step()
    return [own["weights"]]


def with_keras():
    import keras

    import podrun.keras

    class Dying(keras.callbacks.Callback):
        def on_train_batch_begin(self, *_, **__):
            deaths.at("step", int(self.model.optimizer.iterations))

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.2), keras.layers.Dense(4)])
    model.compile("adam", "mse", metrics=["mae"])
    podrun.keras.distribute(model, micro_batch_size=2)
    callbacks = [Dying(), podrun.keras.Checkpoints("saved"), keras.callbacks.CSVLogger("log.csv")]
    found = model.fit(POINTS, POINTS, batch_size=12, epochs=3, verbose=0, callbacks=callbacks)
    return [*model.get_weights(), found.history["mae"]]


arrays = globals()[f"with_{os.environ['FRAMEWORK']}"]()
if podrun.init().instance == 0:
    print(hashlib.sha256(b"".join(np.asarray(one).tobytes() for one in arrays)).hexdigest())
