"""Checks whether an instance's replicas may run on threads.

A failed check returns its reason, as text that completes "the replicas run in turn, because".
Some reasons show in the model. For the others, a function's first micro-batch is a *probe run*.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from podrun._patches import torch as patches
from podrun._training import generators, messages
from podrun.torch import _randomness
from podrun.torch._model import ModelInfo, Replica, statistics_of
from podrun.torch._statistics import Statistics


def check_model(info: ModelInfo, function: object, devices: list[torch.device]) -> str | None:
    modules = info.modules.values()
    if problem := patches.threads.problem():
        return problem
    if any(map(patches.is_compiled, (function, *modules))):
        return "the model is compiled"
    if any(module._forward_hooks for module in modules):
        return "the model has a forward hook, which may keep what it sees where both would write"
    if patches.num_function_modes() or patches.num_dispatch_modes():
        return "a mode such as `torch.set_default_device` is active, which holds for one thread"
    if patches.is_thread_profiled():
        return "a profiler that sees only one thread is on; start `torch.profiler` after `Replicas`"
    if devices[0].type == "cuda" and len(set(devices)) < len(devices):
        return "they share one GPU; `podrun run` gives each its own"
    return None


class ProbeResult:
    """What a function has shown in its probe run, and since."""

    def __init__(self) -> None:
        self.serial_reason: str | None = None
        self.external_modules: dict[nn.Module, Statistics] = {}
        """Modules outside the model whose statistics it may change, such as a GAN's other half."""

    def save_external_statistics(self) -> str | None:
        """Saves them before a step. Returns a reason to run in turn if a module is training."""
        for module in self.external_modules:
            buffers = statistics_of(module) if module.training else []
            self.external_modules[module] = Statistics(buffers)
        if not any(module.training for module in self.external_modules):
            return None
        messages.note("the running statistics of another model's layer are left as they were")
        return "the function trains a layer with running statistics outside the model"

    def restore_external_statistics(self) -> None:
        """Undoes their updates, which depend on the layout and belong to another model's steps."""
        for statistics in self.external_modules.values():
            statistics.restore()


def probe_run(
    info: ModelInfo,
    seed: int,
    run: Callable[[Replica], None],
    may_copy: bool,
    watched: Collection[nn.Module],
) -> ProbeResult:
    """`run` seeds the generators with `seed`, and does the micro-batch.

    `watched` are the modules outside the model whose statistics are combined.
    """
    probe, direct_calls = ProbeResult(), list[str]()
    names = {id(module): f"model.{name}".rstrip(".") for name, module in info.modules.items()}

    def notice(module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or module in clones or module in probe.external_modules:
            return
        if id(module) not in names:
            if module not in watched and (statistics := statistics_of(module)):
                probe.external_modules[module] = Statistics(statistics)
        # A module that holds nothing, such as a loss, can be shared.
        elif may_copy and (module._buffers or module._parameters or module._modules):
            name = names[id(module)]
            direct_calls.append(f"the function calls {name} other than through its argument")

    _randomness.seed_all(seed)
    states = generators.states()
    with _shallow_clone(info) if may_copy else nullcontext(info.original) as replica:
        clones = set(replica.model.modules()) if may_copy else set()
        with warnings.catch_warnings(), register_module_forward_pre_hook(notice):
            warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
            run(replica)
    probe.restore_external_statistics()
    probe.serial_reason = check_shared_generators(states) or next(iter(direct_calls), None)
    return probe


@contextmanager
def _shallow_clone(info: ModelInfo) -> Iterator[Replica]:
    """Yields a copy that shares all tensors, so that a call of the original can be told apart."""
    clones = info.clones(lambda tensor: tensor)
    for module, clone in clones.items():
        clone._buffers = module._buffers
    before = {module: dict(vars(clone)) for module, clone in clones.items()}
    yield replace(info.original, model=clones[info.original.model])
    for module, clone in clones.items():
        old = before[module]
        new = {name: one for name, one in vars(clone).items() if old.get(name, clone) is not one}
        vars(module).update(new)


def check_shared_generators(before: dict[str, object]) -> str | None:
    used = [name for name, state in generators.states().items() if state != before[name]]
    return f"the function draws from {used[0]}, which threads share" if used else None
