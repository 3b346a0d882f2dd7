"""What podrun knows of a script with an `Accelerator`: its loaders, its sizes, and where it is."""

import ast
import atexit
import gc
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from podrun import _native
from podrun._exact import loader as loaders
from podrun._exact.loop_code import places_in
from podrun._exact.model import ExactModel
from podrun._exact.second_sums import words_of_statement
from podrun._exact.sizes import Request, Sizes
from podrun._exact.training import Training
from podrun._training import messages
from podrun.accelerate._resume import Place
from podrun.accelerate._turns import EvaluationTurn, TrainingTurn

_prepared = weakref.WeakSet[DataLoader[Any]]()


@dataclass(eq=False)
class Data:
    """One prepared loader. Those that `skip_first_batches` makes of it share this."""

    loader: DataLoader[Any]
    seed: int
    first_sampler_state: list[str]
    epoch: int = 0
    place: Place | None = None
    loaded: tuple[Place, bool] | None = None
    """The place in a checkpoint, until the next pass, and whether podrun asked for that save."""
    is_trained: bool = False
    was_in_training_mode: bool = False
    is_loop_checked: bool = False
    is_evaluated_alone: bool = False
    """Whether every instance goes through all its batches."""
    last_evaluated_alone_in: CodeType | None = None
    """The function of its last pass, if that was such a one."""
    sources: dict[tuple[bool, int, int], loaders.StockLoader] = field(default_factory=dict)

    def source(self, count: int, is_training: bool) -> loaders.StockLoader:
        if (key := (is_training, count, self.seed)) not in self.sources:
            self.sources[key] = loaders.StockLoader(self.loader, count, self.seed)
            if not is_training:
                self.sources[key].key_by_number()
        return self.sources[key]


class Script:
    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.request, self.job = accelerator, Request(), _native.members()
        self.request.is_split = accelerator.split_batches
        self.data: list[Data] = []
        self.turn: TrainingTurn | None = None
        self.evaluated: list[EvaluationTurn] = []
        """The present turns of evaluation loops, with the innermost last."""
        self.has_whole_sums = False
        """Whether the last loop was an evaluation in which every instance had all batches."""
        self.training_code: CodeType | None = None
        self.joined: set[str] = set()
        """The training loop's own sums, and the variables that are computed from them."""
        self.wholes: set[str] = set()
        """Those of them that hold what all of the script's processes have together."""
        self.keeps_gathered = False
        """Whether that loop appends gathered samples to a list, which podrun joins."""
        self.sets_trigger = False
        """Whether that loop may call `set_trigger` in any turn."""
        self.copies: int | None = None
        """How often the last gather or reduction had this instance's value, if it had no other."""
        self.stop_if_asked: Callable[[], None] = lambda: None
        self.training, self.step = Training(lambda: self.stop_if_asked()), 0
        self.has_stepped = False
        """Whether an optimizer has stepped on the last sum of gradients."""
        self.saved_global_batch: int | None = None
        self.rates: list[object] | None = None
        """The learning rates in the present step."""
        self.lost_step: str | None = None
        """The error to raise, once a loop has been left in the middle of a step."""
        self._model: ExactModel | None = None
        self._models: list[nn.Module] = []

    @property
    def model(self) -> ExactModel:
        """All prepared models as one, since a loss may pass through several."""
        models = [*self.accelerator._models]
        if self._model is None or models != self._models:
            self._models = models
            self._model = ExactModel(models[0] if len(models) == 1 else nn.ModuleList(models), {})
        return self._model

    @property
    def is_in_step(self) -> bool:
        return self.turn is not None and self.turn.is_open

    @property
    def is_in_training_mode(self) -> bool:
        return any(model.training for model in self.accelerator._models)

    @property
    def num_processes(self) -> int:
        """Rounded, since a script that never asks may have a batch that no whole number makes."""
        sizes = self.request.sizes
        return max(sizes.num_micro_batches // sizes.accumulation, 1) if sizes else 1

    def is_joined(self, caller: FrameType, *values: ast.expr) -> bool:
        is_there = caller.f_code is self.training_code
        return is_there and not self.joined.isdisjoint(places_in(*values))

    def note_lost_step(self) -> None:
        """A generator cannot raise as it is closed, so the next loop does, or else the exit."""
        self.lost_step = text = (
            f"the loop was left in the middle of step {self.step + 1}, which another layout would "
            "have finished; leave it only `if accelerator.sync_gradients`"
        )
        atexit.register(
            lambda: hasattr(sys, "last_value") or messages.fail_at_exit(f"podrun.Error: {text}")
        )

    def add(self, loader: DataLoader[Any]) -> Data:
        _prepared.add(loader)
        seed = loaders.seed_of_script(len(self.data))
        self.data.append(Data(loader, seed, loaders.sampler_state(loader)))
        return self.data[-1]

    def main_data(self) -> Data | None:
        """That which the script is taken to train on."""
        shuffled = (one for one in self.data if loaders.is_shuffled(one.loader))
        return next(chain((one for one in self.data if one.is_trained), shuffled, self.data), None)

    def is_for_training(self, data: Data) -> bool:
        """The loop has not run yet, so this goes by the modes that the script has set."""
        accelerator, is_main = self.accelerator, data is self.main_data()
        if not (accelerator._optimizers and accelerator._models and torch.is_grad_enabled()):
            return False
        if self.is_in_training_mode:
            return is_main or data.is_trained or loaders.is_shuffled(data.loader)
        return is_main and not data.was_in_training_mode

    def sizes(self, data: Data) -> Sizes:
        size, known = loaders.batch_size(data.loader), self.request.sizes
        accumulation = self.accelerator.gradient_accumulation_steps
        if known and size in (None, known.micro_batch) and known.accumulation == accumulation:
            return known
        return self.request.settle(size, accumulation, self.saved_global_batch)

    def processes(self, real: int, caller: FrameType) -> int:
        """In an evaluation, and beside a gather, it is the number of parts that a gather has."""
        if self.evaluated:
            return 1 if self.evaluated[-1].is_alone else real
        if not {"gather", "reduce"}.isdisjoint(words_of_statement(caller)):
            return self.copies or real
        return self.request.processes(real, caller, self._likely_sizes)

    def _likely_sizes(self) -> Sizes | None:
        """Scripts work out their schedule after they make their loaders, and before `prepare`."""
        found = [main.loader] if (main := self.main_data()) else _unprepared_loaders()
        sizes = {*map(loaders.batch_size, [*filter(loaders.is_shuffled, found)] or found)}
        size = sizes.pop() if len(sizes) == 1 else None
        return self.request.sizes_for(size, self.accelerator.gradient_accumulation_steps)


def _unprepared_loaders() -> list[DataLoader[Any]]:
    gc.collect()
    alive = (one for one in gc.get_objects() if issubclass(type(one), DataLoader))
    return [one for one in alive if one.batch_sampler is not None and one not in _prepared]
