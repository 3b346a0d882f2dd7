"""Makes `torch.distributed` refuse a collective inside a micro-batch, on every back end."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from podrun import _native

_STEMS = ("all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv")


@functools.cache
def install() -> None:
    for name in dir(dist.ProcessGroup):
        if name.startswith(_STEMS) or name.endswith("barrier"):
            setattr(dist.ProcessGroup, name, _checked(getattr(dist.ProcessGroup, name)))


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        _native.check_outside_micro_batch()
        return method(*arguments, **options)

    return call
