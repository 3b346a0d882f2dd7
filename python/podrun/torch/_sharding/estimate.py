"""Works out the memory that a model's state takes at each level, and tells the user."""

import resource
import sys
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

import podrun
from podrun import _native
from podrun._training import process
from podrun.torch._sharding.model import Level
from podrun.torch._sharding.tensor import ShardedTensor, is_shardable

# Below this, the framework itself takes more than the model.
_WORTH_A_LINE = 256 << 20
_MOMENTS = 2
_MAX_INSTANCES = 1024


class Estimate:
    """It takes the optimizer to be Adam, and knows nothing of activations."""

    def __init__(
        self,
        job: podrun.Job,
        parameters: list[Tensor],
        count: int = 0,
        is_exact: bool = True,
        is_training: bool = True,
    ) -> None:
        """`count` is that of a step's micro-batches, by default one for each replica."""
        self._job, self._parameters, self._is_training = job, parameters, is_training
        self._schedule = _native.Schedule(job, count or job.num_replicas, is_exact)

    def parts(self, level: Level, instances: int) -> dict[str, float]:
        trained = [one for one in self._parameters if one.requires_grad and self._is_training]

        def size(tensors: Iterable[Tensor], least: Level, least_width: int = 0) -> float:
            return sum(
                one.numel()
                * max(one.itemsize, least_width)
                / (instances if level >= least and is_shardable(one) else 1)
                for one in tensors
            )

        sums, stored = size(trained, Level.GRADIENTS, 4), size(trained, Level.OPTIMIZER)
        largest = max((one.numel() * max(one.itemsize, 4) for one in trained), default=0)
        if level >= Level.GRADIENTS:
            gradients = sums * self._stack_height(instances) + 2 * largest
        else:
            slots = sum(1 + max(own, default=(-1,))[0] for own in self._schedule.additions())
            # On the CPU, the host's instances share one more copy, for the result.
            is_on_cpu = any(one.device.type != "cuda" for one in trained)
            shared = is_on_cpu / _native.local_place(self._job)[1]
            gradients = sums * (max(slots, 1) + shared) + stored
        gathered = max((_bytes(one) for one in self._parameters), default=0) * (
            level == Level.WEIGHTS
        )
        return {
            "weights": size(self._parameters, Level.WEIGHTS) + gathered,
            "gradients": gradients,
            "optimizer": _MOMENTS * stored,
        }

    def _stack_height(self, instances: int) -> int:
        """Returns the most partial sums that wait between two rounds."""
        heights = [*accumulate(1 - merges for merges in self._schedule.merges_in_order())]
        return max(heights[instances - 1 :: instances], default=1)

    def total(self, level: Level, instances: int) -> float:
        return sum(self.parts(level, instances).values())

    def _is_worth_telling(self, level: Level) -> bool:
        job = self._job
        return not job.instance and (
            level > 0 or self.total(level, job.num_instances) >= _WORTH_A_LINE
        )

    def announce(self, level: Level) -> None:
        """It prints at once, since the step may not come to its end."""
        if self._is_worth_telling(level):
            parts = self.parts(level, self._job.num_instances)
            details = ", ".join(f"{name} {_text(size)}" for name, size in parts.items())
            print(
                f"podrun: each instance needs about {_text(sum(parts.values()))} for the model, "
                f"with Adam and without activations ({details})",
                file=sys.stderr,
                flush=True,
            )

    def advise(self, level: Level, device: torch.device) -> None:
        """Tells the launcher what to say if the job runs out of memory."""
        if self._is_worth_telling(level):
            _native.report_memory_advice(self._job, self._advice(level, self._room(device)))

    def _room(self, device: torch.device) -> float:
        """Returns the memory that the framework and the data leave."""
        if device.type == "cuda":
            total: int = torch.cuda.get_device_properties(device).total_memory
            return total / process.gpu_sharers()
        real = (one for one in self._parameters if not one.is_meta)
        held = (one.own_slice()[1] if isinstance(one, ShardedTensor) else one for one in real)
        # Pages of files do not count, since the kernel can drop them.
        _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
        resident = (pages - of_files) * resource.getpagesize()
        others = max(resident - sum(_bytes(one) for one in held), 0)
        return _native.replica_memory(self._job) * len(self._job.replicas) - others

    def _advice(self, level: Level, room: float) -> str:
        own = self._job.num_instances
        now = self.total(level, own)
        smaller = "take smaller micro-batches" + ", or gradient checkpointing" * self._is_training
        if now < room / 4:
            return f"the model takes only {_text(now)}, so {smaller}"
        options = [(one, own) for one in Level if one > level and own > 1]
        options += [
            (Level.WEIGHTS, own << shift) for shift in range(1, _MAX_INSTANCES.bit_length())
        ]
        for other, count in options:
            # A quarter is left for activations.
            if (needed := self.total(other, count)) <= min(room, now) * 3 / 4:
                more = f" on {count} instances" * (count != own)
                return (
                    f"the model takes {_text(now)}, and would fit with --shard "
                    f"{other.name.lower()}{more}, in {_text(needed)}"
                )
        left = f"the rest of the program leaves it {_text(max(room, 0))}"
        return f"the model takes {_text(now)}, and {left}; no sharding would fit, so add memory"


def _bytes(tensor: Tensor) -> int:
    """A sparse tensor has no `nbytes`."""
    return tensor.numel() * tensor.itemsize


def _text(size: float) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.1f} GiB"
    return f"{size / 2**20:.0f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"
