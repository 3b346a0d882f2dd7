"""Takes what a micro-batch gives to a logger over to instance 0, the only one that writes it."""

import functools
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from unittest.mock import patch

import torch

import podrun
from podrun._exact.model import ExactModel
from podrun.torch._packing import packed, unpacked

Calls: TypeAlias = list[bytes]
"""They are pickled at once, since a script may reuse or close a figure."""
_WRITES = ("log", "add_")
_OF_LOGGERS = ("log_metrics", "log_image", "log_table", "log_text", "log_audio", "log_video")


def _record(calls: Calls, number: int, path: list[str], *given: Any, **named: Any) -> None:
    try:
        calls.append(pickle.dumps((number, path, packed((given, named)))))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise podrun.Error(
            f"a batch's call of `logger.{'.'.join(path)}` cannot be sent to instance 0, which "
            f"writes the log ({error}); make that call in a hook at the epoch's end"
        ) from error


class _Experiment:
    def __init__(self, real: object, calls: Calls, number: int) -> None:
        self._real, self._calls, self._number = real, calls, number

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if not (name.startswith(_WRITES) and callable(found)):
            return found
        return functools.partial(_record, self._calls, self._number, ["experiment", name])

    def __getitem__(self, key: object) -> Any:
        return self._real[key]  # type: ignore[index]


@contextmanager
def captured(trainer: Any, model: ExactModel, calls: Calls) -> Iterator[None]:
    is_needed = podrun.init().num_instances > 1 and model.may_use("logger", "loggers")
    loggers = trainer.loggers if is_needed else []
    experiments = {
        id(one): _Experiment(one.experiment, calls, number)
        for number, one in enumerate(loggers)
        if isinstance(getattr(type(one), "experiment", None), property)
    }
    with ExitStack() as stack:
        for number, logger in enumerate(loggers):
            for name in filter(functools.partial(hasattr, logger), _OF_LOGGERS):
                record = functools.partial(_record, calls, number, [name])
                stack.enter_context(patch.object(logger, name, record))
            if id(logger) in experiments:
                stand_in = property(lambda one: experiments[id(one)])
                stack.enter_context(patch.object(type(logger), "experiment", stand_in))
        yield


def replay(trainer: Any, device: torch.device, calls: Iterable[bytes]) -> None:
    for call in calls if trainer.is_global_zero else ():
        number, path, arguments = pickle.loads(call)
        given, named = unpacked(arguments, device)
        functools.reduce(getattr, path, trainer.loggers[number])(*given, **named)
