"""Makes all instances start from one model, and notices when their weights drift apart."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import podrun
from podrun import _exchange, _recovery
from podrun._bytes import as_bytes
from podrun._training import consistency
from podrun._values import checksums
from podrun.torch._reachable import Reachable
from podrun.torch._sharding.tensor import ShardedTensor

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def check_usable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, _WRAPPERS):
            raise TypeError(f"{name} is a {type(module).__name__}; give the model without it")
        if isinstance(module, nn.SyncBatchNorm):
            raise TypeError(
                f"{name} is a SyncBatchNorm, whose result depends on the layout; use plain batch "
                "norm, and a larger micro-batch for more samples"
            )
    for name, tensor in named_tensors(model):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet; run the model once first")


def check_same_model(job: podrun.Job, model: nn.Module) -> None:
    consistency.check_versions(job, "PyTorch", str(torch.__version__))
    consistency.check_models(job, _description(model))


def broadcast(job: podrun.Job, tensors: list[Tensor], root: int = 0) -> None:
    if job.num_instances == 1:
        return
    for tensor in tensors:
        if _is_whole(tensor):
            own = as_bytes(tensor)
            first = job.broadcast(own.clone(), root)
            # An expanded buffer cannot be written, and is the same everywhere.
            if not torch.equal(first, own):
                with torch.no_grad():
                    tensor.copy_(first.view(tensor.dtype).view(tensor.shape))


def broadcast_unsaved(job: podrun.Job, tensors: list[Tensor]) -> None:
    """For tensors that the state may lack, which a replacement has therefore made anew."""
    broadcast(job, tensors, _recovery.state.veteran)


def broadcast_reachable(job: podrun.Job, model: nn.Module, reachable: Reachable) -> None:
    """Broadcasts the tensors of other modules that the function reaches, such as a teacher's."""
    if job.num_instances == 1:
        return
    # A difference in the model's own is a mistake, which the weight check must still see.
    of_model = {id(tensor) for _, tensor in named_tensors(model)}
    tensors = {
        scope.prefix + name: value
        for scope in reachable.scopes
        for name, value in (scope.entries.items() if scope.kind != "other" else ())
        if type(value) in (Tensor, nn.Parameter)
        and id(value) not in of_model
        and value.is_leaf
        and not (value.is_meta or value.is_nested)
    }
    own = {name: (str(t.dtype), t.shape, checksums.sampled(t)) for name, t in tensors.items()}
    if consistency.all_equal(job, own):
        return
    first, *others = _exchange.all_gather(job, own)
    for name, form in first.items():
        forms = [other.get(name, ()) for other in others]
        if all(one[:2] == form[:2] for one in forms) and any(one != form for one in forms):
            broadcast_unsaved(job, [tensors[name]])


class WeightCheck:
    """Checksums the weights, which is slow, in a few steps and when the counts of writes differ."""

    def __init__(self, job: podrun.Job, parameters: list[Tensor]) -> None:
        self._job, self._steps, self._writes = job, 0, _writes(parameters)
        self._group = _recovery.state.number

    def count_writes(self, parameters: list[Tensor]) -> int:
        """Returns the writes since the last call."""
        before, self._writes = self._writes, _writes(parameters)
        return self._writes - before

    def check(self, parameters: list[Tensor], are_writes_equal: bool) -> None:
        if self._group != _recovery.state.number:
            self._group, self._steps = _recovery.state.number, 0
        self._steps += 1
        if not are_writes_equal or consistency.is_due(self._steps):
            dense = (as_bytes(one) for one in parameters if _is_whole(one))
            fix = (
                "load or change them on all instances alike, and not in the forward pass, and "
                "give all the same learning rate"
            )
            consistency.check_weights(self._job, dense, fix)

    def before_evaluation(self, parameters: list[Tensor]) -> None:
        writes = self.count_writes(parameters)
        _recovery.repeat(lambda: self.check(parameters, consistency.all_equal(self._job, writes)))


def gathered_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Yields each one whole. The other instances serve a sharded one in their next call."""
    for one in model.parameters():
        if isinstance(one, ShardedTensor):
            yield one.detach().clone()
        elif one.layout == torch.strided:
            yield one


def whole_parameters(model: nn.Module) -> Iterator[Tensor]:
    """Yields all, or none if any is sharded. It needs no other instance."""
    parameters = [*model.parameters()]
    yield from parameters if all(map(_is_whole, parameters)) else ()


def _is_whole(tensor: Tensor) -> bool:
    """Of a sharded tensor there is one copy, so the instances cannot differ in it."""
    return tensor.layout == torch.strided and not isinstance(tensor, ShardedTensor)


def _writes(parameters: list[Tensor]) -> int:
    return sum(parameter._version for parameter in parameters)


def named_tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return [*parameters, *model.named_buffers(remove_duplicate=False)]


def _description(model: nn.Module) -> list[str]:
    lines = []
    first_names: dict[int, str] = {}
    for name, tensor in named_tensors(model):
        first = first_names.setdefault(id(tensor), name)
        traits = [str(tensor.dtype).removeprefix("torch."), f"shape {list(tensor.shape)}"]
        traits += [f"on {tensor.device.type}"]
        traits += ["frozen"] * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
        traits += [f"tied to {first}"] * (first != name)
        lines.append(f"{name} ({', '.join(traits)})")
    modules = model.named_modules(prefix="model")
    return lines + [f"{name} ({type(module).__name__})" for name, module in modules]
