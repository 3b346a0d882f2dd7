"""The one call, and how it takes over a model's methods."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib

import podrun
from podrun import _native
from podrun._data.items import Steps
from podrun._numbers import whole_number
from podrun._training import alike, notes, process
from podrun._training.stepper import is_exact
from podrun.keras import _back_ends, _refusals, _variables
from podrun.keras._evaluate import evaluate
from podrun.keras._fit import fit
from podrun.keras._trainer import Trainer

_Model = TypeVar("_Model")
_ATTRIBUTE = "_podrun_trainer"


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
    _refusals.check(model)
    if (micro_batch_size is None) == (micro_batches_per_step is None):
        raise TypeError(
            "give either micro_batch_size, if your batches are to be cut into micro-batches, or "
            "micro_batches_per_step, if they are micro-batches already"
        )
    if reduce_metrics not in ("in_step", "on_host"):
        raise ValueError(f'reduce_metrics is {reduce_metrics!r}; give "in_step" or "on_host"')
    is_exact(accumulation)
    sizes = {"micro_batch_size": micro_batch_size, "micro_batches_per_step": micro_batches_per_step}
    given = {name: whole_number(name, size) for name, size in sizes.items() if size is not None}
    steps = Steps(given.get("micro_batch_size"), given.get("micro_batches_per_step"))

    job = podrun.init()
    _set_up(job)
    settings = notes.listed(given, reduce_metrics=reduce_metrics, accumulation=accumulation)
    notes.agree(job, "their settings", f"{keras.config.backend()} {settings}")
    _back_ends.module().set_up(job)
    trainer = Trainer(job, model, steps, reduce_metrics == "in_step", accumulation)
    # Keras would track it, and try to save it.
    object.__setattr__(model, _ATTRIBUTE, trainer)
    _variables.broadcast(job, _variables.of_layers(model))
    return model


def take_over_methods() -> None:
    """In the base class, so that a subclass's own `fit` reaches ours by `super()`."""
    _replace("fit", fit, _warn_of_a_lone_fit)
    _replace("evaluate", evaluate)
    _replace("train_on_batch", _refusals.train_on_batch, _warn_of_a_lone_fit)


@functools.cache
def _set_up(job: podrun.Job) -> None:
    framework = sys.modules[keras.config.backend()]
    process.announce(job, keras, framework)
    alike.check_versions(job, "Keras", f"{keras.__version__} on {framework.__version__}")
    if job.instance > 0:
        keras.config.disable_interactive_logging()
        for name in ("save", "save_weights", "export"):
            _replace(name, lambda *_, **__: None)
        # These are behind `keras.saving`, whose functions a program may have imported already.
        _skip_files(saving_lib, "save_model")
        _skip_files(saving_lib, "save_weights_only")
        _skip_files(legacy_h5_format, "save_model_to_hdf5")


def _skip_files(module: Any, name: str) -> None:
    usual = getattr(module, name)

    @functools.wraps(usual)
    def save(model: Any, filepath: Any, *arguments: Any, **options: Any) -> None:
        if not (_trainer_of(model) and isinstance(filepath, str | os.PathLike)):
            usual(model, filepath, *arguments, **options)

    setattr(module, name, save)


def _trainer_of(model: Any) -> Trainer | None:
    """A shallow copy of a model has the attribute too."""
    trainer: Trainer | None = vars(model).get(_ATTRIBUTE)
    return trainer if trainer and trainer.model is model else None


def _replace(
    name: str, ours: Callable[..., Any], otherwise: Callable[[Any], None] | None = None
) -> None:
    usual = getattr(keras.Model, name)

    @functools.wraps(usual)
    def method(model: Any, *arguments: Any, **options: Any) -> Any:
        if trainer := _trainer_of(model):
            return ours(trainer, *arguments, **options)
        if otherwise:
            otherwise(model)
        return usual(model, *arguments, **options)

    setattr(keras.Model, name, method)


def _warn_of_a_lone_fit(model: Any) -> None:
    _, instances, _ = _native.bare_place()
    if instances > 1:
        notes.warn_here(
            f"{model.name!r} trains on this instance alone; give it to podrun.keras.distribute, "
            "also after it is loaded or cloned"
        )
