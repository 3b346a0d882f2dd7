"""What a training changes in the script's own objects, and a framework's checkpoint leaves out.

That is a callback's average of the weights, a curriculum, or a layer that has been unfrozen or
pruned. Only changes are saved, so a resumed script is free to give the rest new values.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import podrun
from podrun._exact import own_objects
from podrun._exact.first_instance import FirstInstance
from podrun._exact.held import IN_LIST, fields_of, held_objects
from podrun._exact.loader import StockLoader, is_keyed
from podrun._exact.script_code import is_of_framework, is_of_script, may_change
from podrun._exact.variables import Variables
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun._patches.torchmetrics import MetricMerger
from podrun._training import generators, messages
from podrun._values import attributes, encoding, kinds
from podrun._values.decoding import Decoder
from podrun.torch._loop_guard import metrics_of

# A longer container is likely a data set, and only some of its items are compared.
_MAX_LEN = 4096
_DATA = "data: "
_FOR_LOADER = (_DATA, "model", "variables")
_DEPTH = 4
_MAX_WRAPPED = 64
# The attributes in which libraries' data sets, samplers and collators hold further ones.
_WRAPPED = ("dataset", "datasets", "sampler", "data_collator", "transform", "transforms")


class ScriptState:
    """Make it before the hooks for the training's start. `owners` are the script's objects."""

    def __init__(
        self,
        model: nn.Module,
        owners: Callable[[], Mapping[str, object]],
        loader: Callable[[], StockLoader],
    ) -> None:
        self._model, self._roots, self._loader = model, owners, loader
        self._variables = Variables([model, *self._script_roots()])
        present = self._present()
        self._first_settings = {key: _settings(value) for key, value in present.items()}
        self._first = {key: _summary(value) for key, value in present.items()}
        self._first_ids = {key: id(value) for key, value in present.items() if value is not None}
        self._first_flags = self._flags()
        self._modes: dict[str, bool] = {}
        self._before_hooks = self._first
        self._after_hooks: dict[str, str] = {}
        self._first_instance = FirstInstance(next(model.parameters()).device)

    def note_numbers(self) -> None:
        """Call it just before those hooks, if other code has run since it was made."""
        self._before_hooks = self._numbers()

    def _numbers(self) -> dict[str, str]:
        return {key: _summary(one) for key, one in self._present().items() if kinds.is_scalar(one)}

    def begin(self) -> None:
        """Call it after those hooks. The numbers that they set, such as the time, are set anew."""
        self._first |= self._numbers().items() - self._before_hooks.items()
        self._after_hooks = {key: attributes.summarize(it) for key, it in self._present().items()}
        self._first_flags = self._flags()

    def note_modes(self) -> None:
        """Call it after a step, since a save may come in an evaluation."""
        self._modes = {f"{name}:training": one.training for name, one in self._modules().items()}

    def follow_first_instance(self) -> None:
        """All instances call it after an evaluation's hooks, and after an epoch's."""
        present = self._present().items()
        self._first_instance.follow({key: it for key, it in present if not key.startswith(_DATA)})

    def saved(
        self, metrics_to_reset: Iterable[object] = (), is_for_loader: bool = False
    ) -> dict[str, Any]:
        """Returns only text and tensors, which `torch.load` takes with `weights_only`.

        To make a loader again needs no callback's state, which may be as large as the model.
        """
        present = self._present()
        if is_for_loader:
            present = {key: one for key, one in present.items() if key.startswith(_FOR_LOADER)}
        present |= self._first_instance.values(present)
        changed = {
            key: one for key, one in present.items() if _summary(one) != self._first.get(key)
        }
        kept = {key: one for key, one in changed.items() if not self._is_cache(key, one)}
        unsavable = {key: kept.pop(key) for key in [*kept] if not _fingerprint(kept[key])}
        made = {key: own_objects.savable(one) for key, one in unsavable.items()}
        made = {key: one for key, one in made.items() if _fingerprint(one)}
        kept = made | kept
        # A flag may say that a file or a client has been opened, which a new process must do again.
        opened = {key.rpartition(":")[0] for key in changed.keys() - kept.keys()}
        values = {
            key: one
            for key, one in kept.items()
            if _is_state(one) and not (isinstance(one, bool) and key.rpartition(":")[0] in opened)
        }
        now = self._flags() | self._modes
        flags = {key: one for key, one in now.items() if one != self._first_flags.get(key, one)}
        parts: dict[str, Any] = {"values": values, "flags": flags}
        lost = (key for key in unsavable if key not in made)
        parts["lost"] = [key for key in lost if self._is_lost(key, unsavable[key])]
        parts["made"] = [*made]
        parts["pruned"] = {} if is_for_loader else dict(self._pruned())
        parts["unchanged"] = {
            key: [name for name, _ in self._first_settings[key].items() & _settings(one).items()]
            for key, one in values.items()
            if self._first_settings.get(key)
        }
        parts["order"] = self._loader().drawn_order()
        parts["metrics"] = self._metrics().saved(but=metrics_to_reset)
        parts["generators"] = generators.saved()
        text, stored = encoding.encode(parts)
        # `torch.save` refuses a view of bytes beside the tensor itself.
        tensors = {one.name: torch.as_tensor(one.read()).to("cpu", copy=True) for one in stored}
        return {"text": text, "tensors": tensors}

    def restore(self, saved: Mapping[str, Any]) -> None:
        if not saved:
            return
        decoder, owners = Decoder(_Stored(saved)), self._owners()
        decoder.filled = {*map(encoding.address, self._model.state_dict().values())}
        self._loader().take_order(decoder.decode(decoder.tree["order"]))
        self._metrics().restore(decoder.decode(decoder.tree["metrics"]))
        generators.restore(decoder.decode(decoder.tree["generators"]))
        modules = self._modules()
        for key, (weight, mask, product) in decoder.decode(decoder.tree["pruned"]).items():
            owner, _, name = key.rpartition(":")
            prune.identity(modules[owner], name)
            with torch.no_grad():
                getattr(modules[owner], f"{name}_orig").copy_(weight)
                getattr(modules[owner], f"{name}_mask").copy_(mask)
            # The next pruning goes by this, which is from before the last step.
            setattr(modules[owner], name, product)
        nodes = decoder.entries(decoder.tree["values"])
        unchanged = decoder.decode(decoder.tree["unchanged"])
        # A list may hold the tensors of a module beside it, and must fill them itself.
        for key in sorted(nodes, key=lambda key: "$stateful" in str(nodes[key])[:12]):
            owner, _, name = key.rpartition(":")
            # It may be in a container that has just been restored.
            owners = owners if owner in owners else self._owners()
            if owner in owners:
                entries = fields_of(owners[owner])
                if entries is self._variables and not self._variables.knows(name):
                    continue
                entries[name] = decoder.decode(nodes[key], entries.get(name), key)
                if key in decoder.tree["made"]:
                    entries[name] = own_objects.restored(entries[name])
                given = self._first_settings.get(key, {})
                for setting in given.keys() & unchanged.get(key, ()):
                    _fields(entries[name])[setting] = given[setting]
                self._first[key] = "restored"
            elif owner.endswith("]") and IN_LIST not in owner:
                raise podrun.CheckpointError(
                    f"the checkpoint has the state of {owner.removesuffix('[None]')}, which this "
                    "run has not made yet; make it as the training starts"
                )
        for key in decoder.tree["lost"]:
            messages.warn(
                f"the saved run had changed {key.removeprefix('variables:').replace(':', '.')}, "
                "which a checkpoint cannot hold, so that starts anew; keep numbers, text, arrays, "
                "tensors or dataclasses in it"
            )
        parameters = self._parameters()
        for key, flag in decoder.decode(decoder.tree["flags"]).items():
            owner, _, name = key.rpartition(":")
            if (target := (modules if name == "training" else parameters).get(owner)) is not None:
                setattr(target, name, flag)
                self._first_flags[key] = not flag

    def _metrics(self) -> MetricMerger:
        return metrics_of(self._roots, self._model, next(self._model.parameters()).device)

    def _is_cache(self, key: str, value: Any) -> bool:
        """A data set may fill one as it is read, or load its samples when it is first asked."""
        if not key.startswith(_DATA) or kinds.is_scalar(value):
            return False
        if key not in self._first_ids and self._first.get(key) != "restored":
            return True
        if id(value) != self._first_ids.get(key) or not isinstance(value, attributes.CONTAINERS):
            return False
        return len(value) > _MAX_LEN or any(map(kinds.is_array, tree_leaves(value)))

    def _is_lost(self, key: str, unsavable: Any) -> bool:
        """A resumed script opens its files and makes its hooks again, but not its results."""
        is_data = isinstance(unsavable, (*attributes.CONTAINERS, np.ndarray))
        is_data = is_data or kinds.is_table(unsavable)
        return is_data and attributes.summarize(unsavable) != self._after_hooks.get(key)

    def _pruned(self) -> Iterator[tuple[str, list[Any]]]:
        """Lightning saves only the product of such a weight and its mask."""
        for owner, module in self._modules().items():
            for name in (one.removesuffix("_mask") for one in module._buffers):
                if f"{name}_orig" in module._parameters and f"{name}_mask" in module._buffers:
                    parts = (getattr(module, name + part) for part in ("_orig", "_mask", ""))
                    yield f"{owner}:{name}", [one.detach().clone() for one in parts]

    def _modules(self) -> dict[str, nn.Module]:
        return dict(self._model.named_modules(prefix="model"))

    def _parameters(self) -> dict[str, nn.Parameter]:
        """Pruning renames them."""
        return {name.removesuffix("_orig"): one for name, one in self._model.named_parameters()}

    def _flags(self) -> dict[str, bool]:
        parameters = self._parameters().items()
        modes = {f"{name}:training": one.training for name, one in self._modules().items()}
        return modes | {f"{name}:requires_grad": one.requires_grad for name, one in parameters}

    def _script_roots(self) -> Iterator[object]:
        """A data set's variables differ between the instances, and are mostly caches."""
        return (one for one in self._roots().values() if not isinstance(one, Dataset))

    def _owners(self) -> dict[str, object]:
        modules = {name: one for name, one in self._modules().items() if not _is_metric(one)}
        owners: dict[str, object] = {**modules, **self._roots(), "variables": self._variables}
        seen = {*map(id, owners.values())}
        for name, owner in [*owners.items()]:
            for path, one in held_objects(name, dict(_own_attributes(owner))):
                kind: Any = type(one)
                is_own = is_of_script(kind) and not kinds.is_stateful(one)
                if is_own and id(one) not in seen and not isinstance(one, IterableDataset):
                    seen.add(id(one))
                    owners[_DATA * isinstance(one, Dataset) + path] = one
        return owners

    def _present(self) -> dict[str, Any]:
        of_model = {*map(id, self._model.parameters())}
        return {
            f"{name}:{key}": value
            for name, owner in self._owners().items()
            for key, value in _own_attributes(owner)
            if not (_is_saved_elsewhere(value, of_model) or is_keyed(value))
        }


