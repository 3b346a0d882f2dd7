"""A sound Keras program, with dropout and batch norm."""

import keras
import numpy as np

import podrun.keras

keras.utils.set_random_seed(0)
points = np.random.randn(48, 4)
layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
model = podrun.keras.distribute(keras.Sequential(layers), micro_batch_size=2)
model.compile("sgd", "mse")
model.fit(points, points.sum(1), batch_size=24, epochs=9)
