"""The `torch.distributed` back end "podrun": our collectives for CPU tensors, NCCL for GPUs.

GPU tensors that NCCL cannot serve are *staged*: a copy in the CPU's memory takes their place.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

import podrun
from podrun import _background, _exchange, _native, _recovery
from podrun._background import messenger
from podrun._patches import torch as patches
from podrun.torch import _devices
from podrun.torch._backend_work import CollectiveWork, TransferWork

NAME = "podrun"
_OPS: dict[Any, Literal["sum", "mean", "min", "max"]] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
}
_FOLDS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.BAND: torch.bitwise_and,
    dist.ReduceOp.BOR: torch.bitwise_or,
    dist.ReduceOp.BXOR: torch.bitwise_xor,
}
_SUMS = ("allreduce", "allreduce_coalesced", "reduce")
_OLDER_NAMES = {
    "all_gather_single": "_allgather_base",
    "all_to_all_single": "alltoall_base",
    "reduce_scatter_single": "_reduce_scatter_base",
}
check_combined: Callable[[Tensor, bool], None] | None = None
"""Gets what this instance gives to a sum or a gather of all, and whether it is a gather."""


def register() -> None:
    devices = ["cpu", "cuda"]
    dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=devices)


def _collective(on_cpu: Callable[..., object]) -> Callable[..., Any]:
    """Hands a call on GPU tensors to NCCL, or stages it. The first argument holds the outputs."""

    @functools.wraps(on_cpu)
    def call(self: "ProcessGroup", *args: Any, opts: Any = None) -> Any:
        _native.before_collective(self.size())
        args = args if opts is None else (*args, opts)
        tensors, outputs = _flattened(args), _flattened(args[:1])
        if check_combined and self._is_of_all and self.size() > 1 and tensors:
            is_gather = "gather" in on_cpu.__name__
            if is_gather or (on_cpu.__name__ in _SUMS and _is_sum(args[-1])):
                check_combined(tensors[-1], is_gather)
        is_on_gpu = bool(tensors) and _devices.is_gpu(tensors[0].device)
        if is_on_gpu and not _devices.are_shared():
            _native.check_may_call()
            _recovery.forbid_in_place(_recovery.OWN_CALLS)
            return _call_nccl(self.transport(tensors[0].device), on_cpu.__name__, args)
        if is_on_gpu:
            # The copies may be made on another thread, which does not share this one's stream.
            torch.get_device_module(tensors[0].device).synchronize(tensors[0].device)
        # The caller may change its lists before the call runs.
        given = _mapped(args, lambda tensor: tensor)

        def run() -> None:
            # Unlike `no_grad`, this mode may also write the tensors that were made under it.
            with torch.inference_mode():
                own = _mapped(given, _staged) if is_on_gpu else given
                on_cpu(self, *own)
                if is_on_gpu:
                    _fill(outputs, _flattened(own[:1]))

        return _begin(run, outputs, args[-1])

    return call


def _is_sum(opts: Any) -> bool:
    return not hasattr(opts, "reduceOp") or opts.reduceOp.op == dist.ReduceOp.SUM


def _begin(run: Callable[[], object], outputs: list[Tensor], opts: Any) -> CollectiveWork:
    """Without options a call is asynchronous, as on PyTorch's own back ends."""
    if getattr(opts, "asyncOp", True):
        return CollectiveWork(outputs, _background.begin(run))
    _native.check_may_call()
    _background.wait_for_all()
    run()
    return CollectiveWork(outputs)


def _call_nccl(transport: Any, name: str, args: Sequence[Any]) -> Any:
    if not name.endswith("_single_coalesced"):
        known = name if hasattr(transport, name) else _OLDER_NAMES.get(name, name)
        return getattr(transport, known)(*args)
    # NCCL's class does not offer these calls to Python. Its `wait` holds up only the stream.
    outputs, inputs, *opts = args
    for pair in zip(outputs, inputs, strict=True):
        _call_nccl(transport, name.removesuffix("_coalesced"), (*pair, *opts)).wait()
    return CollectiveWork(outputs)


def _staged(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _needs_copy(tensor: Tensor) -> bool:
    """NCCL has no tags and no unknown sender, and connects only if all ranks call it."""
    return _devices.is_gpu(tensor.device) or not tensor.is_contiguous()


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(one, change) for one in value]
    return change(value) if isinstance(value, Tensor) else value


