"""Shares what micro-batches collect in a script's attributes and variables, such as its outputs.

Each micro-batch starts from the values before its step. Afterwards every instance applies the
changes of all, in order, and so holds what one process would.
"""

import functools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch.utils.data import Dataset

import podrun
from podrun._exact import meters, watch
from podrun._exact.changes import Change, apply
from podrun._exact.foreign import Foreign
from podrun._exact.held import fields_of, held_objects, is_own
from podrun._exact.lazy_values import LazyValues
from podrun._exact.rules import VARIABLES, Scope
from podrun._exact.script_code import (
    Updates,
    class_of,
    is_of_script,
    looked_at,
    read_between_steps,
    updates_of,
    written_by,
)
from podrun._exact.variables import Variables
from podrun._training import messages
from podrun.torch._model import statistics_of
from podrun.torch._packing import packed, unpacked
from podrun.torch._reachable import GENERATORS, is_iterator
from podrun.torch._user_generators import UserGenerators

Mode: TypeAlias = Literal["training", "evaluation", "in order"]
"""In the last, an evaluation shares the changes of each micro-batch before it begins the next."""
Appended: TypeAlias = list[tuple[list[Any], int]]
"""The lists to which one micro-batch has appended, and how many items."""
_OF_OPTIMIZERS = ("param_groups", "step")


