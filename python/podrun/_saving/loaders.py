"""Loaders in a checkpoint: those in the state, and those that the program has not listed."""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from podrun._data.loader import BaseLoader
from podrun._saving.parts import Marks, Part
from podrun._values import encoding
from podrun._values.decoding import Decoder


class LoaderPart(Part):
    is_automatic = is_shared = True
    holder: BaseLoader

    def settings(self) -> Mapping[str, object]:
        return self.holder._settings | {
            "checksum of the data": f"{self.holder._source.checksum():08x}"
        }

    def prepare(self) -> None:
        self.holder._source.prepare_state()

    def extras(self) -> dict[str, Any]:
        return self.holder._extras()

    def marks(self) -> Marks:
        return {self.name: _mark(self.holder)}

    def restore(
        self, decoder: Decoder, node: Any, extras: Mapping[str, Any], labels: Collection[str] | None
    ) -> None:
        (_restore if labels is None else _restore_again)(self.holder, decoder.decode(node), extras)


class Unlisted(Part):
    """Such as one for validation. A resumed run's loader is known by its settings."""

    NAME = "podrun.loaders"
    is_automatic = is_shared = True

    def __init__(self) -> None:
        super().__init__(self.NAME, None)
        self._known = weakref.WeakKeyDictionary[BaseLoader, dict[str, Any] | None]()
        """In the order of their first use, each with what it was restored from."""
        self._unclaimed: list[dict[str, Any]] = []
        self.is_restored = True
        self.last_lasting = 2**63
        """The loaders with a lower serial were made before the first step."""

    def loaders(self) -> list[BaseLoader]:
        return list(self._known)

    def is_expected(self, loader: BaseLoader) -> bool:
        """One that the loop makes anew for each evaluation has nothing to keep."""
        return loader._serial < self.last_lasting

    def add(self, loader: BaseLoader) -> None:
        if loader in self._known:
            return
        alike = [one for one in self._unclaimed if one["settings"] == _settings(loader)]
        alike.sort(key=lambda one: one["state"]["seed"] != loader._seed)
        self._known[loader] = saved = next(iter(alike), None)
        if saved:
            self._unclaimed = [one for one in self._unclaimed if one is not saved]
            _restore(loader, saved["state"], saved["extras"])

    def drop_finished(self, successor: BaseLoader) -> None:
        """A loop that makes a loader for each epoch does not come back to the older ones."""
        if successor in self._known and not self.is_expected(successor):
            for loader in self.loaders():
                if (
                    loader is not successor
                    and loader._position.is_trained
                    and not loader._position.place
                ):
                    del self._known[loader]

    def forget_trained(self) -> None:
        """Training has gone on without them, so a later loader is not one of those."""
        self._unclaimed = [one for one in self._unclaimed if one["is_lasting"]]

    def prepare(self) -> None:
        for loader in self._known:
            loader._source.prepare_state()

    def content(self) -> Any:
        return [
            {
                "settings": _settings(loader),
                "is_lasting": self.is_expected(loader),
                "state": loader.state_dict(),
                "extras": loader._extras(),
            }
            for loader in self._known
        ] + self._unclaimed

    def marks(self) -> Marks:
        return {self.name: sum(map(_mark, self._known))}

    def restore(
        self, decoder: Decoder, node: Any, extras: Mapping[str, Any], labels: Collection[str] | None
    ) -> None:
        if labels is None:
            self._unclaimed = decoder.decode(node) if self.is_restored else []
        for loader, saved in self._known.items():
            if saved:
                _restore_again(loader, saved["state"], saved["extras"])


def _settings(loader: BaseLoader) -> dict[str, str]:
    return {name: str(value) for name, value in loader._settings.items()}


def _mark(loader: BaseLoader) -> int:
    """The position of one that is trained on moves only in steps."""
    position = loader._position
    return 0 if position.is_trained else encoding.fingerprint([*position.next])


def _restore(loader: BaseLoader, state: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    loader._restore(state, extras)
    loader._position.resumed_at = loader._position.start


def _restore_again(loader: BaseLoader, state: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
    position = loader._position
    if position.counts_all and position.next != (state["epoch"], state["step"]):
        position.go_to((state["epoch"], state["step"]))
    # With `zip`, one loader's sampler has drawn by the time that the next begins.
    last = position.waiting[-1] if position.waiting else None
    if not (last and last.reading and not last.is_evaluated):
        loader._source.restore(extras.get("source", {}))