def _flattened(values: Sequence[object]) -> list[Tensor]:
    nested = [_flattened(one) if isinstance(one, list) else [one] for one in values]
    return [one for inner in nested for one in inner if isinstance(one, Tensor)]


class ProcessGroup(dist.ProcessGroup):
    """The methods' names and arguments are PyTorch's. A rank is an index into `members`."""

    supports_coalescing = supports_splitting = False

    def __init__(self, options: Any, backend_options: object) -> None:
        super().__init__(options.group_rank, options.group_size)
        patches.backend.require()
        job = podrun.init()
        self.members: list[int] = options.global_ranks_in_group or list(range(options.group_size))
        is_whole = options.global_ranks_in_group or options.group_size == job.num_instances
        if not is_whole or self.members[options.group_rank] != job.instance:
            raise ValueError(
                f"this is rank {options.group_rank} of {options.group_size}, but instance "
                f"{job.instance} of {job.num_instances}; start the program with `podrun run`, and "
                "leave rank and world_size as it sets them"
            )
        if self.members != sorted(self.members):
            raise ValueError(f"the ranks {self.members} are out of order; sort them")
        if backend_options is not None:
            raise ValueError('the back end "podrun" has no pg_options; leave them out')
        self._is_of_all = len(self.members) == job.num_instances
        is_absent = self._is_of_all and _recovery.state.purpose != "whole"
        self._group = None if is_absent else _native.subset(job, self.members, options.timeout)
        self._name: str = options.group_id
        self._description: str = getattr(options, "group_desc", "undefined")
        self._store, self._timeout = options.store, options.timeout
        self._transports: dict[str, Any] = {}

    @property
    def group(self) -> _native.Group:
        """After a recovery, only the job itself has all instances."""
        if self._group is None or (self._is_of_all and _recovery.state.number):
            return _native.with_timeout(podrun.init(), self._timeout)
        return self._group

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        """Before 2.16, PyTorch tells the description only this way."""
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks a device's back end what it supports, as in `batch_isend_irecv`."""
        return self

    def transport(self, device: torch.device) -> Any:
        if (kind := device.type) not in self._transports:
            place = self._store, self.rank(), self.size()
            self._transports[kind] = _devices.connect(*place, self._timeout, device)
        return self._transports[kind]

    def shutdown(self) -> None:
        # While an exception is on its way out, the peers may never make the open calls.
        if sys.exception() is None:
            _background.wait_for_all()
        while self._transports:
            self._transports.popitem()[1].shutdown()

    def barrier(self, opts: Any = None) -> Any:
        _native.before_collective(self.size())
        if "cuda" in self._transports:
            torch.cuda.synchronize()
        has_timeout = opts is not None and opts.timeout.total_seconds() > 0
        group = _native.with_timeout(self.group, opts.timeout) if has_timeout else self.group
        return _begin(group.barrier, [], opts)

    @_collective
    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> None:
        for tensor in _flattened([tensors]):
            self._reduce(tensor, opts)

    @_collective
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> None:
        for tensor in tensors:
            self._reduce(tensor, opts)

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> None:
        (tensor,) = tensors
        self._reduce(tensor if self.rank() == opts.rootRank else tensor.clone(), opts)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> None:
        (tensor,) = tensors
        self.group.broadcast(tensor, self.members[opts.rootRank if opts else 0])

    @_collective
    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> None:
        (output,), (own,) = outputs, inputs
        _fill(output, self.group.all_gather(own))

    @_collective
    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> None:
        _fill([output], [self.group.all_gather(own)])

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> None:
        _fill(outputs, [self.group.all_gather(own) for own in inputs])

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> None:
        gathered = self.group.all_gather(inputs[0])
        if self.rank() == opts.rootRank:
            _fill(outputs[0], gathered)

    @_collective
    def gather_single(self, output: Tensor, own: Tensor, opts: Any) -> None:
        gathered = self.group.all_gather(own)
        if self.rank() == opts.rootRank:
            _fill([output], [gathered])

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        is_root, (output,) = self.rank() == opts.rootRank, outputs
        rows = torch.stack(inputs[0]) if is_root else output.new_empty(self.size(), *output.shape)
        _fill(outputs, [self.group.broadcast(rows, self.members[opts.rootRank])[self.rank()]])

    @_collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> None:
        (blocks,) = inputs
        whole = torch.cat([block.flatten() for block in blocks])
        _fill(outputs, [self._reduce_block(whole, [block.numel() for block in blocks], opts)])

    @_collective
    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> None:
        self._reduce_equal_blocks(output, whole, opts)

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> None:
        for output, whole in zip(outputs, inputs, strict=True):
            self._reduce_equal_blocks(output, whole, opts)

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> None:
        self._all_to_all(outputs, inputs)

    @_collective
    def all_to_all_single(
        self,
        output: Tensor,
        own: Tensor,
        incoming: list[int],
        outgoing: list[int],
        opts: Any = None,
    ) -> None:
        self._all_to_all(self._blocks(output, incoming), self._blocks(own, outgoing))

    # These are the names that older versions of PyTorch call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Any:
        (tensor,) = tensors
        data = _staged(tensor) if _needs_copy(tensor) else tensor
        transfer = messenger().send(self.group, data, self._member(dstRank), tag)
        return TransferWork(transfer, self.members, tensor)

    def recv(self, tensors: list[Tensor], srcRank: int | None, tag: int) -> Any:
        (tensor,), sender = tensors, None if srcRank is None else self._member(srcRank)
        copy = (
            torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if _needs_copy(tensor)
            else None
        )
        transfer = messenger().receive(self.group, tensor if copy is None else copy, sender, tag)
        return TransferWork(transfer, self.members, tensor, copy)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self.recv(tensors, None, tag)

    def _member(self, rank: int) -> int:
        if not 0 <= rank < len(self.members):
            raise ValueError(f"there is no rank {rank}; choose from 0 to {len(self.members) - 1}")
        return self.members[rank]

    def _reduce(self, tensor: Tensor, opts: Any) -> Tensor:
        op = _op(tensor, opts)
        if op in _OPS:
            return self.group.all_reduce(tensor, _OPS[op])
        if op not in _FOLDS:
            raise ValueError(f'the back end "podrun" has no {op} for CPU tensors')
        return tensor.copy_(functools.reduce(_FOLDS[op], self.group.all_gather(tensor)))

    def _reduce_block(self, whole: Tensor, lens: list[int], opts: Any) -> Tensor:
        """Returns this rank's block of the result, which overwrites some or all of `whole`."""
        if len(lens) != self.size() or sum(lens) != len(whole):
            raise ValueError(
                f"the input does not fit; give one block for each of the {self.size()} ranks"
            )
        if (op := _op(whole, opts)) in _OPS and len(set(lens)) == 1:
            _native.reduce_scatter(self.group, whole, _OPS[op])
        else:
            self._reduce(whole, opts)
        return self._blocks(whole, lens)[self.rank()]

    def _reduce_equal_blocks(self, output: Tensor, whole: Tensor, opts: Any) -> None:
        lens = [whole.numel() // self.size()] * self.size()
        _fill([output], [self._reduce_block(whole.flatten().clone(), lens, opts)])

    def _blocks(self, tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
        blocks: Sequence[Tensor] = tensor.split(sizes or [len(tensor) // self.size()] * self.size())
        return blocks

    def _all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """Each rank in turn broadcasts all its blocks, and each other rank keeps its own."""
        own = torch.cat([block.flatten() for block in inputs])
        lens = _exchange.all_gather(self.group, [block.numel() for block in inputs])
        for output, sender, sent in zip(outputs, self.members, lens, strict=True):
            whole = own if sender == self.members[self.rank()] else own.new_empty(sum(sent))
            _fill([output], [self.group.broadcast(whole, sender).split(sent)[self.rank()]])


def _op(tensor: Tensor, opts: Any) -> Any:
    op = opts.reduceOp.op if opts else dist.ReduceOp.SUM
    return dist.ReduceOp.MAX if tensor.dtype == torch.bool and op == dist.ReduceOp.SUM else op


def _fill(outputs: Sequence[Tensor], results: Sequence[Tensor] | Tensor) -> None:
    sizes = [(one.numel(), one.dtype) for one in results]
    if [(one.numel(), one.dtype) for one in outputs] != sizes:
        wanted = ", ".join(f"{one.numel()} x {one.dtype}" for one in results)
        raise ValueError(f"the output does not fit the result, which is {wanted}")
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result.view(output.shape))
