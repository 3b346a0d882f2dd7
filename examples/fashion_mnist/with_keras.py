"""Trains a small convolutional network on Fashion-MNIST, to the same weights on any layout.

python with_keras.py
KERAS_BACKEND=jax podrun run -n 3 -r 4 python with_keras.py
"""

import argparse
import hashlib
from pathlib import Path

import keras
from fashion_mnist import DEBIAN_FOLDER, load
from keras import layers

import podrun.keras


def network() -> keras.Model:
    stack = [keras.Input((1, 28, 28)), layers.Reshape((28, 28, 1))]
    for filters, size in [(16, 5), (32, 3)]:
        stack += [layers.Conv2D(filters, size, strides=2, padding="same")]
        stack += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.2), layers.Dense(10)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains on Fashion-MNIST with podrun.keras.")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint-dir", type=Path)
    options = parser.parse_args()

    keras.utils.set_random_seed(options.seed)
    model = podrun.keras.distribute(network(), micro_batch_size=40)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(0.003), loss, metrics=["accuracy"])
    history = model.fit(
        *load(options.data, "train"),
        batch_size=240,
        epochs=options.epochs,
        validation_data=load(options.data, "t10k"),
        callbacks=options.checkpoint_dir and podrun.keras.Checkpoints(options.checkpoint_dir),
        verbose=2,
    ).history
    if podrun.init().instance == 0:
        digest = hashlib.sha256(b"".join(one.tobytes() for one in model.get_weights()))
        print(f"accuracy={history['val_accuracy'][-1]:.4f} weights={digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