def by_class(callbacks: Iterable[object]) -> dict[str, object]:
    """Names those that are no framework's, so that a resumed script may add or drop others."""
    named: dict[str, object] = {}
    for one in (one for one in callbacks if not is_of_framework(type(one))):
        name = type(one).__name__
        named[f"{name} {len(named)}" if name in named else name] = one
    return named


def of_data(loader: Any, **more: object) -> dict[str, object]:
    """Names the script's own objects in a loader and in `more`, also inside a `Subset` or such."""
    level = {name: getattr(loader, name) for name in ("dataset", "sampler", "batch_sampler")}
    level |= {"collate_fn": loader.collate_fn, **more}
    found: dict[int, tuple[str, object]] = {}
    for _ in range(_DEPTH):
        below: dict[str, object] = {}
        for name, one in level.items():
            kind: Any = type(one)
            # A resume reads a stream again from its epoch's start, which would advance it twice.
            if isinstance(one, IterableDataset):
                continue
            if kind is list and len(one) <= _MAX_WRAPPED:
                below |= {f"{name}.{index}": item for index, item in enumerate(one)}
            elif may_change(kind) and encoding.attributes_of(one):
                found.setdefault(id(one), (_DATA + name, one))
            held = encoding.attributes_of(one)
            below |= {f"{name}.{key}": held[key] for key in _WRAPPED if key in held}
        level = below
    return dict(found.values())


