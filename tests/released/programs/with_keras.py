"""Trains up to step argv[2], with checkpoints in argv[1]. First prints what it has resumed."""

import sys

import keras
import numpy as np

import podrun.keras

keras.utils.set_random_seed(0)
points = np.arange(120, dtype="f4").reshape(40, 3)
model = keras.Sequential(
    [keras.Input([3]), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
)
podrun.keras.distribute(model, micro_batch_size=4)
model.compile("adam", "mse")
patience = keras.callbacks.EarlyStopping("loss", patience=100)


class Show(keras.callbacks.Callback):
    is_first = True

    def on_train_batch_begin(self, batch, logs=None):
        if self.is_first:
            self.is_first = False
            self.show()

    def on_train_batch_end(self, batch, logs=None):
        if int(model.optimizer.iterations) == int(sys.argv[2]):
            self.show()
        elif int(model.optimizer.iterations) > int(sys.argv[2]):
            sys.exit()

    def show(self):
        variables = [one.numpy().tolist() for one in model.weights + model.optimizer.variables]
        print(int(model.optimizer.iterations), variables, model.history.history, patience.best)


saving = podrun.keras.Checkpoints(sys.argv[1], every=7)
model.fit(points, points.sum(1), 8, epochs=9, verbose=0, callbacks=[patience, Show(), saving])
