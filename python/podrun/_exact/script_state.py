"""What a training changes in the script's own objects, and a framework's checkpoint leaves out.

That is a callback's average of the weights, a curriculum, or a layer that has been unfrozen or
pruned. Only changes are saved, so a resumed script is free to give the rest new values.
"""

import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import podrun
from podrun._exact import own_objects
from podrun._exact.first_instance import FirstInstance
from podrun._exact.held import IN_LIST, Settings, fields_of, held_objects
from podrun._exact.loader import StockLoader, is_keyed
from podrun._exact.model_state import ModelState
from podrun._exact.script_code import is_of_framework, is_of_script, may_change
from podrun._exact.variables import Variables
from podrun._patches.torch import BUILT_IN_ATTRIBUTES, tree_leaves
from podrun._patches.torchmetrics import MetricMerger
from podrun._training import generators, messages
from podrun._values import attributes, encoding, kinds
from podrun._values.decoding import Decoder
from podrun.torch._loop_guard import metrics_of
from podrun.torch._reachable import is_iterator

# A longer container is likely a data set, and only some of its items are compared.
_MAX_LEN = 4096
_DATA = "data: "
SETTINGS = "settings: "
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
        self.model = ModelState(model)
        self._first_paths: dict[int, tuple[str, object]] = {}
        """An object keeps its name, also if the script swaps it in elsewhere."""
        self._first_paths = {
            id(it): (path, it) for path, it in self._owners().items() if "[" in path
        }
        present = self._present()
        self._first_settings = {key: _settings(value) for key, value in present.items()}
        self._first = {key: _summary(value) for key, value in present.items()}
        self._first_ids = {key: id(value) for key, value in present.items() if value is not None}
        self._before_hooks = self._first
        self._after_hooks: dict[str, tuple[str, object]] = {}
        self._first_instance = FirstInstance(next(model.parameters()).device)

    def note_numbers(self) -> None:
        """Call it just before those hooks, if other code has run since it was made."""
        self._before_hooks = self._numbers()

    def _numbers(self) -> dict[str, str]:
        return {key: _summary(one) for key, one in self._present().items() if kinds.is_scalar(one)}

    def begin(self) -> None:
        """Call it after those hooks. The numbers that they set, such as the time, are set anew."""
        self._first |= self._numbers().items() - self._before_hooks.items()
        present = self._present().items()
        self._after_hooks = {key: (_outline(it), _identity(it)) for key, it in present}
        self.model.begin()

    def follow_first_instance(self) -> None:
        """All instances call it after an evaluation's hooks, and after an epoch's."""
        present = self._present().items()
        own = (_DATA, SETTINGS)
        self._first_instance.follow({key: it for key, it in present if not key.startswith(own)})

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
        swapped = {key: path for key, one in present.items() if (path := self._swapped(key, one))}
        kept = {key: one for key, one in kept.items() if key not in swapped}
        unsavable = {key: kept.pop(key) for key in [*kept] if _needs_making(kept[key])}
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
        parts: dict[str, Any] = {"values": values, "swapped": swapped}
        others = (key for key in present if key not in kept and key not in swapped)
        parts["lost"] = [key for key in others if self._is_lost(key, present[key])]
        parts["made"] = [*made]
        parts["model"] = self.model.saved(has_masks=not is_for_loader)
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
        decoder = Decoder(_Stored(saved))
        decoder.filled = {*map(encoding.address, self._model.state_dict().values())}
        self._loader().take_order(decoder.decode(decoder.tree["order"]))
        self._metrics().restore(decoder.decode(decoder.tree["metrics"]))
        generators.restore(decoder.decode(decoder.tree["generators"]))
        self.model.restore(decoder.decode(decoder.tree["model"]))
        owners = self._owners()
        for key, path in decoder.tree["swapped"].items():
            owner, _, name = key.rpartition(":")
            if owner in owners and path in owners:
                fields_of(owners[owner])[name] = owners[path]
        nodes = decoder.entries(decoder.tree["values"])
        unchanged = decoder.decode(decoder.tree["unchanged"])
        # A list may hold the tensors of a module beside it, and must fill them itself.
        for key in sorted(nodes, key=lambda key: "$stateful" in str(nodes[key])[:12]):
            owner, _, name = key.rpartition(":")
            # It may be in a container that has just been restored.
            owners = owners if owner in owners else self._owners() | owners
            if owner in owners:
                entries = fields_of(owners[owner])
                if entries is self._variables and not self._variables.knows(name):
                    continue
                value = decoder.decode(nodes[key], old := entries.get(name), key)
                is_made = key in decoder.tree["made"]
                entries[name] = own_objects.restored(value, old) if is_made else value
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
            messages.not_repeatable(
                f"the saved run had changed {key.removeprefix('variables:').replace(':', '.')}, "
                "which a checkpoint cannot hold, so that starts anew; keep numbers, text, arrays, "
                "tensors or dataclasses in it, or set it in every epoch"
            )

    def _metrics(self) -> MetricMerger:
        def roots() -> dict[str, object]:
            return {key: it for key, it in self._roots().items() if not isinstance(it, Settings)}

        return metrics_of(roots, self._model, next(self._model.parameters()).device)

    def _is_cache(self, key: str, value: Any) -> bool:
        """A data set may fill one as it is read, or load its samples when it is first asked."""
        if not key.startswith(_DATA) or kinds.is_scalar(value):
            return False
        if key not in self._first_ids and self._first.get(key) != "restored":
            return True
        if id(value) != self._first_ids.get(key) or not isinstance(value, attributes.CONTAINERS):
            return False
        return len(value) > _MAX_LEN or any(map(kinds.is_array, tree_leaves(value)))

    def _swapped(self, key: str, value: object) -> str | None:
        """Returns the name of the object, if the script had it elsewhere at the start."""
        is_new_here = self._first_ids.get(key) != id(value)
        return self._first_paths.get(id(value), [None])[0] if is_new_here else None

    def _is_lost(self, key: str, value: Any) -> bool:
        """A resumed script opens its files and makes its hooks again, but not its results."""
        summary, first = self._after_hooks.get(key, (None, None))
        is_data = isinstance(value, (*attributes.CONTAINERS, np.ndarray)) or kinds.is_table(value)
        is_changed = (is_data or is_iterator(value)) and _outline(value) != summary
        is_replaced = first is not None and _identity(value) is not first
        return (is_changed or is_replaced) and not (
            self._is_cache(key, value) or _fingerprint(value)
        )

    def _script_roots(self) -> Iterator[object]:
        """A data set's variables differ between the instances, and are mostly caches."""
        return (one for one in self._roots().values() if not isinstance(one, Dataset | Settings))

    def _owners(self) -> dict[str, object]:
        modules = {name: one for name, one in self.model.modules().items() if not _is_metric(one)}
        buffers = {
            f"{name}'s buffers": Settings(one._buffers, sorted(one._non_persistent_buffers_set))
            for name, one in modules.items()
            if one._non_persistent_buffers_set
        }
        owners: dict[str, object] = {**modules, **buffers, **self._roots()}
        owners["variables"] = self._variables
        seen = {*map(id, owners.values())}
        for name, owner in [*owners.items()]:
            for path, one in held_objects(name, dict(_own_attributes(owner))):
                kind: Any = type(one)
                is_own = is_of_script(kind) and not kinds.is_stateful(one)
                if is_own and id(one) not in seen and not isinstance(one, IterableDataset):
                    seen.add(id(one))
                    path = _DATA * isinstance(one, Dataset) + path
                    owners.setdefault(self._first_paths.get(id(one), [path])[0], one)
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
    if isinstance(owner, Variables | Settings):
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


def _outline(value: Any) -> str:
    if type(value) is itertools.count:
        return repr(value)
    return str(operator.length_hint(value)) if is_iterator(value) else attributes.summarize(value)


def _identity(value: Any) -> object:
    """Returns an object that its summary does not describe, such as a function, or else None."""
    is_described = kinds.is_scalar(value) or kinds.is_array(value) or kinds.is_table(value)
    return None if is_described or isinstance(value, attributes.CONTAINERS) else value


def _needs_making(value: Any) -> bool:
    return own_objects.is_plain_module(value) or not _fingerprint(value)


def _summary(value: Any) -> str:
    value = own_objects.savable(value) if own_objects.is_plain_module(value) else value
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
