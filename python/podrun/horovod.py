"""Horovod's host-side collectives, on podrun's: `import podrun.horovod as hvd`.

They take NumPy arrays and tensors of PyTorch, TensorFlow or JAX, and return the kind that they
were given. They run eagerly, and no gradient flows through them. `name` is only a label: calls
are matched by their order. The operations are `Average`, `Sum`, `Min` and `Max`.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, Literal, TypeAlias

import numpy as np

import podrun
from podrun import _native

__all__ = [
    "Average",
    "Max",
    "Min",
    "Sum",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_parameters",
    "grouped_allreduce",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "size",
]

Average: Final = "mean"
Sum: Final = "sum"
Min: Final = "min"
Max: Final = "max"
_Op: TypeAlias = Literal["sum", "mean", "min", "max"]


def init() -> None:
    """Joins the job."""
    podrun.init()


def rank() -> int:
    """This instance's number."""
    return podrun.init().instance


def size() -> int:
    """Instances in the job."""
    return podrun.init().num_instances


def local_rank() -> int:
    """This instance's number on its host."""
    return _native.local_place(podrun.init())[0]


def local_size() -> int:
    """Instances on this host."""
    return _native.local_place(podrun.init())[1]


def allreduce(
    tensor: Any, average: bool | None = None, name: str | None = None, op: _Op | None = None
) -> Any:
    """Returns the average of all instances' tensors, or what `op` says. Integers round down."""
    if average is not None and op is not None:
        raise ValueError("`average` and `op` say the same thing; give only `op`")
    op = op or (Sum if average is False else Average)
    job = podrun.init()
    values, restore = _host_copy(tensor)
    if op == Average and "int" in str(values.dtype):
        job.all_reduce(values, Sum)
        values //= len(job.members)
        return restore(values)
    return restore(job.all_reduce(values, op))


def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    op: _Op | None = None,
) -> list[Any]:
    """`allreduce`, for each of `tensors`."""
    return [allreduce(tensor, average, name, op) for tensor in tensors]


def allgather(tensor: Any, name: str | None = None) -> Any:
    """Joins all instances' tensors along their first axis, in which they may differ."""
    values, restore = _host_copy(tensor)
    pieces = podrun.init().all_gather_object(values if values.ndim else values.reshape(1))
    kinds = [f"{piece.dtype} {tuple(piece.shape[1:])}" for piece in pieces]
    if len(set(kinds)) > 1:
        raise podrun.MismatchError(
            f"allgather needs rows of one type and shape, and the instances have {kinds}"
        )
    is_numpy = isinstance(values, np.ndarray)
    return restore(np.concatenate(pieces) if is_numpy else sys.modules["torch"].cat(pieces))


def broadcast(tensor: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the tensor of instance `root_rank`."""
    values, restore = _host_copy(tensor)
    return restore(podrun.init().broadcast(values, root_rank))


def broadcast_parameters(
    params: Mapping[str, Any] | Iterable[tuple[str, Any]], root_rank: int = 0
) -> None:
    """Gives a `state_dict()` or `named_parameters()` the values of `root_rank`, in place."""
    named = list(params.items() if isinstance(params, Mapping) else params)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in named):
        raise TypeError("the parameters have no names; give state_dict() or named_parameters()")
    for name, value in sorted(named, key=lambda pair: pair[0]):
        if hasattr(value, "assign"):
            value.assign(broadcast(value, root_rank, name))
        elif _is_from("torch", value):
            value.detach().copy_(broadcast(value, root_rank, name))
        else:
            podrun.init().broadcast(value, root_rank)


def _is_from(framework: str, value: object) -> bool:
    return any(base.__module__.partition(".")[0] == framework for base in type(value).__mro__)


def _host_copy(tensor: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A copy that a collective may overwrite, and the way back to the caller's kind."""
    if _is_from("torch", tensor):
        return tensor.detach().to("cpu", copy=True), lambda values: values.to(tensor.device)
    copy = np.array(tensor, order="C")
    if _is_from("tensorflow", tensor):
        return copy, sys.modules["tensorflow"].convert_to_tensor
    if _is_from("jax", tensor) or _is_from("jaxlib", tensor):
        return copy, sys.modules["jax.numpy"].asarray
    return copy, lambda values: values
