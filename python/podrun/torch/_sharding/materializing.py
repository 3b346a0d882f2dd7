"""Gives a model on the meta device its weights, one tensor at a time."""

import math
import os
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import podrun
from podrun import _exchange, _native
from podrun._patches import torch as patches
from podrun._training import consistency, messages
from podrun.torch import _devices, _model_sync, _randomness
from podrun.torch._setup import init
from podrun.torch._sharding import model as sharding
from podrun.torch._sharding import requests, tensor
from podrun.torch._sharding.estimate import Estimate
from podrun.torch._sharding.model import Level, LevelName
from podrun.torch._sharding.stored_weights import StoredWeights
from podrun.torch._sharding.tensor import ShardedTensor
from podrun.torch._sharding.weights import shard_weights, shardable_weights

_Model = TypeVar("_Model", bound=nn.Module)


def materialize(
    model: _Model,
    weights: str | os.PathLike[str] | None = None,
    *,
    strict: bool = True,
    shard: LevelName | None = None,
) -> _Model:
    """Gives a model that was built under `torch.device("meta")` its weights, and returns it.

    With sharded weights, no instance holds the whole model at any time. The weights are the same
    on any layout and at any level. All instances call it alike.

    Args:
        weights: A safetensors file, or a folder as `save_pretrained` writes it. An instance reads
            only its own slices. Without it, each module's `reset_parameters` initializes the model,
            and then its `_init_weights`, if it has that.
        strict: With False, what `weights` lacks is initialized so too, such as a new head.
        shard: As for `Replicas`.
    """
    job = init()
    _model_sync.check_usable(model)
    _model_sync.check_same_model(job, model)
    level, device = sharding.choose_level(job, shard), _devices.default_device(job)
    Estimate(job, [*model.parameters()]).advise(level, device)
    stored = None if weights is None else StoredWeights(weights, model)
    tensors = _tensors(model)
    given = stored.names if stored else {}
    if real := [name for name in given if not tensors[name].is_meta and _is_weight(tensors[name])]:
        raise ValueError(f'{real[0]} has weights already; build the model on the device "meta"')
    loaded = {id(tensors[name]) for name in given}
    # The count of writes shows an initialization that only the constructor makes.
    writes = {name: one._version for name, one in tensors.items()}
    fresh = {name for name, one in tensors.items() if one.is_meta and id(one) not in loaded}
    _check_fresh(model, fresh, weights if strict else None)
    kept = {name for name, one in tensors.items() if _is_weight(one) and not one.is_meta}
    sharded = {*map(id, shardable_weights(model) if level == Level.WEIGHTS else ())}
    patches.drop_weak_references(model)
    for one in {id(one): one for one in tensors.values() if one.is_meta}.values():
        _allocate(one, device, id(one) in sharded, is_marked=id(one) not in loaded)
    before = {name: one._version for name, one in tensors.items()}
    seed = _exchange.broadcast(job, int(torch.randint(2**62, (), device="cpu")))
    with torch.no_grad(), _randomness.preserved([device]):
        _initialize(model, "", None, {*_prefixes(fresh)}, lambda name: _seed(seed, name, device))
    for name, one in _tensors(model).items():
        count = one._version - before[name] if one is tensors.get(name) else math.inf
        if name in fresh:
            _check_initialized(job, name, one, count, writes[name])
        elif name in kept and count:
            raise ValueError(f"to initialize the model changes {name}, which has weights already")
    if stored:
        job.barrier()
        stored.fill(_tensors(model))
        if new := sorted(fresh & model.state_dict().keys()):
            messages.note(f"{weights} lacks {', '.join(new[:4])}, so that starts untrained")
    requests.forget_reads()
    if level == Level.WEIGHTS:
        shard_weights(job, model, device)
    return model.to(device)


def _check_fresh(model: nn.Module, fresh: set[str], must_have_all: object) -> None:
    if must_have_all and (lacking := sorted(fresh & model.state_dict().keys())):
        raise ValueError(
            f"{must_have_all} lacks {len(lacking)} of the model's tensors, such as {lacking[0]}; "
            "to start those untrained pass strict=False, and for a model whose tensors "
            "Transformers renames as it loads them, use `from_pretrained`"
        )
    if fresh and any(hasattr(module, "adapter_layer_names") for module in model.modules()):
        raise ValueError(
            "PEFT cannot initialize its adapter on the meta device; call podrun.torch.materialize "
            "on the base model, and add the adapter then"
        )


def is_on_meta(model: nn.Module) -> bool:
    return any(one.is_meta for one in _tensors(model).values())


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(_model_sync.named_tensors(model))


def _is_weight(one: Tensor) -> bool:
    return isinstance(one, nn.Parameter)


def _allocate(one: Tensor, device: torch.device, is_sharded: bool, is_marked: bool) -> None:
    """NaN marks what is still to be initialized."""
    if is_sharded:
        values: Tensor = (sharded := tensor.empty_like(one, device, one.dtype))
        own = sharded.own_slice()[1]
    else:
        values = own = torch.empty_like(one, device=device, requires_grad=False)
    if is_marked:
        own.data.fill_(math.nan if own.is_floating_point() else 0)
    tensor.replace(one, values)


def _prefixes(names: set[str]) -> list[str]:
    parts = (name.split(".") for name in names)
    return [".".join(one[:count]) for one in parts for count in range(len(one))]


def _seed(seed: int, name: str, device: torch.device) -> None:
    own = _native.seed(seed, "computing", (zlib.crc32(name.encode()),))
    _randomness.seed_all(own)
    _randomness.seed_device(device, own)


def _initialize(
    module: nn.Module, name: str, of_model: Any, wanted: set[str], seed: Callable[[str], None]
) -> None:
    """Children come first, as they do in a constructor."""
    if name not in wanted:
        return
    of_model = getattr(module, "_init_weights", of_model)
    for key, child in module.named_children():
        _initialize(child, f"{name}.{key}".lstrip("."), of_model, wanted, seed)
    seed(name)
    if reset := getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None)):
        reset()
    if of_model:
        of_model(module)


def _check_initialized(job: podrun.Job, name: str, one: Tensor, writes: float, least: int) -> None:
    own = one.own_slice()[1] if isinstance(one, ShardedTensor) else one
    is_unset = bool(own.isnan().any()) if own.is_floating_point() else not (writes or own.any())
    if consistency.any_true(job, is_unset or writes < least):
        raise ValueError(
            f"only the constructor sets {name}, and on the meta device that has no effect; set it "
            "in a method `reset_parameters` of its module or of the model, or give `weights` to "
            "podrun.torch.materialize"
        )
