"""Patches Transformers, and names the private parts of its `Trainer` that the adapter replaces."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import transformers

from podrun import _versions
from podrun._exact.sizes import Request, Sizes
from podrun._patches import PrivateNames, accelerate

_trainer = PrivateNames("transformers", "exact training")
_METHODS = [
    "_evaluate",
    "_prepare_for_training",
    "_maybe_log_save_evaluate",
    "_track_num_input_tokens",
]
_METHODS += ["_load_from_checkpoint", "_save_checkpoint", "_save_rng_state", "_load_rng_state"]
_METHODS += ["_load_optimizer_and_scheduler", "_issue_warnings_after_load"]
_requests: dict[int, Request] = {}


def require(trainer: Any) -> None:
    _versions.require_known("transformers")
    _trainer.require(trainer, *_METHODS, "_train_batch_size", "_get_output_dir")


def request_of(args: Any) -> Request:
    """It is no attribute of `args`, since checkpoints hold those, and must load without podrun."""
    if id(args) not in _requests:
        _requests[id(args)] = Request()
        weakref.finalize(args, _requests.pop, id(args))
    return _requests[id(args)]


def script_sizes(args: Any) -> tuple[int, int]:
    return args.per_device_train_batch_size, args.gradient_accumulation_steps


def construct(args: Any, original: Callable[[Any], None]) -> None:
    answer_world_size()
    original(args)


@functools.cache
def answer_world_size() -> None:
    """Patches `TrainingArguments`, so that a schedule made from it does not follow the layout."""
    kind: Any = transformers.TrainingArguments
    real = kind.world_size.fget

    def world_size(args: Any) -> int:
        def guess() -> Sizes | None:
            return request_of(args).sizes_for(*script_sizes(args))

        if accelerate.is_one_process:
            return 1
        return request_of(args).processes(real(args), sys._getframe(1), guess)

    kind.world_size = property(world_size)
