"""PopDist's Keras test. Usage: popdist_keras.py REPLICAS ACCUMULATION...; it prints JSON."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

import podrun.keras
import popdist

GLOBAL_BATCH = 16
replicas, *accumulations = map(int, sys.argv[1:])
job = podrun.init(replicas)


def train(accumulation, num_updates, reduce_metrics):
    micro_batches = replicas * accumulation
    x = np.linspace(0, 1, GLOBAL_BATCH * num_updates, dtype="f")[:, None]
    dataset = tf.data.Dataset.from_tensor_slices((x, np.zeros_like(x)))
    dataset = dataset.shard(popdist.getNumInstances(), popdist.getInstanceIndex())
    dataset = dataset.batch(GLOBAL_BATCH // micro_batches, drop_remainder=True).repeat()
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), layer])
    podrun.keras.distribute(
        model, micro_batches_per_step=micro_batches, reduce_metrics=reduce_metrics
    )
    model.compile(
        keras.optimizers.SGD(1.0), "mse", metrics=["mse"], steps_per_execution=num_updates
    )
    own = podrun.keras.sharded_by_instance(dataset)
    history = model.fit(own, steps_per_epoch=num_updates, verbose=0).history
    return model.get_weights()[0].item(), [*history["loss"], *history["mse"]]


weights = [train(accumulation, 1, "in_step")[0] for accumulation in accumulations]
averages = [train(accumulations[0], 2, kind)[1] for kind in ("in_step", "on_host")]
print(json.dumps({"weights": weights, "averages": averages}))
