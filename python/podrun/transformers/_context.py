"""What an exact trainer's training and evaluation share: its model, its sizes, and their scopes."""

import functools
import linecache
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any
from unittest.mock import patch

from torch.utils.data import DataLoader

import podrun
from podrun._exact import loader as loaders
from podrun._exact.model import ExactModel
from podrun._exact.script_code import is_of_script
from podrun._exact.script_state import by_class
from podrun._exact.sizes import Request, Sizes
from podrun._patches import transformers as patches
from podrun._patches import wrap
from podrun._patches.accelerate import one_process
from podrun._patches.cpython import caller_outside, module_of

# These call `gather` too, and only for their metrics. GRPO's loss depends on what it gathers.
_GATHER_FOR_METRICS = ("trl.trainer.dpo_trainer", "trl.trainer.reward_trainer")


def _view_of(caller: FrameType) -> AbstractContextManager[None]:
    """A script that reads a loader itself, and never gathers, needs all batches everywhere."""
    source = "".join(linecache.getlines(caller.f_code.co_filename))
    gathers = re.search(r"accelerator\.(gather|reduce)|gather_object|all_gather|all_reduce", source)
    return nullcontext() if gathers else one_process(is_first=True)


class Context:
    def __init__(self, trainer: Any, request: Request) -> None:
        self.trainer, self.request = trainer, request
        request.is_split = trainer.accelerator.split_batches
        self._model: ExactModel | None = None
        self._originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._is_in_micro_batch = False
        # podrun joins the trainer's lists, so all instances get the calls of all micro-batches.
        trainer._podrun_logs = []
        wrap(trainer, "log", self._log)
        wrap(trainer.accelerator, "prepare_data_loader", self._prepare_loader)
        for name in ("get_eval_dataloader", "get_test_dataloader"):
            wrap(trainer, name, self._held_out)
        for name in ("gather", "gather_for_metrics", "reduce"):
            wrap(trainer.accelerator, name, functools.partial(self._gather, name))

    @property
    def model(self) -> ExactModel:
        """`model_init` makes a new one for each training."""
        if self._model is None or self._model.model is not self.trainer.model:
            callbacks = self.trainer.callback_handler.callbacks
            owners = by_class(one for one in callbacks if is_of_script(type(one)))
            self._model = ExactModel(self.trainer.model, {"trainer": self.trainer} | owners)
            self._model.follow_optimizers(self._optimizing)
        return self._model

    def _optimizing(self) -> list[object]:
        return [*filter(None, (self.trainer.optimizer, self.trainer.lr_scheduler))]

    def sizes(self) -> Sizes:
        sizes = self.request.sizes or self.request.sizes_for(
            *patches.script_sizes(self.trainer.args)
        )
        assert sizes
        return sizes

    @property
    def seed(self) -> int:
        args = self.trainer.args
        return int(args.seed if args.data_seed is None else args.data_seed)

    @contextmanager
    def as_one_process(self, is_first: bool = False) -> Iterator[None]:
        args = self.trainer.args
        own, count = args.gradient_accumulation_steps, self.sizes().num_micro_batches
        args.gradient_accumulation_steps = count
        try:
            with one_process(is_first):
                yield
        finally:
            args.gradient_accumulation_steps = own

    def _prepare_loader(self, original: Callable[..., Any], loader: Any, **options: Any) -> Any:
        # podrun shares out whole batches, so the instances need not divide one.
        with patch.object(self.trainer.accelerator.dataloader_config, "split_batches", False):
            prepared = original(loader, **options)
        if prepared is not loader:
            self._originals[prepared] = loader
        return prepared

    def for_script(self, loader: DataLoader[Any], caller: FrameType) -> Any:
        with _view_of(caller):
            return self.trainer.accelerator.prepare_data_loader(loader)

    def _held_out(self, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        with _view_of(caller_outside("podrun.")):
            return original(*given, **options)

    def unprepared(self, loader: Any) -> DataLoader[Any]:
        original = self._originals.get(loader, loader) if isinstance(loader, DataLoader) else loader
        return loaders.check_usable(original, type(self.trainer).__name__)

    @contextmanager
    def in_micro_batch(self) -> Iterator[None]:
        self._is_in_micro_batch = True
        try:
            yield
        finally:
            self._is_in_micro_batch = False

    def _log(self, original: Callable[..., None], logs: Any, *given: Any, **options: Any) -> None:
        if self._is_in_micro_batch:
            self.trainer._podrun_logs.append((dict(logs), given, options))
        else:
            original(logs, *given, **options)

    def after_micro_batches(self) -> None:
        # TRL keeps a copy of its count of tokens, which each micro-batch has seen only in part.
        if hasattr(self.trainer, "_total_train_tokens"):
            for metrics in getattr(self.trainer, "_metrics", {}).values():
                if "num_tokens" in metrics:
                    metrics["num_tokens"] = [self.trainer._total_train_tokens]
        calls, self.trainer._podrun_logs = self.trainer._podrun_logs, []
        for logs, given, options in calls:
            self.trainer.log(logs, *given, **options)

    def _gather(self, name: str, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        if not self._is_in_micro_batch:
            return original(*given, **options)
        # TRL gathers only for its `_metrics`, which podrun then joins over all micro-batches.
        is_for_metrics = (
            name == "gather_for_metrics"
            or module_of(caller_outside("podrun.")) in _GATHER_FOR_METRICS
        )
        if is_for_metrics and hasattr(self.trainer, "_metrics"):
            return given[0] if given else options["input_data"]
        raise podrun.Error(
            f"{type(self.trainer).__name__} calls `accelerator.{name}` inside a micro-batch, "
            "where it would get what the layout puts beside that one; append numbers to a list "
            "of the trainer's, which podrun joins, or for a loss over the whole batch see "
            "podrun.torch's `batch_loss`"
        )