def _fields(value: Any) -> dict[Any, Any]:
    if isinstance(value, dict):
        return value if len(value) <= _MAX_LEN else {}
    return encoding.attributes_of(value) if encoding.is_record(value) else {}


def _settings(value: Any) -> dict[str, Any]:
    """A script's `args` may hold a counter, beside options that a resumed run gives anew."""
    fields = _fields(value).items()
    return {name: one for name, one in fields if type(name) is str and kinds.is_scalar(one)}


def _own_attributes(owner: object) -> Iterator[tuple[str, Any]]:
    """Yields those that the framework's classes have not set, and a layer's or a sampler's."""
    if isinstance(owner, Variables):
        yield from owner.items()
        return
    kind: Any = type(owner)
    is_part = isinstance(owner, nn.Module | Sampler) and kind.__module__.startswith("torch.")
    of_framework = frozenset() if is_part else _set_by_frameworks(kind)
    for name, value in fields_of(owner).items():
        is_private = name.startswith("_") and is_of_framework(kind)
        if not (is_private or name in of_framework or name in BUILT_IN_ATTRIBUTES):
            yield name, value


@functools.cache
def _set_by_frameworks(kind: type) -> frozenset[str]:
    bases = filter(is_of_framework, kind.__mro__)
    members = (getattr(one, "fset", one) for base in bases for one in vars(base).values())
    code = (dis.get_instructions(inspect.unwrap(one)) for one in members if inspect.isfunction(one))
    return frozenset(one.argval for method in code for one in method if one.opname == "STORE_ATTR")