class Collected:
    def __init__(self, owners: Mapping[str, object], device: torch.device) -> None:
        self._device, self._owners = device, owners
        self._lazy = LazyValues()
        self.has_joined = False
        """Whether micro-batches have added to anything."""
        self.data: dict[str, object] = {}
        """The training's data set, sampler and collator, into which a micro-batch may write."""
        self.optimizing: Callable[[], Iterable[object]] = tuple
        """Gives the optimizers and schedulers, in which a micro-batch may set a rate."""
        self._submodules: dict[str, object] = {}
        self._rescaling: list[torch.nn.Module] = []
        """Dynamic RoPE keeps the scale of the longest sequence that its instance has seen."""
        foreign: dict[str, object] = {}
        for name, owner in owners.items():
            model = owner if isinstance(owner, torch.nn.Module) else vars(owner).get("model")
            for path, one in model.named_modules() if isinstance(model, torch.nn.Module) else ():
                if "dynamic" in str(vars(one).get("rope_type")):
                    self._rescaling.append(one)
                if one is not owner and (one is model or is_of_script(type(one))):
                    self._submodules[f"{name}'s model.{path}"] = one
                elif one is not owner:
                    foreign[f"{name}'s layer {path}"] = one
                for key, weight in one.named_parameters(recurse=False):
                    foreign[f"{name}'s weight {path}.{key}"] = weight
        self._variables = Variables([*owners.values(), *self._submodules.values()])
        self.foreign = Foreign(self._variables.unnamed)
        self.foreign.objects |= foreign
        classes = filter(meters.may_be_meter, self._variables.classes)
        self._meter_classes = [one for one in classes if not issubclass(one, torch.nn.Module)]
        self._read_by_hooks = read_between_steps(self._variables.classes)
        self.called = frozenset(self._variables.called)

    def is_read_back(self, hooks: Iterable[str]) -> bool:
        """Whether those methods look at what they collect, as in `if len(self.samples) < 8`."""
        owners = [*self._owners.values(), *self._submodules.values()]
        scopes, _ = self._parts()
        owners += [one for scope in scopes.values() for _, one in held_objects("", scope.entries)]
        names = {key.rpartition(".")[2] for scope in scopes.values() for key in scope.entries}
        return not names.isdisjoint(looked_at(map(type, owners), {*hooks}))

    def _parts(
        self, mode: Mode = "evaluation", changed: Collection[str] = ()
    ) -> tuple[dict[str, Scope], dict[str, Any]]:
        """Returns the scopes and the meters. Scripts often make a new meter for each epoch."""
        scopes, found = {}, {}
        for name, owner in self._owners.items():
            scopes[name] = self._scope(vars(owner), updates_of(class_of(owner)))
        scopes[VARIABLES] = self._scope(self._variables, self._variables.updates)
        outer = [one.updates for one in scopes.values()]
        written = {name for one in outer for name in one.written | one.written_inside}
        inside = {name for one in outer for name in one.inside}
        depths = {name: found for one in outer for name, found in one.depths.items()}
        helpers = {path: (one, set[str]()) for path, one in self._submodules.items()}
        for path, one in self.data.items():
            if hasattr(one, "__dict__"):
                helpers[path] = one, inside
        seen = {*map(id, (*self._owners.values(), *self.data.values()))}
        holders = [(name, one.entries, one.updates.inside) for name, one in scopes.items()]
        holders += [
            (path, vars(one), inside | updates_of(class_of(one)).inside)
            for path, one in self._submodules.items()
        ]
        for name, entries, added in holders:
            for path, one in held_objects(name, entries):
                if id(one) not in seen and not isinstance(one, torch.nn.Module):
                    seen.add(id(one))
                    if meters.is_meter(one):
                        found[path] = one
                    elif is_own(one):
                        helpers[path] = one, added
        for name, owner in self._owners.items():
            if isinstance(owner, torch.nn.Module):
                updates = scopes[name].updates
                updates = _joined_in_training(updates) if mode == "training" else updates
                scopes[f"{name}'s buffers"] = Scope(owner._buffers, updates, True)
                for path, one in owner._modules.items():
                    if is_of_script(type(one)):
                        helpers[f"{name}'s model.{path}"] = one, scopes[name].updates.inside
        for path, (one, added) in helpers.items():
            own = updates_of(class_of(one))
            # What a data set writes as it is read is a cache.
            is_data = isinstance(one, Dataset)
            tables = written | (written_by(class_of(one), self.called) if is_data else own.written)
            own = replace(own, added=own.added | added, depths=depths | own.depths, tables=tables)
            keeps_results = not (isinstance(one, torch.nn.Module | Dataset) or path in self.data)
            scope = self._scope(fields_of(one), own, False)
            scopes[path] = scope._replace(keeps_results=keeps_results)
            if isinstance(one, torch.nn.Module) and (own.names | own.once) & one._buffers.keys():
                scopes[f"{path}'s buffers"] = _buffers_of(one, own, mode)
        return scopes | dict(self.foreign.scopes(changed)) | self._of_optimizers(), found

    def _of_optimizers(self) -> dict[str, Scope]:
        owners = () if self.called.isdisjoint(_OF_OPTIMIZERS) else self.optimizing()
        owners = [it for one in owners for it in (one, *getattr(one, "_schedulers", ()))]
        tables = (it for one in owners for it in getattr(one, "param_groups", [vars(one)]))
        return {f"optimizer {at}": Scope(one, Updates(), True) for at, one in enumerate(tables)}

    def _scope(self, entries: Any, updates: Updates, shares_assignments: bool = True) -> Scope:
        updates = self._variables.unnamed.completed(updates, entries)
        return Scope(entries, updates, shares_assignments, read_by_hooks=self._read_by_hooks)

    @contextmanager
    def isolated(self, changes: list[Change], seed: int, mode: Mode) -> Iterator[None]:
        """Wraps a micro-batch. It undoes that one's changes, and adds them to `changes`."""
        scopes, found = self._parts(mode)
        recorder = meters.Recorder(found, self._meter_classes)
        watches = watch.watches_of(scopes, mode == "in order")
        generators = UserGenerators(known := _generators(scopes))
        with ExitStack() as stack:
            stack.enter_context(generators.preserved())
            generators.seed(seed)
            stack.enter_context(_without_iterators(scopes))
            for table in (it for one in self._rescaling for it in (vars(one), one._buffers)):
                stack.callback(_put_back, table, dict(table))
            stack.enter_context(recorder.running())
            try:
                yield
            except BaseException:
                # After a peer's death, the micro-batch runs again.
                with suppress(podrun.Error):
                    deque((change for one in watches for change in one.changes()), maxlen=0)
                raise
            own = [Change((name,), "draw", first) for name, first in generators.drawn().items()]
        for name in _generators(scopes).keys() - known.keys():
            messages.not_repeatable(
                f"each instance makes the generator {name} in its first micro-batch, so the "
                "result depends on the layout; make it before the training starts"
            )
        for path, kind, value in (change for one in watches for change in one.changes()):
            is_made = kind == "make"
            recorded = (recorder.with_recordings(value[0]), *value[1:]) if is_made else value
            own.append(self._lazy.held_back(Change(path, kind, recorded)))
        own += [Change((name,), "update", calls) for name, calls in recorder.of_known().items()]
        changes += [one._replace(value=packed(one.value)) for one in own]

    def apply(self, by_micro_batch: list[list[Change]]) -> list[Appended]:
        every = [it for one in by_micro_batch for it in one]
        missing = self._lazy.missing(every)
        drawn, appended = [], [Appended() for _ in by_micro_batch]
        if not every:
            return appended
        scopes, found = self._parts(changed={one.path[0] for one in every})
        first: set[tuple[Any, ...]] = set()
        numbered = [(0, one) for one in missing]
        for at, changes in enumerate(by_micro_batch):
            numbered += [(at, one) for one in changes if one.kind != "lazy"]
        for number, ((owner, *keys), kind, value) in numbered:
            value = unpacked(value, self._device)
            self.has_joined |= kind not in ("draw", "set")
            if kind == "draw":
                drawn.append((owner, value))
            elif kind == "update":
                value.replayed(found[owner])
            # An object in a cache may be on some instances only.
            elif owner in scopes and (owner, *keys) not in first:
                if kind == "first":
                    first.add((owner, *keys))
                entries = functools.reduce(operator.getitem, keys[:-1], scopes[owner].entries)
                apply(entries, keys[-1], kind, value)
                if kind in ("extend", "make") and type(items := entries[keys[-1]]) is list:
                    appended[number].append((items, len(value if kind == "extend" else value[0])))
        if drawn:
            UserGenerators(_generators(scopes)).check_alike(drawn)
        return appended


