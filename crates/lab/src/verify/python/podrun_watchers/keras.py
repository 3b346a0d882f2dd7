"""Watches the steps of `model.fit`, from its callbacks. They do not see the gradients."""

import os
import sys
from typing import Any

from podrun_watchers import Step


def watch(module: Any) -> None:
    callbacks, steps = module.CallbackList, []
    begin, end = callbacks.on_train_batch_begin, callbacks.on_train_batch_end

    def on_train_batch_begin(self: Any, batch: int, logs: object = None) -> None:
        begin(self, batch, logs)
        steps.append(Step())
        record(steps[-1], "start", self.model.trainable_weights)

    def on_train_batch_end(self: Any, batch: int, logs: object = None) -> None:
        step, model = steps.pop(), self.model
        record(step, "buffer", model.non_trainable_weights)
        record(step, "weight", model.trainable_weights)
        record(step, "state", model.optimizer.variables if model.optimizer else [])
        seed = sys.modules["keras.src.utils.rng_utils"].get_random_seed()
        wrapper = "replicas" if "_podrun_trainer" in vars(model) else "none"
        step.write("Keras", wrapper, os.urandom(8) if seed is None else seed)
        end(self, batch, logs)

    callbacks.on_train_batch_begin = on_train_batch_begin
    callbacks.on_train_batch_end = on_train_batch_end


def record(step: Step, stage: str, variables: list[Any]) -> None:
    for variable in variables:
        step.record_array(stage, variable.path, variable.numpy())
