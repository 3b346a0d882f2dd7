"""Keys the draws from a generator of the program's own, or else warns of them."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from podrun import _native
from podrun._training import messages
from podrun._values import encoding, kinds


class UserGenerators:
    """Those of `found` that are not the global ones, in their present states."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        seeded = [getattr(one, "__self__", None) for one in (random.random, np.random.rand)]
        seeded += [torch.default_generator, *torch.cuda.default_generators]
        self._generators = {name: one for name, one in found.items() if one not in seeded}
        self._first = self._last = self._fingerprints()

    def _fingerprints(self) -> dict[str, int]:
        return {name: encoding.fingerprint(one) for name, one in self._generators.items()}

    def drawn(self) -> dict[str, int]:
        """Returns those that have changed since `seed`, each with a number for its first state."""
        now = self._fingerprints()
        return {name: self._first[name] for name in now if now[name] != self._last[name]}

    def warn_of_draws(self) -> None:
        for name in self.drawn():
            messages.not_repeatable(
                f"a micro-batch draws from {name}, a generator of its own, so the result depends "
                "on the layout; draw from the global generator, which podrun keys"
            )

    def seed(self, seed: int) -> None:
        """Their first states count too, so two that were seeded alike still draw alike."""
        for name, generator in self._generators.items():
            _seed(generator, _native.seed(seed, "computing", (self._first[name],)))
        self._last = self._fingerprints()

    @contextmanager
    def preserved(self) -> Iterator[None]:
        states = [(one, kinds.generator_state(one)) for one in self._generators.values()]
        try:
            yield
        finally:
            for generator, state in states:
                kinds.set_generator_state(generator, state)

    def check_alike(self, drawn: Iterable[tuple[str, int]]) -> None:
        """Takes what `drawn` has returned on any instance."""
        for name in {name for name, first in drawn if self._first.get(name, first) != first}:
            messages.not_repeatable(
                f"a micro-batch draws from {name}, which differs between the instances, so the "
                "result depends on the layout; seed it with the same number on all"
            )


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