def _joined_in_training(updates: Updates) -> Updates:
    """In training, the step refuses any other change of a buffer, such as a queue's."""
    added, extremes = updates.added - updates.others, updates.extremes - updates.others
    return Updates(added - extremes, extremes=extremes - added, once=updates.once)


def _buffers_of(module: torch.nn.Module, updates: Updates, mode: Mode) -> Scope:
    """Of a submodule. A buffer with many axes into which it writes is a cache, as of keys."""
    if mode == "training":
        updates = Updates() if statistics_of(module) else _joined_in_training(updates)
    flat = {name for name, one in module._buffers.items() if one is not None and one.ndim <= 2}
    tables = (updates.written | updates.others) & flat - updates.cached
    return Scope(module._buffers, replace(updates, tables=tables), False)


def _name(scope: str, key: str) -> str:
    return key if scope == VARIABLES else f"{scope}.{key}"


def _generators(scopes: Mapping[str, Scope]) -> dict[str, Any]:
    return {
        _name(name, key): one
        for name, scope in scopes.items()
        for key, one in scope.entries.items()
        if type(one) in GENERATORS
    }


@contextmanager
def _without_iterators(scopes: Mapping[str, Scope]) -> Iterator[None]:
    """Refuses to take an item from one, since each instance would take the same items."""
    taken: list[str] = []

    def refusing(name: str) -> Iterator[None]:
        taken.append(name)
        yield from ()

    swaps = [
        (scope.entries, key, one, refusing(_name(name, key)))
        for name, scope in scopes.items()
        for key, one in scope.entries.items()
        if is_iterator(one)
    ]
    for entries, key, _, stand_in in swaps:
        entries[key] = stand_in
    try:
        yield
    finally:
        for entries, key, iterator, stand_in in swaps:
            if entries.get(key) is stand_in:
                entries[key] = iterator
        if taken:
            raise podrun.Error(
                f"a micro-batch takes an item from `{taken[0]}`, of which each instance has its "
                "own, so the result would follow the layout; put those items into the data set, "
                "as by torch.utils.data.StackDataset"
            ) from None


def _put_back(table: dict[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)
