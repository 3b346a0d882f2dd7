"""Finds the attributes that a script adds to a library's objects, as a hook does to its layer."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

from podrun._exact.held import Settings
from podrun._exact.rules import Scope
from podrun._exact.script_code import Updates
from podrun._exact.unnamed import Unnamed
from podrun._patches.torch import has_forward_hook

_BUILT_IN = {*dir(Tensor), *dir(nn.Module())}


class Foreign:
    def __init__(self, unnamed: Unnamed) -> None:
        self.objects: dict[str, object] = {}
        self._names = (unnamed.of_others.names | unnamed.set_in_others) - _BUILT_IN
        self._updates = Updates().with_those(unnamed.of_others, self._names)
        # Only code that asks for an attribute can add to one that is not there yet.
        self._may_be_anywhere = not self._updates.names.isdisjoint(unnamed.optional)

    def scopes(self, wanted: Collection[str]) -> Iterator[tuple[str, Scope]]:
        """Yields those that may change, and `wanted`, which another instance has changed."""
        for path, one in self.objects.items() if self._names else ():
            has_name = not self._names.isdisjoint(entries := vars(one))
            if has_name or has_forward_hook(one) or self._may_be_anywhere or path in wanted:
                yield path, Scope(Settings(entries, sorted(self._names)), self._updates, False)
