"""Patches Accelerate's view of the job, on which Transformers builds too."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any
from unittest.mock import patch

import accelerate
from accelerate.utils import DistributedType

from podrun import Error, _native, _recovery, _versions
from podrun._exact import training
from podrun._patches import PrivateNames

_state = PrivateNames("accelerate", "exact training")
_SHARED = [
    _state.get(f"accelerate.state:{name}._shared_state")
    for name in ("PartialState", "AcceleratorState")
]
add_loader = _state.get("accelerate.state:GradientState._add_dataloader")
remove_loader = _state.get("accelerate.state:GradientState._remove_dataloader")
is_one_process = False
own_schedulers = weakref.WeakKeyDictionary[Any, Callable[..., Any]]()


def require(accelerator: Any) -> None:
    _versions.require_known("accelerate")
    install()
    _state.require(accelerator, "_models", "_optimizers", "_schedulers", "_dataloaders", "_do_sync")
    usual = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)
    kind = accelerator.distributed_type
    if kind not in usual or accelerator.parallelism_config:
        name = "a parallelism_config" if kind in usual else kind.value
        raise Error(
            f"{name} splits the model by the layout, so podrun cannot make it exact; train "
            "without it, or drop --exact"
        )


def construct(state: Any, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    """Joins the job before `PartialState` would, which then takes podrun's group and GPU."""
    if not _SHARED[0]:
        training.join()
        is_on_cpu = options.get("cpu", arguments and arguments[0])
        if (gpu := training.own_gpu()) and not is_on_cpu:
            os.environ.setdefault("ACCELERATE_TORCH_DEVICE", str(gpu))
    original(state, *arguments, **options)


@contextmanager
def one_process(is_first: bool = False) -> Iterator[None]:
    """Inside, Accelerate neither wraps, shards, gathers nor scales. The rank stays, or is 0."""
    global is_one_process
    alone: dict[str, object] = {"distributed_type": DistributedType.NO, "num_processes": 1}
    alone |= {"process_index": 0} if is_first else {}
    states = [one for one in _SHARED if one]
    before, was_one = [{key: one[key] for key in alone} for one in states], is_one_process
    for state in states:
        state.update(alone)
    is_one_process = True
    try:
        yield
    finally:
        is_one_process = was_one
        for state, real in zip(states, before, strict=True):
            state.update(real)


@contextmanager
def as_member() -> Iterator[None]:
    """While instances are missing, nothing waits for them, and the first survivor writes."""
    with ExitStack() as stack:
        if _recovery.state.purpose != "whole":
            stack.enter_context(one_process(is_first=_native.members().instance == 0))
            # `save_pretrained` asks PyTorch for its rank.
            stack.enter_context(patch("torch.distributed.is_initialized", lambda: False))
        yield


@contextmanager
def undivided() -> Iterator[None]:
    """`backward` would divide each loss by the accumulation, where podrun divides their sum."""
    with patch.dict(accelerate.state.GradientState().plugin_kwargs, num_steps=1):
        yield


@functools.cache
def install() -> None:
    """Patches what an attribute of one `Accelerator` cannot replace."""
    kind, loaders = accelerate.Accelerator, accelerate.data_loader
    real, skip = kind.num_processes.fget, loaders.skip_first_batches

    def num_processes(accelerator: Any) -> Any:
        adapter = vars(accelerator).get("podrun")
        if adapter is None:
            return real(accelerator)
        return adapter.processes(real(accelerator), sys._getframe(1))

    kind.num_processes = property(num_processes)
    # Scripts have imported this function by now, so its code must change, and not its name.
    vars(loaders)["_podrun_skip"] = FunctionType(
        skip.__code__, vars(loaders), None, skip.__defaults__
    )
    skip.__code__ = _skip_first_batches.__code__


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    if hasattr(dataloader, "without_first"):
        return dataloader.without_first(num_batches)
    return globals()["_podrun_skip"](dataloader, num_batches)


@functools.cache
def route_steps(kind: Any) -> None:
    """Lets `own_schedulers` decide on a step. An attribute of a scheduler would enter its state."""
    original = kind.step

    @functools.wraps(original)
    def step(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        if route := own_schedulers.get(scheduler):
            return route(functools.partial(original, scheduler), *arguments, **options)
        return original(scheduler, *arguments, **options)

    kind.step = step
