"""State that differs between instances. Each gets its own back."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

import podrun
from podrun import _exchange
from podrun._saving.modules import ModulePart
from podrun._saving.parts import Part
from podrun._training import consistency, messages
from podrun._values import encoding, kinds
from podrun._values.decoding import Decoder

NAME = "podrun.instances"


class PerInstanceState:
    def __init__(self, job: podrun.Job) -> None:
        self._job = job
        self._first: dict[str, int] = {}
        self._changed: set[str] = set()
        """The entries that instances other than 0 have changed, in this or an earlier start."""
        self.kept: dict[str, Any] = {}
        """A gather that stands in while instances are missing."""

    def begin(self, parts: Iterable[Part]) -> None:
        if podrun.init().num_instances > 1:
            self._first = _fingerprints(_entries(parts))

    def gather(self, parts: Iterable[Part]) -> dict[str, Any]:
        """Returns the entries that differ between instances, if any. This is a collective call."""
        job = self._job
        if job.num_instances == 1:
            return {}
        entries = _entries(parts)
        own = _fingerprints(entries)
        if consistency.all_equal(job, sorted(own.items())):
            return {}
        first = _exchange.broadcast(job, own)
        differing = {label for label, _ in first.items() ^ own.items()}
        changed = {label for label in differing if own.get(label) != self._first.get(label)}
        reports = _exchange.all_gather(job, (differing, changed))
        differing = set().union(*(report[0] for report in reports))
        self._changed = self._changed.union(*(report[1] for report in reports[1:]))
        values = {label: entries[label] for label in sorted(differing & entries.keys())}
        places = {label: (part.name, key) for label, (part, key, _) in values.items()}
        # The keys are the program's own objects.
        places = {key: one for part in job.all_gather_object(places) for key, one in part.items()}
        exact = [label for label, (part, _, one) in values.items() if not _may_vary(part, one)]
        packed = _exchange.all_gather(
            job, _packed({label: one for label, (*_, one) in values.items()})
        )
        changes = sorted(self._changed & differing)
        return {"places": places, "changed": changes, "exact": exact, "values": packed}

    def of_kept(self, changed: Collection[str]) -> dict[str, Any]:
        """Leaves out what all instances have `changed` since, in the same way."""
        places = {at: one for at, one in self.kept.get("places", {}).items() if at not in changed}
        return self.kept | {"places": places} if places else {}

    def restore(
        self, decoder: Decoder, parts: Iterable[Part], labels: Collection[str] | None
    ) -> None:
        """Call it after the restore of `parts`, which gives all the values of instance 0."""
        if not (nodes := decoder.entries(decoder.tree.get(NAME, {}))):
            return
        places, changed, exact = (decoder.decode(nodes[k]) for k in ("places", "changed", "exact"))
        self._changed |= set(changed)
        by_name = {part.name: part for part in parts}
        places = {label: place for label, place in places.items() if place[0] in by_name}
        count, job = len(nodes["values"]), podrun.init()
        if count != job.num_instances:
            _check_other_layout([label for label in changed if label in places], exact, count)
        for instance, node in enumerate(nodes["values"]):
            packed = decoder.decode(node)
            if instance == min(job.instance, count - 1):
                own = Decoder(Packed(*packed))
        for name, part in by_name.items():
            keys = {
                label: key
                for label, (of_part, key) in places.items()
                if of_part == name and (labels is None or name in labels or label in labels)
            }
            if keys:
                present = part.entries()
                decode = own.state_of if part.has_state_dict else own.decode
                saved = ((label, key) for label, key in keys.items() if label in own.tree)
                values = {key: decode(own.tree[at], present.get(key), at) for at, key in saved}
                part.set_entries(values, [key for key in keys.values() if key not in values])


def of_own_values(parts: Iterable[Part]) -> dict[str, int]:
    """Quick fingerprints of the entries that are no weights."""
    entries = _entries(part for part in parts if not part.is_of_weights)
    return {label: encoding.fingerprint(one, label) for label, (*_, one) in entries.items()}


def _entries(parts: Iterable[Part]) -> dict[str, tuple[Part, Any, Any]]:
    local = (part for part in parts if not part.is_shared)
    return {one.label(key): (one, key, it) for one in local for key, it in one.entries().items()}


def _fingerprints(entries: Mapping[str, tuple[Part, Any, Any]]) -> dict[str, int]:
    return {
        label: encoding.fingerprint(value, label, not _is_of_torch(part), reads_slices=False)
        for label, (part, _, value) in entries.items()
    }


def _is_of_torch(part: Part) -> bool:
    return part.is_of_weights and not kinds.is_array(part.holder)


def _may_vary(part: Part, value: Any) -> bool:
    """Whether training stays right with another instance's value, as with a time or a generator."""
    if part.is_automatic or isinstance(part, ModulePart):
        return True
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(_may_vary(part, one) for one in items)
    return isinstance(value, float | str) or kinds.is_generator(value)


def _check_other_layout(changed: list[str], exact: list[str], count: int) -> None:
    if needed := [label for label in changed if label in exact]:
        raise podrun.CheckpointError(
            f"each of the {count} instances that saved had its own {needed[0]}, which cannot be "
            f"shared out anew; resume on {count} instances, and to be free of that, keep it alike "
            "on all (job.all_reduce adds up a count)"
        )
    if changed:
        messages.not_repeatable(
            f"each of the {count} instances that saved had its own {', '.join(changed[:4])}; "
            "the bits depend on the layout if training uses that"
        )


def _packed(values: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Packs an instance's values into one blob, since reads from a checkpoint are collective."""
    text, tensors = encoding.encode(values)
    if sliced := [one.name for one in tensors if one.slice_start is not None]:
        raise podrun.CheckpointError(
            f"the instances differ in the values beside the sharded {sliced[0]}; make those alike, "
            "or keep them in a dictionary of their own"
        )
    return text, {one.name: np.asarray(one.read()).copy() for one in tensors}


class Packed:
    def __init__(self, text: str, tensors: Mapping[str, Any]) -> None:
        self.text, self._tensors = text, tensors

    def read(self, name: str, offset: int, out: Any) -> None:
        out[:] = self._tensors[name][offset : offset + len(out)]

    read_own = read
