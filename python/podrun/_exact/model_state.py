"""What a training changes in a model beside its `state_dict`: flags, pruning and swapped layers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

import podrun
from podrun._exact import own_objects
from podrun._exact.hooks import Hooks
from podrun._values import encoding


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._modes = model, dict[str, bool]()
        self.begin()

    def begin(self) -> None:
        self._first_flags, self.hooks = self._flags(), Hooks(self._model)
        self._first_classes: dict[str, type | None] = {name: type(one) for name, one in self._all()}

    def note_modes(self) -> None:
        """Call it after a step, since a save may come in an evaluation."""
        self._modes = {f"{name}:training": one.training for name, one in self.modules().items()}

    def modules(self) -> dict[str, nn.Module]:
        return dict(self._model.named_modules(prefix="model"))

    def _all(self) -> Iterator[tuple[str, nn.Module]]:
        yield from self._model.named_modules(remove_duplicate=False)

    def saved(self, has_masks: bool) -> dict[str, Any]:
        now = self._flags() | self._modes
        flags = {key: one for key, one in now.items() if one != self._first_flags.get(key, one)}
        swapped = {
            name: [type(one).__name__, _savable(one)]
            for name, one in self._all()
            if type(one) is not self._first_classes.get(name)
        }
        return {
            "flags": flags,
            "hooks": self.hooks.saved(),
            "swapped": swapped,
            "pruned": dict(self._pruned() if has_masks else ()),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name, (kind, plain) in saved["swapped"].items():
            self._swap(name, kind, plain)
        self.hooks.restore(saved["hooks"])
        modules, parameters = self.modules(), self._parameters()
        for key, (weight, mask, product) in saved["pruned"].items():
            owner, _, name = key.rpartition(":")
            prune.identity(modules[owner], name)
            with torch.no_grad():
                getattr(modules[owner], f"{name}_orig").copy_(weight)
                getattr(modules[owner], f"{name}_mask").copy_(mask)
            # The next pruning goes by this, which is from before the last step.
            setattr(modules[owner], name, product)
        for key, flag in saved["flags"].items():
            owner, _, name = key.rpartition(":")
            if (target := (modules if name == "training" else parameters).get(owner)) is not None:
                setattr(target, name, flag)
                self._first_flags[key] = not flag

    def _swap(self, name: str, kind: str, plain: object) -> None:
        present = dict(self._all())
        parent, _, own_name = name.rpartition(".")
        self._first_classes[name] = None
        if type(present.get(name)).__name__ == kind:
            return
        if plain is None or parent not in present:
            raise podrun.CheckpointError(
                f"the saved run had put a {kind} at model.{name}, which a checkpoint cannot make; "
                "put it there before a resumed training starts"
            )
        module = own_objects.restored(plain).train(present[parent].training)
        setattr(present[parent], own_name, module)

    def _pruned(self) -> Iterator[tuple[str, list[Any]]]:
        """Lightning saves only the product of such a weight and its mask."""
        for owner, module in self.modules().items():
            for name in (one.removesuffix("_mask") for one in module._buffers):
                if f"{name}_orig" in module._parameters and f"{name}_mask" in module._buffers:
                    parts = (getattr(module, name + part) for part in ("_orig", "_mask", ""))
                    yield f"{owner}:{name}", [one.detach().clone() for one in parts]

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Pruning renames them."""
        return {name.removesuffix("_orig"): one for name, one in self._model.named_parameters()}

    def _flags(self) -> dict[str, bool]:
        parameters = self._parameters().items()
        modes = {f"{name}:training": one.training for name, one in self.modules().items()}
        return modes | {f"{name}:requires_grad": one.requires_grad for name, one in parameters}


def _savable(module: nn.Module) -> object:
    plain = own_objects.savable(module) if own_objects.is_plain_module(module) else None
    return plain if encoding.is_savable(plain) else None
