"""All parts of the user's state, with those that podrun adds."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from podrun import _native, _recovery
from podrun._data.loader import BaseLoader
from podrun._saving import instances
from podrun._saving.global_generators import GlobalGenerators
from podrun._saving.likeness import Likeness
from podrun._saving.loaders import LoaderPart, UnlistedLoaders
from podrun._saving.modules import ModulePart, TrainingModes, is_module
from podrun._saving.optimizers import OptimizerPart, StepWatcher, is_optimizer
from podrun._saving.parts import DictionaryPart, Fingerprints, Part, plain_part
from podrun._saving.stale_state import StaleStateCheck
from podrun._values import encoding, sharded
from podrun._values.decoding import Decoder

_EXTRAS, _REPLACED, _ADDED = "podrun.extras", "podrun.replaced", "podrun.added"
_CONFIGS = "podrun.configs"
Snapshot: TypeAlias = tuple[str, list[encoding.Stored]]


class State:
    def __init__(self, job: _native.Job, holders: Mapping[str, Any]) -> None:
        self._job, self._holders = job, holders
        self._parts: dict[str, Part] = {}
        self.optimizer_steps, self.unlisted = StepWatcher(), UnlistedLoaders()
        self.modes = TrainingModes(holders)
        self._own: list[Part] = [self.unlisted, self.modes, GlobalGenerators()]
        self.stale_state = StaleStateCheck(holders)
        self._instances = instances.PerInstanceState(job)
        self.likeness = Likeness(job, lambda: instances.of_own_values(self.parts()))
        self._identities: dict[str, int] = {}
        self._replaced: set[str] = set()
        """The paths at which the run has put a new object, in this or an earlier start."""
        self._first_names = set(holders)
        """Peer copies go on after a model has become whole, as by `model.half()`."""

    def listed(self) -> list[Part]:
        """Returns the user's parts. The program may add or replace one at any time."""
        known, self._parts = self._parts, {}
        for name, holder in self._holders.items():
            part = known.get(name)
            is_same = part is not None and (part.holder is holder or part is holder)
            self._parts[name] = part if part and is_same else self._new_part(name, holder)
        return list(self._parts.values())

    def parts(self) -> list[Part]:
        return self.listed() + self._own

    def optimizers(self) -> list[OptimizerPart]:
        return [part for part in self.listed() if isinstance(part, OptimizerPart)]

    def listed_loaders(self) -> list[BaseLoader]:
        return [one for one in self._holders.values() if isinstance(one, BaseLoader)]

    def loaders(self) -> list[BaseLoader]:
        return self.listed_loaders() + self.unlisted.loaders()

    def fingerprints(self, with_weights: bool = True) -> Fingerprints:
        parts = (part for part in self.parts() if with_weights or not part.is_of_weights)
        return {label: one for part in parts for label, one in part.fingerprints().items()}

    def inputs(self) -> dict[str, Any]:
        return {label: one for part in self.parts() for label, one in part.inputs().items()}

    def begin(self) -> None:
        """Remembers the present state, against which later changes are found."""
        self._identities = self._current_identities()
        self._instances.begin(self.parts())

    def is_sharded(self) -> bool:
        return sharded.may_exist() and any(
            encoding.is_sharded(part.content()) or encoding.is_sharded(part.extras())
            for part in self.listed()
        )

    def watch_likeness(self, step: int, is_after_join: bool = False) -> None:
        """Keeps what the instances hold of their own, for the survivors of a death. Collective."""
        self._instances.kept, unwatched = self._gather()
        if is_after_join:
            # A replacement has run no forward pass yet, so its modules may differ in their caches.
            self._instances.kept = self._instances.of_kept(unwatched - self.likeness.own)
        else:
            self.likeness.own |= unwatched
        self.likeness.begin(step)

    def lacking(self) -> str | None:
        """Says what the survivors of a death would lack."""
        if own := self.likeness.own:
            return f"each instance has its own {min(own)}; keep the state alike on all"
        return None

    def _gather(self) -> tuple[dict[str, Any], set[str]]:
        """Also returns those of the differing entries that `likeness` does not watch."""
        if _recovery.state.purpose == "whole":
            found = self._instances.gather(self.parts())
            differing = set(found.get("places", ()))
            return found, differing and differing - instances.of_own_values(self.parts()).keys()
        if why := self.lacking():
            _recovery.end(why, why)
        return self._instances.of_kept(self.likeness.changed()), set()

    def prepare(
        self, more: Mapping[str, Any], is_in_parts: bool
    ) -> tuple[Callable[[], Snapshot], bool]:
        """Runs on all instances before a save, and also returns whether the state is sharded.

        The function that it returns runs only on those that write.
        """
        self.stale_state.check()
        for part in self.parts():
            part.prepare()
        of_instances, unwatched = self._gather()
        self.likeness.own |= unwatched
        added = {instances.NAME: of_instances} | dict(more)
        is_sharded = is_in_parts or self.is_sharded()
        return functools.partial(self._snapshot, added, is_sharded), is_sharded

    def _snapshot(self, added: dict[str, Any], is_sharded: bool) -> Snapshot:
        now, parts = self._current_identities(), self.parts()
        self._replaced |= {path for path, one in self._identities.items() if now.get(path) != one}
        modules = (part for part in parts if isinstance(part, ModulePart))
        text, tensors = encoding.encode(
            {part.name: part.content() for part in parts}
            | {_EXTRAS: {part.name: extras for part in parts if (extras := part.extras())}}
            | {_REPLACED: sorted(self._replaced & now.keys())}
            | {_ADDED: sorted(self._holders.keys() - self._first_names)}
            | {_CONFIGS: {part.name: config for part in modules if (config := part.config())}}
            | added
        )
        # Of a sharded state, instance 0 writes all that is whole.
        keeps_whole = not (is_sharded and self._job.instance)
        return text, [
            one
            for one in tensors
            if (keeps_whole if one.slice_start is None or one.tied_to else one.num_bytes)
        ]

    def restore(self, decoder: Decoder, may_wait: bool) -> set[str]:
        """Returns the names of the parts that must wait for the start of the loop."""
        for name in self._holders:
            _check_saved(decoder, name)
        parts = [part for part in self.parts() if part.name in decoder.tree]
        waiting = set(decoder.tree.get(_ADDED, ())) - self._holders.keys()
        if may_wait:
            late = (part for part in parts if isinstance(part, OptimizerPart))
            ready = {one.name: one.is_ready(_extras(decoder, one, "gradients")) for one in late}
            waiting |= {name for name, is_ready in ready.items() if not is_ready}
        self._fill(decoder, [part for part in parts if part.name not in waiting], None)
        return waiting

    def restore_again(
        self, decoder: Decoder, labels: Collection[str], names: Collection[str]
    ) -> None:
        """Restores `labels` a second time, and the whole parts `names` for the first time."""
        parts = [part for part in self.parts() if part.name in decoder.tree]
        self._fill(decoder, [part for part in parts if part.name in names], None)
        changed = {label.partition("[")[0] for label in labels} | set(labels)
        self._fill(decoder, [one for one in parts if one.name in changed - set(names)], labels)

    def load(self, decoder: Decoder) -> None:
        """Restores only the listed parts, and only what their `state_dict` holds."""
        for name in self._holders:
            _check_saved(decoder, name)
        self._fill(decoder, self.listed(), None, is_resume=False)

    def _fill(
        self,
        decoder: Decoder,
        parts: list[Part],
        labels: Collection[str] | None,
        is_resume: bool = True,
    ) -> None:
        sharded.before_change()
        replaced = decoder.tree.get(_REPLACED)
        self._replaced |= set(replaced or ())
        decoder.filled = set() if replaced is None else None
        # Dictionaries go last, since one may hold tensors that belong to the model.
        for part in sorted(parts, key=lambda part: isinstance(part, DictionaryPart)):
            is_kept = part.is_of_weights
            decoder.replaced = () if is_kept else set(replaced or ()) - {part.name}
            is_plain = not is_resume and isinstance(part, ModulePart)
            if isinstance(part, OptimizerPart):
                part.note_sharding(decoder)
            extras = {} if is_plain else _extras(decoder, part)
            part.restore(decoder, decoder.tree[part.name], extras, labels)
        if is_resume and parts:
            self._instances.restore(decoder, parts, labels)

    def _new_part(self, name: str, holder: Any) -> Part:
        if not isinstance(name, str) or name.startswith(("$", "podrun.")):
            raise ValueError(f"{name!r} cannot name a part of the state; take a plain word")
        if isinstance(holder, Part):
            return holder
        if isinstance(holder, BaseLoader):
            return LoaderPart(name, holder)
        if is_module(holder):
            return ModulePart(name, holder)
        if is_optimizer(holder):
            return OptimizerPart(name, holder, self._holders, self.optimizer_steps)
        return plain_part(name, holder)

    def _current_identities(self) -> dict[str, int]:
        parts = [part for part in self.listed() if not (part.is_of_weights or part.is_automatic)]
        found = (encoding.identities(part.content(), part.name) for part in parts)
        return {path: identity for of_part in found for path, identity in of_part.items()}


def _extras(decoder: Decoder, part: Part, *left_out: str) -> dict[str, Any]:
    nodes = decoder.entries(decoder.tree.get(_EXTRAS, {}).get(part.name, {}))
    wanted = ((key, node) for key, node in nodes.items() if key not in left_out)
    return {key: decoder.decode(node, None, f"{part.name}.{key}") for key, node in wanted}


def _check_saved(decoder: Decoder, name: str) -> None:
    if name not in decoder.tree:
        raise _native.CheckpointError(
            f"the checkpoint has no {name!r}; if it is of another program, choose another directory"
        )
