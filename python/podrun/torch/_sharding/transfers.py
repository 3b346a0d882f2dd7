"""Moves flat tensors between all instances: by NCCL, or else through the host's memory."""

from typing import Any

import torch
from torch import Tensor

import podrun
from podrun._background import messenger
from podrun._patches import torch as patches
from podrun.torch import _devices, _transport

# The back end's users take their tags from 0 up.
_TAG = -1


def all_gather(own: Tensor) -> Tensor:
    """Returns all instances' tensors, one after the other."""
    job, raw = podrun.init(), _bytes(own)
    if nccl := _nccl(own):
        found = raw.new_empty(job.num_instances * len(raw))
        patches.all_gather_into(nccl, found, raw).wait()
    else:
        found = job.all_gather(raw.cpu()).view(-1).to(own.device)
    return found.view(own.dtype)


def all_to_all(sent: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
    """Sends each instance so many elements of `sent`. Returns those that come, in their order."""
    if nccl := _nccl(sent):
        received = sent.new_empty(sum(incoming))
        nccl.alltoall_base(received, sent, incoming, outgoing).wait()
        return received
    return by_messages(sent.cpu(), outgoing, incoming).to(sent.device)


def by_messages(sent: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
    """`all_to_all` for a tensor on the CPU."""
    job, received = podrun.init(), sent.new_empty(sum(incoming))
    sources, targets, transfers = sent.split(outgoing), received.split(incoming), []
    for distance in range(1, job.num_instances):
        sender = (job.instance - distance) % job.num_instances
        if incoming[sender]:
            transfers.append(messenger().receive(job, _bytes(targets[sender]), sender, _TAG))
        receiver = (job.instance + distance) % job.num_instances
        if outgoing[receiver]:
            transfers.append(messenger().send(job, _bytes(sources[receiver]), receiver, _TAG))
    targets[job.instance].copy_(sources[job.instance])
    for transfer in transfers:
        transfer.wait(None)
    return received


def _nccl(tensor: Tensor) -> Any:
    device = tensor.device
    return _transport.get(podrun.init(), device) if _devices.uses_nccl(device) else None


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8)
