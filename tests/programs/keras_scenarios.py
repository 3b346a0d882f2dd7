"""Trains Keras models from three kinds of data, and prints their hashes as JSON.

Usage: keras_scenarios.py DIRECTORY [SCENARIO STEP]. It then trains them again with checkpoints in
DIRECTORY, kills itself in STEP of SCENARIO, or else prints the hashes again.
"""

import hashlib
import json
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import podrun.keras

directory, *fault = sys.argv[1:]
job = podrun.init()
rng = np.random.default_rng(0)
IMAGES = rng.normal(size=(56, 12, 12, 3)).astype("f")
LABELS = (IMAGES.mean((1, 2, 3)) > 0).astype("f")[:, None]


class Noisy(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.arange(len(IMAGES))

    def __len__(self):
        return len(IMAGES) // 2

    def __getitem__(self, index):
        own = self.order[2 * index :][:2]
        return IMAGES[own] + np.random.normal(size=(12, 12, 3)), LABELS[own]

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def stream():
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(56).batch(24)
    return dataset.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y), tf.data.AUTOTUNE)


def network(hidden, **settings):
    keras.utils.set_random_seed(0)
    stack = [layers.BatchNormalization(), layers.Flatten(), layers.Dropout(0.3)]
    model = keras.Sequential(
        [keras.Input((12, 12, 3)), *hidden(), *stack, layers.Dense(1, "sigmoid")]
    )
    model.compile("adam", "binary_crossentropy", metrics=[keras.metrics.AUC(name="auc")])
    model.optimizer.build(model.trainable_variables)
    start = [(one, one.numpy()) for one in model.variables + model.optimizer.variables]
    return podrun.keras.distribute(model, **settings), start


def convolutions():
    return [layers.Conv2D(16, 3, activation="relu"), layers.Conv2D(16, 3)]


cut = network(convolutions, micro_batch_size=2, reduce_metrics="on_host")
grouped = network(list, micro_batches_per_step=12)
plain = network(list, micro_batch_size=2, accumulation="plain")
SCENARIOS = {
    "arrays": lambda: (cut, {"x": IMAGES, "y": LABELS, "batch_size": 24}),
    "tf_data": lambda: (cut, {"x": stream(), "validation_data": stream(), "validation_steps": 1}),
    "repeated": lambda: (cut, {"x": stream().repeat(), "steps_per_epoch": 2}),
    "py_dataset": lambda: (grouped, {"x": Noisy()}),
    "plain_accumulation": lambda: (plain, {"x": IMAGES, "y": LABELS, "batch_size": 24}),
}


def train(name, is_saved):
    keras.utils.set_random_seed(1)
    (model, start), data = SCENARIOS[name]()
    for variable, value in start:
        variable.assign(value)

    def kill(step, logs):
        is_due = fault == [name, str(model.optimizer.iterations.numpy())]
        if is_saved and is_due and job.instance == job.num_instances - 1:
            os.kill(os.getpid(), signal.SIGKILL)

    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_end=kill),
        keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("loss", patience=2, min_delta=9),
        keras.callbacks.EarlyStopping("loss", patience=3, min_delta=9),
        *[podrun.keras.Checkpoints(f"{directory}/{name}", every=1)] * is_saved,
    ]
    history = model.fit(**data, epochs=9, callbacks=callbacks, verbose=0).history
    assert len(history["loss"]) == 4
    digest = hashlib.sha256(json.dumps(history, sort_keys=True).encode())
    for variable, _ in start:
        digest.update(np.asarray(variable.numpy()).tobytes())
    return digest.hexdigest()[:16]


for is_saved in (False, True):
    hashes = {name: train(name, is_saved) for name in SCENARIOS}
    if job.instance == 0:
        print(json.dumps(hashes))
