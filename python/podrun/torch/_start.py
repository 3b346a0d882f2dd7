"""Makes sure that all instances start from one model."""

import torch
from torch import Tensor, nn

import podrun
from podrun._bytes import as_bytes
from podrun._training import alike, notes
from podrun._values import checksums
from podrun.torch._reach import Reach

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
    for name, tensor in _tensors(model):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} has no shape yet; run the model once first")


def check_alike(job: podrun.Job, model: nn.Module) -> None:
    alike.check_versions(job, "PyTorch", str(torch.__version__))
    alike.check_models(job, _description(model))


def broadcast(job: podrun.Job, tensors: list[Tensor]) -> None:
    if job.num_instances == 1:
        return
    for tensor in tensors:
        if tensor.layout == torch.strided:
            own = as_bytes(tensor)
            first = job.broadcast(own.clone())
            # An expanded buffer cannot be written, and is the same everywhere.
            if not torch.equal(first, own):
                with torch.no_grad():
                    tensor.copy_(first.view(tensor.dtype).view(tensor.shape))


def broadcast_reached(job: podrun.Job, model: nn.Module, reach: Reach) -> None:
    """The other tensors of modules, such as a teacher's or a loss's, start alike too."""
    if job.num_instances == 1:
        return
    # A difference in these is a mistake, which the check of the weights must still see.
    of_model = {id(tensor) for _, tensor in _tensors(model)}
    tensors = {
        space.prefix + name: value
        for space in reach.spaces
        for name, value in (space.entries.items() if space.kind != "loose" else ())
        if type(value) in (Tensor, nn.Parameter)
        and id(value) not in of_model
        and value.is_leaf
        and not (value.is_meta or value.is_nested)
    }
    own = {
        name: (str(one.dtype), one.shape, checksums.sampled(one)) for name, one in tensors.items()
    }
    if notes.is_unanimous(job, own):
        return
    first, *others = job.all_gather_object(own)
    for name, form in first.items():
        forms = [other.get(name, ()) for other in others]
        if all(one[:2] == form[:2] for one in forms) and any(one != form for one in forms):
            broadcast(job, [tensors[name]])


def _tensors(model: nn.Module) -> list[tuple[str, Tensor]]:
    parameters = model.named_parameters(remove_duplicate=False)
    return [*parameters, *model.named_buffers(remove_duplicate=False)]


def _description(model: nn.Module) -> list[str]:
    lines = []
    first_names: dict[int, str] = {}
    for name, tensor in _tensors(model):
        first = first_names.setdefault(id(tensor), name)
        traits = [str(tensor.dtype).removeprefix("torch."), f"shape {list(tensor.shape)}"]
        traits += [f"on {tensor.device.type}"]
        traits += ["frozen"] * (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
        traits += [f"tied to {first}"] * (first != name)
        lines.append(f"{name} ({', '.join(traits)})")
    modules = model.named_modules(prefix="model")
    return lines + [f"{name} ({type(module).__name__})" for name, module in modules]
