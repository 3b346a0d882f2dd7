"""What a distributed model keeps from one `fit` or `evaluate` to the next."""

import random
from typing import Any

import keras

import podrun
from podrun import _exchange
from podrun._data.items import Batching
from podrun._patches.keras import pythonify_logs
from podrun._training import consistency, messages
from podrun._training.reporter import Reporter
from podrun._training.weight_history import WeightHistory
from podrun.keras import _unsupported, _variables
from podrun.keras._computation import Computation
from podrun.keras._step import Step


class Trainer:
    def __init__(
        self, job: podrun.Job, model: Any, steps: Batching, is_in_step: bool, accumulation: str
    ):
        self.job, self.model, self.steps, self.is_in_step = job, model, steps, is_in_step
        self.sizes = {
            "micro_batch_size": steps.micro_batch_size,
            "micro_batches_per_step": steps.micro_batches_per_step,
        }
        self._accumulation = accumulation
        self._compiled: dict[bool, tuple[list[object], Step]] = {}
        self.reporter = Reporter(job, _numbers)
        self.weight_history = WeightHistory(job)

    def begin(self, call: str, **settings: object) -> int:
        """Checks the model and the call. Returns a seed, which `set_random_seed` fixes."""
        self.model._assert_compile_called(call)
        _unsupported.check(self.model)
        consistency.check_equal(self.job, "their call", call + messages.format_settings(settings))
        return int(_exchange.broadcast(self.job, random.getrandbits(63)))

    def build(self, example: Any) -> None:
        """Makes the variables that are still missing, and gives all instances the same values."""
        self.model._symbolic_build(data_batch=keras.tree.map_structure(_with_text_typed, example))
        _unsupported.check(self.model)
        self.broadcast()

    def broadcast(self) -> None:
        _variables.broadcast(self.job, _variables.of_training(self.model))

    def step(self, is_training: bool, example: Any) -> Step:
        """Returns the step, compiled anew when Keras would, or when other variables are trained."""
        model = self.model
        basis = [model._loss_tracker, model.optimizer, model.run_eagerly, model.jit_compile]
        basis += [model.train_function if is_training else model.test_function]
        basis += [*model.trainable_variables, None, *model.variables, *model.metrics_variables]
        before, step = self._compiled.get(is_training, ([], None))
        if step is None or [*map(id, before)] != [*map(id, basis)]:
            step = Step(self.job, Computation(model, is_training), self._accumulation, example)
            self._compiled[is_training] = basis, step
        consistency.check_equal(self.job, "their call", "a step")
        return step

    def must_stop(self, flag: str) -> bool:
        """Whether any instance has set `flag`: a callback may go by what only its instance sees."""
        is_set = bool(getattr(self.model, flag))
        if self.job.num_instances > 1:
            is_set = consistency.any_true(self.job, is_set)
            setattr(self.model, flag, is_set)
        return is_set


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    return {name: one for name, one in pythonify_logs(logs).items() if isinstance(one, float)}


def _with_text_typed(array: Any) -> Any:
    is_text = array is not None and array.dtype.kind in "OSU"
    return keras.KerasTensor(array.shape, "string") if is_text else array
