"""PyTorch's optimizers: groups that a run has added, and gradients that it has not yet applied."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from podrun import _native
from podrun._saving.modules import is_module
from podrun._saving.parts import Fingerprints, Part
from podrun._values import encoding, kinds, sharded
from podrun._values.decoding import Decoder


class StepWatcher:
    """Sees which optimizers have made a step since the last backward pass."""

    def __init__(self) -> None:
        self.stepped: dict[int, Any] = {}
        self.has_trained = False
        self.is_unseen = False
        """Whether the program has made the last step's backward pass without podrun."""
        self._since_count: dict[int, Any] = {}
        self._hook: Any = None

    def watch(self) -> None:
        hooks = sys.modules["torch.optim.optimizer"]
        self._hook = self._hook or hooks.register_optimizer_step_post_hook(self._on_step)

    def begin_step(self) -> None:
        self.stepped, self.has_trained = {}, True

    def end_step(self, is_seen: bool) -> None:
        """A step that podrun has not seen begins where the last one has ended."""
        if not is_seen:
            self.stepped, self.has_trained = self._since_count, True
        self._since_count, self.is_unseen = {}, not is_seen

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _on_step(self, optimizer: Any, *_: object) -> None:
        self._since_count[id(optimizer)] = optimizer
        if self.has_trained:
            self.stepped[id(optimizer)] = optimizer


class OptimizerPart(Part):
    is_of_weights = True

    def __init__(
        self, name: str, holder: Any, state: Mapping[str, Any], steps: StepWatcher
    ) -> None:
        super().__init__(name, holder)
        self._state, self._steps = state, steps
        self._groups_before_epoch = self._groups_after_epoch = len(holder.param_groups)
        steps.watch()

    def end_epoch(self) -> None:
        self._groups_after_epoch = len(self.holder.param_groups)

    def begin_epoch(self) -> None:
        self._groups_before_epoch = self._groups_after_epoch

    def has_stepped(self) -> bool:
        """A wrapper, such as Accelerate's, shares its groups with the one that does the work."""
        groups = self.holder.param_groups
        return any(one.param_groups is groups for one in self._steps.stepped.values())

    def waiting_gradients(self) -> dict[int, Any]:
        if self.has_stepped() or not self._steps.has_trained:
            return {}
        parameters = enumerate(_parameters(self.holder))
        return {index: one.grad for index, one in parameters if one.grad is not None}

    def may_accumulate(self) -> bool:
        """FSDP2 keeps the gradients that it has not yet summed out of sight."""
        return bool(self.waiting_gradients() or sharded.of_optimizer(self.holder))

    def check_not_superseded(self) -> None:
        if self.has_stepped():
            return
        listed = [one.param_groups for one in self._state.values() if is_optimizer(one)]
        for other in self._steps.stepped.values():
            is_listed = any(other.param_groups is groups for groups in listed)
            is_candidate = other.state and not is_listed
            if is_candidate and set(_parameters(other)) & set(_parameters(self.holder)):
                raise _native.CheckpointError(
                    f"a new {type(other).__name__} has taken the place of {self.name!r}, so its "
                    f"state would not be saved; put it in the state: state[{self.name!r}] = ..."
                )

    def extras(self) -> dict[str, Any]:
        names = {id(tensor): name for name, tensor in self._named_tensors().items()}
        groups = self.holder.param_groups
        return {
            "class": type(self.holder).__name__,
            "groups": [[names.get(id(one)) for one in group["params"]] for group in groups],
            "groups_before_epoch": self._groups_before_epoch,
            "gradients": self.waiting_gradients(),
        }

    def fingerprints(self) -> Fingerprints:
        # Only whether there are gradients counts: a resume runs the code that clears them again.
        has_gradients = bool(self.waiting_gradients())
        content = encoding.fingerprint(self.content(), self.name)
        return {self.name: content ^ has_gradients}

    def is_ready(self, extras: Mapping[str, Any]) -> bool:
        if not extras:
            return True
        if extras["class"] != type(self.holder).__name__:
            return False
        # The start of the epoch runs again, and adds the groups that it added before.
        self._add_groups(extras["groups"][: extras["groups_before_epoch"]])
        return len(extras["groups"]) == len(self.holder.param_groups)

    def restore(
        self, decoder: Decoder, node: Any, extras: Mapping[str, Any], labels: Collection[str] | None
    ) -> None:
        optimizer = self.holder
        if extras.get("class", type(optimizer).__name__) != type(optimizer).__name__:
            raise _native.CheckpointError(
                f"the checkpoint's {self.name!r} is a {extras['class']}, and the program's is a "
                f"{type(optimizer).__name__}; make the same one before the first step"
            )
        self._add_groups(extras.get("groups", []))
        self._groups_before_epoch = self._groups_after_epoch = extras.get("groups_before_epoch", 0)
        content = decoder.state_of(node, self.content(), self.name)
        self._check_groups(content)
        self._load(content)
        parameters = _parameters(optimizer)
        for index, gradient in extras.get("gradients", {}).items():
            parameters[index].grad = gradient.to(parameters[index].device)

    def note_sharding(self, decoder: Decoder) -> None:
        """The state and the gradients do not exist yet, so nothing else shows how they lie."""
        for index, parameter in sharded.of_optimizer(self.holder).items():
            for kind in ("state", "gradients"):
                decoder.sharded_like[f"{self.name}.{kind}.{index}"] = parameter

    def _load(self, content: Any) -> None:
        self.holder.load_state_dict(content)
        # PyTorch casts the state to its parameter's type, and so would round a float32 moment.
        indices = [index for group in content.get("param_groups", ()) for index in group["params"]]
        for index, parameter in zip(indices, _parameters(self.holder), strict=False):
            loaded = self.holder.state.get(parameter, {})
            for key, saved in content.get("state", {}).get(index, {}).items():
                are_tensors = kinds.is_tensor(saved) and kinds.is_tensor(loaded.get(key))
                if are_tensors and loaded[key].dtype != saved.dtype:
                    loaded[key] = saved.to(loaded[key].device)

    def _named_tensors(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for part, holder in self._state.items():
            if is_module(holder):
                found.update(holder.named_parameters(prefix=part))
            elif isinstance(holder, dict):
                found |= {f"{part}.{k}": one for k, one in holder.items() if kinds.is_tensor(one)}
            elif kinds.is_tensor(holder):
                found[part] = holder
        return found

    def _add_groups(self, groups: list[list[str | None]]) -> None:
        tensors = self._named_tensors()
        for names in groups[len(self.holder.param_groups) :]:
            if not all(name in tensors for name in names):
                return
            parameters = [tensors[name] for name in names if name]
            if set(parameters) & set(_parameters(self.holder)):
                return
            is_named = "param_names" in self.holder.param_groups[0]
            group = [*zip(names, parameters, strict=True)] if is_named else parameters
            self.holder.add_param_group({"params": group})

    def _check_groups(self, content: Any) -> None:
        saved = [len(group["params"]) for group in content.get("param_groups", ())]
        present = [len(group["params"]) for group in self.holder.param_groups]
        if saved and saved != present:
            raise _native.CheckpointError(
                f"the checkpoint's {self.name!r} has groups of {saved} parameters, and the "
                f"program's has {present}; give it the same before the checkpoint is opened, or "
                "if that is of another program, choose another directory"
            )


def is_optimizer(value: object) -> bool:
    return kinds.is_instance(value, "torch.optim", "Optimizer")


def _parameters(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]
