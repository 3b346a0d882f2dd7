"""Objects that take another's place in a micro-batch, and record what is added to them."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from podrun._exact.statements import FEEDS


class Appends(deque[Any]):
    """A full deque does not show how many items it has got."""

    appended: list[Any]

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        super().extend(items := [*items])
        self.appended += items


class Feeds:
    """Holds back calls such as `add_batch` on a library's object, for all instances to make.

    A micro-batch that also reads the object needs those calls, which then stay its own.
    """

    def __init__(self, original: Any) -> None:
        self._original, self.calls = original, list[tuple[str, Any, Any]]()

    def _caught_up(self) -> Any:
        calls, self.calls = self.calls, []
        return replay(self._original, calls)

    def _hold(self, name: str, /, *given: Any, **named: Any) -> Any:
        self.calls.append((name, *listed(given, named)))

    def __getattr__(self, name: str) -> Any:
        if name in FEEDS:
            return functools.partial(self._hold, name)
        return getattr(self._caught_up(), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._caught_up()

    def __contains__(self, item: object) -> bool:
        return item in self._caught_up()

    def __len__(self) -> int:
        return len(self._caught_up())

    def __bool__(self) -> bool:
        return bool(self._original)

    def __getitem__(self, key: Any) -> Any:
        return self._caught_up()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._caught_up()[key] = value

    def __call__(self, *given: Any, **named: Any) -> Any:
        return self._caught_up()(*given, **named)


def takes_feeds(value: object) -> bool:
    return any(hasattr(type(value), name) for name in FEEDS)


def replay(target: Any, calls: Iterable[tuple[str, Any, Any]]) -> Any:
    for name, given, named in calls:
        getattr(target, name)(*given, **named)
    return target


def listed(given: tuple[Any, ...], named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments, in which a generator or a `zip` has been read."""
    return [[*one] if isinstance(one, Iterator) else one for one in given], named
