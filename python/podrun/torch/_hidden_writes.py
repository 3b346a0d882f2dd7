"""Finds writes to weights that PyTorch does not count: those through `.data`, as for a teacher."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from podrun._values import checksums
from podrun.torch._model import ModelInfo


@contextmanager
def refused(info: ModelInfo) -> Iterator[None]:
    """Wraps a step's micro-batches. It reads the weights, so few steps should use it."""
    watched = [(name, one, one.dtype, checksums.sampled(one)) for name, one in _watched(info)]
    yield
    for name, tensor, dtype, checksum in watched:
        # Some libraries cast a weight in its first forward pass.
        if tensor.dtype == dtype and checksums.sampled(tensor) != checksum:
            raise NotImplementedError(
                f"a micro-batch changes {name}, as often as its instance has micro-batches, so the "
                "result would follow the layout; change it between steps, as after the optimizer's"
            )


def _watched(info: ModelInfo) -> Iterator[tuple[str, Tensor]]:
    """Outside the model only frozen weights count, since a trainable copy may be scratch space."""
    seen = {*map(id, info.original.statistics)}
    named = [
        (f"model.{path}".rstrip(".") + f".{name}", one)
        for path, module in info.modules.items()
        for name, one in (module._parameters | module._buffers).items()
        if name not in module._non_persistent_buffers_set
    ]
    modules = (one for one in gc.get_objects() if issubclass(type(one), nn.Module))
    named += [
        (f"the frozen {name} of a {type(module).__name__} outside the model", one)
        for module in modules
        for name, one in vars(module).get("_parameters", {}).items()
        if one is not None and not one.requires_grad
    ]
    for name, one in named:
        if one is not None and type(one) in (Tensor, nn.Parameter) and id(one) not in seen:
            seen.add(id(one))
            if one.layout == torch.strided and not one.is_quantized:
                yield name, one
