"""Makes sure that the trainer gets all weights back from a checkpoint.

Some models, such as mixtures of experts, are saved under older names. `from_pretrained` converts
those, but the trainer does not: it would only log that they are missing, and train on. Of a prompt
encoder, PEFT saves only the output.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import podrun

_PROMPT_FILE = "podrun_prompt_encoder.pt"


@contextmanager
def under_own_names(model: Any) -> Iterator[None]:
    model = getattr(model, "_orig_mod", model)
    with ExitStack() as stack:
        save = getattr(model, "save_pretrained", None)
        if save and "save_original_format" in inspect.signature(save).parameters:
            unconverted = functools.partial(save, save_original_format=False)
            stack.enter_context(patch.object(model, "save_pretrained", unconverted))
        elif save and hasattr(model, "prompt_encoder"):
            whole = functools.partial(_save_prompt_encoder, save, model)
            stack.enter_context(patch.object(model, "save_pretrained", whole))
        yield


def _save_prompt_encoder(
    save: Callable[..., None], model: Any, folder: str, **options: Any
) -> None:
    save(folder, **options)
    trained = {name for name, one in model.named_parameters() if one.requires_grad}
    state = {name: one.cpu() for name, one in model.state_dict().items() if name in trained}
    torch.save(state, Path(folder, _PROMPT_FILE))


def load(trainer: Any, original: Callable[..., None], folder: str, *more: Any) -> None:
    if not (file := Path(folder, _PROMPT_FILE)).exists():
        return original(folder, *more)
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    loaded = model.load_state_dict(torch.load(file, weights_only=True), strict=False)
    check_loaded(trainer, lambda _: None, loaded)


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
