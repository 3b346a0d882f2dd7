"""`--audit` for PyTorch: hashes tensors where they lie, moves them, and computes them again."""

import functools
import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from podrun._audit.step import Audit
from podrun._bytes import as_bytes
from podrun._training import generators
from podrun._training.batch import MicroBatch
from podrun.torch import _devices, _gradients, _randomness
from podrun.torch._gradient_hooks import GradientHooks
from podrun.torch._micro_steps import Training
from podrun.torch._model import ModelInfo
from podrun.torch._model_step import ModelStep
from podrun.torch._runner import Task, Work, run_serially

_CHUNK_LEN = 1 << 20
_ALIGNMENT = 64


class TensorAudit(Audit):
    def _hash(self, value: Tensor) -> Any:
        return hash_on_device(value) if _devices.is_on_gpu(value) else super()._hash(value)

    def _gpus(self, value: Tensor) -> Iterable[int]:
        return [value.device.index or 0] if _devices.is_on_gpu(value) else []

    def _pickled(self, micro_batch: MicroBatch) -> bytes:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(micro_batch)
        return file.getvalue()


def compute_again(
    training: Training,
    step: ModelStep,
    hooks: GradientHooks,
    info: ModelInfo,
    scale: Tensor,
    micro_batch: MicroBatch,
) -> None:
    """Runs a micro-batch of `Replicas.backward`, and undoes all that the function changes."""

    def compute(task: Task) -> _gradients.Gradients:
        gradients: _gradients.Gradients = {}
        with training.forward(task) as output:
            if (loss := _gradients.loss_of(output)) is not None:
                is_empty = bool(output.weight == 0)
                gradients, _ = _gradients.differentiate(
                    loss, is_empty, step.parameters, [], scale, hooks, micro_batch.index
                )
        return gradients | step.take_statistics(task.replica)

    with (
        generators.lock,
        _randomness.preserved([info.original.device]),
        training.guard.discarded(),
        hooks.installed(step.parameters),
    ):
        run_serially(Work(compute, step.submit), micro_batch.index, micro_batch, info.original)


def hash_on_device(tensor: Tensor) -> Tensor:
    """Sums the words, each times an odd factor. Integers wrap around, so any order gives that sum.

    To copy a gradient to the host would take many times as long as to compute it.
    """
    flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    # In words of 64 bits, two wrong signs would cancel.
    words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
    factors = _factors(tensor.device)
    return torch.stack([(one * factors[: len(one)]).sum() for one in words.split(_CHUNK_LEN)])


@functools.cache
def _factors(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    halves = torch.randint(1 << 62, (_CHUNK_LEN,), generator=generator, device="cpu")
    return (2 * halves + 1).to(device)


class _Pickler(pickle.Pickler):
    """Keeps a tensor's strides and alignment, by which kernels choose their order of additions.

    PyTorch's own way would send all of a view's base, and name the sender's GPU.
    """

    def reducer_override(self, one: Any) -> Any:
        is_plain = type(one) is Tensor and not (one.is_nested or one.is_quantized)
        if not (is_plain and one.layout == torch.strided):
            return NotImplemented
        last = sum((size - 1) * step for size, step in zip(one.shape, one.stride(), strict=True))
        span = one.detach().as_strided([last + 1 if one.numel() else 0], [1])
        offset = one.data_ptr() % _ALIGNMENT // one.element_size()
        form = one.shape, one.stride(), offset
        raw = as_bytes(span).numpy()
        return _rebuilt, (raw, one.dtype, one.device.type, form, one.requires_grad)


def _rebuilt(raw: Any, dtype: torch.dtype, device: str, form: Any, requires_grad: bool) -> Tensor:
    """A GPU without a number is the instance's own."""
    offset = form[-1]
    flat = torch.empty(offset + len(raw) // dtype.itemsize, dtype=dtype, device=device)
    if len(raw):
        flat[offset:].view(torch.uint8).copy_(torch.from_numpy(raw))
    return flat.as_strided(*form).detach().requires_grad_(requires_grad)
