"""Makes sure that the trainer gets all weights back from a checkpoint.

Some models, such as mixtures of experts, are saved under older names. `from_pretrained` converts
those, but the trainer does not: it would only log that they are missing, and train on.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import podrun


@contextmanager
def under_own_names(model: Any) -> Iterator[None]:
    model = getattr(model, "_orig_mod", model)
    with ExitStack() as stack:
        save = getattr(model, "save_pretrained", None)
        if save and "save_original_format" in inspect.signature(save).parameters:
            unconverted = functools.partial(save, save_original_format=False)
            stack.enter_context(patch.object(model, "save_pretrained", unconverted))
        yield


def check_loaded(trainer: Any, original: Callable[[Any], None], result: Any) -> None:
    original(result)
    model, missing = trainer.model, {*result.missing_keys}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A tied weight is saved under one of its names.
    loaded = {id(one) for name, one in parameters.items() if name not in missing}
    for name in sorted(missing - {*(getattr(model, "_keys_to_ignore_on_save", None) or ())}):
        if (
            name in parameters
            and parameters[name].requires_grad
            and id(parameters[name]) not in loaded
        ):
            raise podrun.CheckpointError(
                f"the checkpoint has no {name}, which would lose its training; if it has that "
                "under another name, load it with `from_pretrained`, and write it back by "
                "`save_pretrained(folder, save_original_format=False)`"
            )
