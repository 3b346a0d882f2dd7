"""Records the steps of every `torch.optim.Optimizer`, by PyTorch's global step hooks."""

import gc
import os
import sys
from typing import Any

from podrun_hooks.verify import Step


def record_optimizers(torch: Any) -> None:
    recorder, optimizers = Recorder(torch), sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(recorder.before)
    optimizers.register_optimizer_step_post_hook(recorder.after)


class Recorder:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        # An optimizer that wraps another makes one step, and not two.
        self.depth = 0
        self.step = Step()
        self.models: dict[int, list[Any]] = {}
        self.wrapper = "none"

    def before(self, optimizer: Any, *_: object) -> None:
        self.depth += 1
        if self.depth == 1:
            self.step = Step()
            for name, parameter in self.parameters(optimizer):
                self.record("start", name, parameter)

    def after(self, optimizer: Any, *_: object) -> None:
        self.depth -= 1
        if self.depth > 0:
            return
        parameters = self.parameters(optimizer)
        # Gradients are read after the step, since a closure computes them inside it.
        for name, parameter in parameters:
            self.record("gradient", name, parameter.grad)
        for model in self.models[id(optimizer)]:
            for name, buffer in model.named_buffers():
                self.record("buffer", name, buffer)
        for name, parameter in parameters:
            self.record("weight", name, parameter)
        for name, parameter in parameters:
            for key, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, self.torch.Tensor):
                    self.record("state", f"{name} ({key})", value)
        self.write()

    def parameters(self, optimizer: Any) -> list[tuple[str, Any]]:
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if id(optimizer) not in self.models:
            self.models[id(optimizer)] = self.find_models(set(map(id, own)))
        models = self.models[id(optimizer)]
        names = {id(one): name for model in models for name, one in model.named_parameters()}
        return [(names.get(id(one), f"parameter {place}"), one) for place, one in enumerate(own)]

    def find_models(self, parameters: set[int]) -> list[Any]:
        """Returns the outermost modules that hold these parameters, and notes their wrapper."""
        gc.collect()
        modules = []
        for found in gc.get_objects():
            kind = type(found)
            if kind.__name__ == "Replicas" and kind.__module__.startswith("podrun."):
                self.wrapper = "replicas"
            elif issubclass(kind, self.torch.nn.parallel.DistributedDataParallel):
                self.wrapper = "ddp"
            elif issubclass(kind, self.torch.nn.Module) and "_modules" in vars(found):
                modules.append(found)
        models = []
        for module in sorted(modules, key=lambda one: -len(list(one.modules()))):
            if held := parameters & set(map(id, module.parameters())):
                models.append(module)
                parameters = parameters - held
        return models

    def record(self, stage: str, name: str, tensor: Any) -> None:
        if tensor is None:
            return self.step.record(stage, name, None, b"", None)
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        dense = whole.detach().to_dense().cpu()
        packed = dense.new_empty(dense.shape).copy_(dense)
        content = packed.view(-1).view(self.torch.uint8).numpy()
        numbers = packed.double().numpy() if packed.is_floating_point() else None
        self.step.record(stage, name, (packed.dtype, packed.shape), content, numbers)

    def write(self) -> None:
        torch = self.torch
        seed, threads = torch.initial_seed(), torch.get_num_threads()
        wrapper = "exact" if "PODRUN_EXACT" in os.environ else self.wrapper
        self.step.write("PyTorch", wrapper, seed, threads, num_collectives())


def num_collectives() -> int | None:
    """Counts the calls on all process groups, since Accelerate makes one that it may never use."""
    library = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        groups = library._world.pg_map if library else ()
        return sum(group._get_sequence_number_for_group() for group in groups)
    except (AttributeError, RuntimeError):
        return None
