"""Sums gradients on GPUs: the schedule's additions in place, and its transfers on a side stream.

Each slot is a flat buffer with one copy of the gradients, and is cut into buckets. Once the
instance's last micro-batch has filled a bucket, each instance gets its slice of all parts, adds
them along the tree, and all-gathers the result. NCCL only moves bytes, since its own reductions
have no fixed order. Nothing here makes the host wait.
"""

import math
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

import podrun
from podrun import _native
from podrun._patches import torch as patches
from podrun._training.reducer import Shape, Values
from podrun.torch import _transport

BUCKET_BYTES = 25 << 20
# Kernels use vector loads only on aligned tensors.
_ALIGN = 64


class _Slot(NamedTuple):
    flat: Tensor
    entries: list[Tensor]


class DeviceReducer:
    def __init__(
        self,
        devices: list[torch.device],
        job: podrun.Job,
        shapes: list[Shape],
        dtype: str,
        longest: _native.Schedule,
    ) -> None:
        self._job, self._devices, self._shapes = job, devices, shapes
        self._type: torch.dtype = getattr(torch, dtype)
        *self._starts, end = accumulate(
            (_round_up(math.prod(one), _ALIGN) for one in shapes), initial=0
        )
        unit = _ALIGN * job.num_instances
        self._len = _round_up(max(end, 1), unit)
        width = _round_up(BUCKET_BYTES // self._type.itemsize, unit)
        self._buckets = [slice(at, min(at + width, self._len)) for at in range(0, self._len, width)]
        self._slots: dict[tuple[int, int], _Slot] = {}
        self._received = torch.empty(0)
        self._nccl: Any = None
        self._streams: Any = torch.get_device_module(devices[0])
        self._side_streams = {device: self._streams.Stream(device) for device in devices}
        self._lock = threading.Lock()
        # The result takes the place of the first slot, bucket by bucket, once that has been sent.
        self._result = self._slot(0, 0)

    def begin(self, schedule: _native.Schedule) -> None:
        job, self._parts = self._job, schedule.parts()
        self._additions: dict[int, tuple[torch.device, list[_Slot], int]] = {}
        self._own_parts: list[Tensor] = []
        by_replica = zip(schedule.shares(), schedule.additions(), strict=True)
        for replica, (share, additions) in enumerate(by_replica):
            for index, (slot, merges) in zip(share, additions, strict=True):
                slots = [self._slot(replica, at) for at in range(slot, slot + max(merges, 1))]
                self._additions[index] = self._devices[replica], slots, merges
            height = additions[-1][0] + 1 if additions else 0
            self._own_parts += [self._slot(replica, slot).flat for slot in range(height)]
        self._missing = [len(self._additions)] * len(self._shapes)
        self._num_complete = self._num_sent = 0
        self._computing = {one: self._streams.current_stream(one) for one in self._devices}
        self._nccl = _transport.get(job, self._devices[0]) if _transport.is_needed(job) else None
        needed = len(self._parts) * self._buckets[0].stop // job.num_instances
        if self._nccl and len(self._received) < needed:
            self._received = self._result.flat.new_empty(needed)

    def submit(self, micro_batch: int, values: Values) -> None:
        device, slots, merges = self._additions[micro_batch]
        given = {entry: one for entry, one in values.items() if one is not None}
        targets = [slots[-1].entries[entry] for entry in given]
        # A pipeline's later stages have their gradients on other GPUs.
        sources = [
            one if one.device == slots[0].flat.device else one.to(device) for one in given.values()
        ]
        if given:
            (patches.foreach_add if merges else patches.foreach_copy)(targets, sources)
        for entry in () if merges else values.keys() - given.keys():
            # x + -0.0 is x for every x. With +0.0, a sum of -0.0 would change its sign.
            slots[0].entries[entry].fill_(-0.0)
        for upper in reversed(range(1, merges)) if values else ():
            pair = ([slots[at].entries[entry] for entry in values] for at in (upper - 1, upper))
            patches.foreach_add(*pair)
        with self._lock:
            self._computing[device] = self._streams.current_stream(device)
            for entry in values:
                self._missing[entry] -= 1
            self._send_complete_buckets()

    def finish(self) -> None:
        self._send_complete_buckets()
        assert self._num_sent == len(self._buckets)
        _native.count_step(self._job)

    def quotients(self, entries: Sequence[int], divisor: float) -> list[Any]:
        self._join()
        # The divisor is a tensor. With a number, CUDA multiplies by the reciprocal, which rounds
        # differently.
        sums = [self._result.entries[entry] for entry in entries]
        return [*patches.foreach_div(sums, self._result.flat.new_full((), divisor))]

    def end(self, is_finished: bool) -> None:
        if not is_finished:
            _transport.abort()
        self._join()
        if is_finished and self._nccl:
            _transport.last_sum[:] = [event := self._streams.Event()]
            event.record(self._side_streams[self._devices[0]])

    def _slot(self, replica: int, slot: int) -> _Slot:
        if (replica, slot) not in self._slots:
            # An evaluation's mode must not stick to buffers that later steps write.
            with torch.inference_mode(False):
                flat = torch.zeros(self._len, dtype=self._type, device=self._devices[replica])
            places = zip(self._starts, self._shapes, strict=True)
            entries = [flat[at : at + math.prod(shape)].view(shape) for at, shape in places]
            self._slots[replica, slot] = _Slot(flat, entries)
        return self._slots[replica, slot]

    def _join(self) -> None:
        """Orders later work after the transfers. Only now may the host's wait depend on a peer."""
        for device, side in self._side_streams.items():
            self._streams.current_stream(device).wait_stream(side)

    def _send_complete_buckets(self) -> None:
        while self._num_complete < len(self._missing) and not self._missing[self._num_complete]:
            self._num_complete += 1
        for bucket in self._buckets[self._num_sent :]:
            is_last = bucket.stop == self._len
            needed = len(self._starts) if is_last else bisect_left(self._starts, bucket.stop)
            if needed > self._num_complete:
                return
            with ExitStack() as on_side_streams:
                for device, side in reversed(self._side_streams.items()):
                    side.wait_stream(self._computing[device])
                    on_side_streams.enter_context(self._streams.stream(side))
                self._sum(bucket)
            self._num_sent += 1

    def _sum(self, bucket: slice) -> None:
        result = self._result.flat[bucket]
        own = [flat[bucket].to(result.device) for flat in self._own_parts]
        terms = self._exchange(own, len(result)) if self._nccl else own
        stack: list[Tensor] = []
        for top, (_, merges) in zip(terms, self._parts, strict=True):
            for _ in range(merges):
                top = stack.pop().add_(top)
            stack.append(top)
        if self._nccl:
            patches.all_gather_into(self._nccl, result, stack[0]).wait()
        elif stack[0].data_ptr() != result.data_ptr():
            result.copy_(stack[0])

    def _exchange(self, own: list[Tensor], length: int) -> list[Tensor]:
        """Returns this instance's slice of each of the job's parts. Round k moves the k-th ones."""
        instances = range(self._job.num_instances)
        held, width = Counter(holder for holder, _ in self._parts), length // len(instances)
        free, slices = self._received, dict[tuple[int, int], Tensor]()
        for number in range(max(held.values())):
            incoming = [width if held[instance] > number else 0 for instance in instances]
            received, free = free[: sum(incoming)], free[sum(incoming) :]
            sent = own[number] if number < len(own) else free[:0]
            outgoing = [len(sent) // len(instances)] * len(instances)
            self._nccl.alltoall_base(received, sent, incoming, outgoing).wait()
            slices |= {(at, number): one for at, one in enumerate(received.split(incoming))}
        return [slices[at, number] for at in instances for number in range(held[at])]


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