def _is_metric(value: object) -> bool:
    return kinds.is_instance(value, "torchmetrics", "Metric")


def _is_saved_elsewhere(value: Any, of_model: set[int]) -> bool:
    if isinstance(value, list | tuple) and value and kinds.is_stateful(value[0]):
        value = value[0]
    if isinstance(value, nn.Module):
        return not of_model.isdisjoint(map(id, value.parameters()))
    if encoding.is_record(value):
        # Those of a framework, such as a trainer's arguments, are its to restore.
        return any(map(is_of_framework, type(value).__mro__[:-1]))
    # A scheduler has its optimizer in that attribute.
    inner = getattr(value, "optimizer", value) if kinds.is_stateful(value) else None
    return isinstance(inner, torch.optim.Optimizer | DataLoader)


def _summary(value: Any) -> str:
    has_length = isinstance(value, attributes.CONTAINERS) or kinds.is_table(value)
    is_long = has_length and len(value) > _MAX_LEN
    return (None if is_long else _fingerprint(value)) or attributes.summarize(value)


def _fingerprint(value: Any) -> str | None:
    """Returns None for what cannot be saved, which includes any `state_dict` that fails."""
    try:
        return str(encoding.fingerprint(value, reads_slices=False))
    except Exception:
        return None


def _is_state(value: Any) -> bool:
    """A tensor that requires a gradient is a weight, or an activation that is made anew."""
    if any(getattr(one, "requires_grad", False) is True for one in tree_leaves(value)):
        return False
    return not encoding.is_sharded(value)


class _Stored:
    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.text: str = saved["text"]
        self._tensors = saved["tensors"]

    def read(self, name: str, offset: int, out: Any) -> None:
        np.asarray(out)[:] = self._tensors[name][offset : offset + len(out)].cpu().numpy()

    read_own = read
