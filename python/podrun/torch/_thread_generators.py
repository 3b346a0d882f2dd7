"""Gives each replica's thread its own default generator on the CPU.

Every random operation ends in a kernel that takes a `generator`. Just above those kernels, the
thread's own is put in where the caller gave none. So other operations cost nothing extra, dropout
deep inside attention is covered, and the bits are those of the default generator with that seed.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_thread = threading.local()


class _DefaultOfThisThread:
    """For `torch.get_rng_state` and its like, on which activation checkpointing relies."""

    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "generator", torch.default_generator), name)


@functools.cache
def install() -> torch.library.Library:
    """The cache keeps the library, and so its kernels, alive."""
    library = torch.library.Library("aten", "IMPL")
    for schema in torch._C._jit_get_all_schemas():
        arguments = [argument.name for argument in schema.arguments]
        if schema.name.startswith("aten::") and "generator" in arguments:
            _intercept(library, schema, arguments.index("generator"))
    vars(torch.random)["default_generator"] = _DefaultOfThisThread()
    return library


def _intercept(library: torch.library.Library, schema: Any, position: int) -> None:
    name = f"{schema.name}.{schema.overload_name}".rstrip(".")
    try:
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
    except RuntimeError:  # Only TorchScript knows it.
        return
    if not has_kernel:
        return
    packet = getattr(torch.ops.aten, schema.name.removeprefix("aten::"))
    operation = getattr(packet, schema.overload_name or "default")
    is_positional = not schema.arguments[position].kwarg_only
    this_key, cpu = torch.DispatchKey.BackendSelect, torch.DispatchKey.CPU

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(this_key)
        is_given = kwargs.get("generator") is not None or (is_positional and len(args) > position)
        if not is_given and hasattr(_thread, "generator") and keys.highestPriorityTypeId() == cpu:
            kwargs["generator"] = _thread.generator
        return operation.redispatch(keys, *args, **kwargs)

    library.impl(operation, kernel, this_key.name, with_keyset=True)


@contextmanager
def own_generator(seed: int) -> Iterator[None]:
    outer = dict(vars(_thread))
    _thread.generator = torch.Generator().manual_seed(seed)
    try:
        yield
    finally:
        del _thread.generator
        vars(_thread).update(outer)
