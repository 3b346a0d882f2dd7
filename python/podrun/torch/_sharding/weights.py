"""Turns a model's large parameters into sharded ones, without a break in what shares memory."""

import functools
import gc
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import podrun
from podrun import _exchange
from podrun._patches import torch as patches
from podrun._training import consistency, messages
from podrun.torch import _model_sync
from podrun.torch._sharding import tensor
from podrun.torch._sharding.tensor import ShardedTensor
from podrun.torch._snapshot import is_dense


def shardable_weights(model: nn.Module) -> list[nn.Parameter]:
    """cuDNN needs all weights of a recurrent layer in one buffer, so those stay whole."""
    recurrent = (module for module in model.modules() if isinstance(module, nn.RNNBase))
    whole = {id(one) for module in recurrent for one in module.parameters()}
    return [one for one in model.parameters() if tensor.is_shardable(one) and id(one) not in whole]


def _whole_weights(model: nn.Module) -> list[nn.Parameter]:
    return [one for one in shardable_weights(model) if not isinstance(one, ShardedTensor)]


def shard_weights(job: podrun.Job, model: nn.Module, device: torch.device | None = None) -> None:
    """Gives each instance its slices of instance 0's large parameters, on `device`."""
    check_no_overlap(model)
    whole = [one for one in _whole_weights(model) if not one.is_meta]
    # A move to another device ends all sharing of memory, with or without sharding.
    staying = [one for one in whole if device in (None, one.device)]
    _shard(job, model, whole, _aliases(staying), device)
    kinds: set[Any] = {type(one) for one in model.modules()}
    for kind in (one for one in kinds if hasattr(one, "save_pretrained")):
        _save_pretrained_whole(kind)


def shard_again(job: podrun.Job, model: nn.Module) -> None:
    """Shards the weights that have become whole, unless the program holds their memory too."""
    if consistency.any_true(job, bool(whole := _whole_weights(model))):
        _shard(job, model, whole, {id(one): None for one in whole if patches.num_sharers(one)})


def _shard(
    job: podrun.Job,
    model: nn.Module,
    whole: list[nn.Parameter],
    aliases: dict[int, list[Tensor] | None],
    device: torch.device | None = None,
) -> None:
    """Takes those that all instances can replace, together with their aliases."""

    def is_free(one: Tensor) -> bool:
        others = aliases.get(id(one), [])
        return others is not None and all(map(tensor.is_replaceable, (one, *others)))

    names = {id(one): name for name, one in model.named_parameters()}
    free = {names[id(one)] for one in whole if is_free(one)}
    if held := [names[id(one)] for one in whole if names[id(one)] not in free]:
        messages.note(
            f"{held[0]} stays whole while a graph or another tensor refers to it, such as the "
            "outputs of a trial run or a loaded dictionary; `del` those"
        )
    everywhere = set.intersection(*_exchange.all_gather(job, free))
    for parameter in (one for one in whole if names[id(one)] in everywhere):
        _model_sync.broadcast(job, [parameter])
        sharded = tensor.shard(parameter, device)
        for one in (parameter, *(aliases.get(id(parameter)) or ())):
            tensor.replace(one, sharded.data)


def _aliases(parameters: list[nn.Parameter]) -> dict[int, list[Tensor] | None]:
    """Finds, by their ids, other tensors for the same elements, as those of a `state_dict()` are.

    None stands for some that could not follow: views of a part, or NumPy's arrays.
    """
    # A part of a larger storage, such as a mapped file, shares that with its neighbours.
    alone = (one for one in parameters if one.untyped_storage().nbytes() == one.nbytes)
    shared = [one for one in alone if patches.num_sharers(one)]
    found: dict[object, list[Tensor]] = {_memory(one): [] for one in shared}
    for one in gc.get_objects() if found else ():
        if type(one) in (Tensor, nn.Parameter) and is_dense(one):
            # Tensors inside PyTorch's transforms have no address.
            with suppress(RuntimeError):
                found.get(_memory(one), []).append(one)

    def others(parameter: Tensor) -> list[Tensor] | None:
        same = [one for one in found[_memory(parameter)] if one is not parameter]
        # NumPy keeps the address of a storage, and for that makes it fixed in size.
        may_move = parameter.untyped_storage().resizable()
        return same if may_move and len(same) == patches.num_sharers(parameter) else None

    return {id(one): others(one) for one in shared}


def _memory(one: Tensor) -> object:
    return one.device, one.data_ptr(), one.dtype, one.shape, one.stride()


def check_no_overlap(model: nn.Module) -> None:
    """Two parameters in one memory would be cut and updated apart."""
    named = model.named_parameters()
    dense = ((name, one) for name, one in named if is_dense(one) and one.numel())
    spans = sorted((str(one.device), one.data_ptr(), name, one) for name, one in dense)
    for (device, start, name, one), (next_device, next_start, next_name, _) in pairwise(spans):
        if device == next_device and next_start < start + one.nbytes and tensor.is_shardable(one):
            raise ValueError(
                f"{name} and {next_name} are two parameters in one memory, which sharding cannot "
                "keep; use one in both places, as by `second.weight = first.weight`"
            )


@functools.cache
def _save_pretrained_whole(kind: Any) -> None:
    kind.save_pretrained = tensor.with_whole_state(kind.save_pretrained)
