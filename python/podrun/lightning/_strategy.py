"""Lightning's view of the job: one process, which has its instance's rank for what writes files."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch

import podrun
from podrun import _native, _recovery
from podrun._exact import training
from podrun._exact.model import shard_to
from podrun._patches.lightning import Placeholder
from podrun._training import consistency

_DDP = ("auto", "ddp", "single_device")


def replace(package: ModuleType, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the trainer's options, with podrun's strategy in the place of the script's."""
    given, strategies = options.get("strategy", "auto"), package.strategies
    is_usual = type(given) in (strategies.DDPStrategy, strategies.SingleDeviceStrategy)
    if not (given.startswith(_DDP) if isinstance(given, str) else is_usual):
        name = given if isinstance(given, str) else type(given).__name__
        raise podrun.Error(
            f"podrun cannot make the strategy {name} exact, since it splits the work by the "
            'layout; give strategy="auto"'
        )
    if options.get("sync_batchnorm"):
        raise podrun.Error(
            "sync_batchnorm makes the result follow the layout; turn it off, and use a larger "
            "batch size for more samples"
        )
    kind, gpu = options.get("accelerator", "auto"), training.own_gpu()
    is_on_cpu = kind == "cpu" or isinstance(kind, package.accelerators.CPUAccelerator)
    if is_on_cpu or (kind == "auto" and not torch.cuda.is_available()):
        device = torch.device("cpu")
    else:
        local_rank = _native.local_place(podrun.init())[0]
        device = gpu or torch.device("cuda", local_rank % max(torch.cuda.device_count(), 1))
    kind = device.type if kind == "auto" else kind
    strategy = _strategy_of(package)(device)
    return options | {"strategy": strategy, "accelerator": kind, "devices": 1, "num_nodes": 1}


@functools.cache
def _strategy_of(package: ModuleType) -> Any:
    return type("ExactStrategy", (_Exact, package.strategies.SingleDeviceStrategy), {})


class _Exact:
    """All instances hold all results, so a reduction or a gather has nothing to do."""

    podrun: Any = None
    """The adapter."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)  # type: ignore[call-arg]
        job = podrun.init()
        self.global_rank, self.local_rank = job.instance, _native.local_place(job)[0]
        sys.modules["lightning_utilities.core.rank_zero"].rank_zero_only.rank = job.instance

    @property
    def is_global_zero(self) -> bool:
        """While instances are missing, the first survivor writes."""
        is_joining = _recovery.state.purpose == "join"
        return (self.global_rank if is_joining else _native.members().instance) == 0

    def barrier(self, *arguments: Any, **options: Any) -> None:
        _recovery.repeat(_native.members().barrier)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if src:
            return podrun.init().broadcast_object(obj, src)
        return _recovery.repeat(lambda: _native.members().broadcast_object(obj))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return consistency.any_true(_native.members(), bool(decision) != all) != all

    def model_to_device(self: Any) -> None:
        shard_to(self.model, self.root_device)
        super().model_to_device()  # type: ignore[misc]

    def process_dataloader(self, dataloader: object) -> object:
        return self.podrun.loader(dataloader)

    def batch_to_device(self, batch: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(batch, Placeholder):
            return self.podrun.fit.begin_step(batch)
        return super().batch_to_device(batch, *arguments, **options)  # type: ignore[misc]
