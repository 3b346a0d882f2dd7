"""`distribute`, which routes a model's `fit` and `evaluate` to podrun's."""

import functools
import sys
from typing import Any, Literal, TypeVar

import keras

import podrun
from podrun import _native
from podrun._checks import check_int
from podrun._data.items import Batching
from podrun._patches import keras as patches
from podrun._training import consistency, messages, process
from podrun._training.step import is_exact
from podrun.keras import _back_ends, _unsupported, _variables
from podrun.keras._evaluate import evaluate
from podrun.keras._fit import fit
from podrun.keras._trainer import Trainer

_Model = TypeVar("_Model")


def distribute(
    model: _Model,
    *,
    micro_batch_size: int | None = None,
    micro_batches_per_step: int | None = None,
    reduce_metrics: Literal["in_step", "on_host"] = "in_step",
    accumulation: Literal["exact", "plain"] = "exact",
) -> _Model:
    """Makes `model.fit` and `model.evaluate` run on all the job's replicas, and returns `model`.

    All instances call this, and those two, alike. Give one of the first two arguments. They say
    what a *batch* is: `batch_size` samples of an array, or one element of a data set.

    Args:
        micro_batch_size: A batch is one step's, and is cut into micro-batches of this size.
        micro_batches_per_step: A batch is a micro-batch, and so many of them make a step.
        reduce_metrics: "in_step" combines the instances' metrics in every step. "on_host" does so
            once, after the epoch; until then a step's logs cover only this instance, but for the
            loss.
        accumulation: "plain" keeps only one copy of the gradients for each replica. The bits then
            repeat only with the same number of replicas.
    """
    process.refuse_sharding("Keras")
    _unsupported.check(model)
    if (micro_batch_size is None) == (micro_batches_per_step is None):
        raise TypeError(
            "give either micro_batch_size, if your batches are to be cut into micro-batches, or "
            "micro_batches_per_step, if they are micro-batches already"
        )
    if reduce_metrics not in ("in_step", "on_host"):
        raise ValueError(f'reduce_metrics is {reduce_metrics!r}; give "in_step" or "on_host"')
    is_exact(accumulation)
    sizes = {"micro_batch_size": micro_batch_size, "micro_batches_per_step": micro_batches_per_step}
    given = {name: check_int(name, size) for name, size in sizes.items() if size is not None}
    steps = Batching(given.get("micro_batch_size"), given.get("micro_batches_per_step"))

    job = _native.members()
    _set_up(job)
    options = {**given, "reduce_metrics": reduce_metrics, "accumulation": accumulation}
    settings = messages.format_settings(options)
    consistency.check_equal(job, "their settings", f"{keras.config.backend()} {settings}")
    _back_ends.module().set_up(job)
    trainer = Trainer(job, model, steps, reduce_metrics == "in_step", accumulation)
    # Keras's own `__setattr__` would track the trainer, and try to save it.
    object.__setattr__(model, patches.TRAINER, trainer)
    _variables.broadcast(job, _variables.of_layers(model))
    return model


def patch_methods() -> None:
    patches.replace_method("fit", fit, _warn_of_local_fit)
    patches.replace_method("evaluate", evaluate)
    patches.replace_method("train_on_batch", _unsupported.train_on_batch, _warn_of_local_fit)


@functools.cache
def _set_up(job: podrun.Job) -> None:
    framework = sys.modules[keras.config.backend()]
    process.record_versions(job, keras, framework)
    consistency.check_versions(job, "Keras", f"{keras.__version__} on {framework.__version__}")
    if job.instance > 0:
        keras.config.disable_interactive_logging()
        patches.skip_saving()


def _warn_of_local_fit(model: Any) -> None:
    _, instances, _ = _native.bare_place()
    if instances > 1:
        messages.warn_now(
            f"{model.name!r} trains on this instance alone; give it to podrun.keras.distribute, "
            "also after it is loaded or cloned"
        )
