"""What `prepare` makes of a loader: it gives the script's loop the turns of each step."""

import functools
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Self

import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.data import IterableDataset

import podrun
from podrun import _native, _recovery
from podrun._exact import loader as loaders
from podrun._exact.loop_code import divided_at
from podrun._patches import cpython
from podrun._patches import torch as patches
from podrun._patches.torchmetrics import MetricMerger
from podrun._training.batch import MicroBatch
from podrun.accelerate import (
    _counters,
    _evaluation_code,
    _every_turn,
    _resume,
    _schedulers,
    _training_code,
)
from podrun.accelerate._carried import Carried
from podrun.accelerate._checkpoints import Checkpoints
from podrun.accelerate._script import Data, Script
from podrun.accelerate._turns import (
    EvaluationTurn,
    TrainingStep,
    TrainingTurn,
    all_turns,
    evaluation_turns,
)
from podrun.torch import _randomness
from podrun.torch._loop_guard import reachable_from, variables_of
from podrun.torch._reachable import Reachable
from podrun.torch._user_generators import UserGenerators


@dataclass(eq=False, repr=False)
class PreparedLoader(loaders.StandIn):
    _script: Script
    _data: Data
    _checkpoints: Checkpoints
    _is_placed: bool
    _first_step: int = 0

    def __post_init__(self) -> None:
        self.original = self._data.loader

    def __len__(self) -> int:
        """For training it is that on the script's number of processes, whatever the turns."""
        script, data, count = self._script, self._data, loaders.num_batches(self.original)
        if self._is_only_evaluated():
            return count if data.is_evaluated_alone else -(-count // script.job.num_instances)
        caller, sizes = sys._getframe(1), script.sizes(data)
        is_of_loop = caller.f_code in (script.training_code, data.last_evaluated_alone_in)
        total = divided_at(caller) if is_of_loop else None
        skipped = self._first_step * sizes.accumulation
        if total and script.is_joined(caller, total):
            return max(sizes.turns(count) - skipped, 0)
        # A script may evaluate on its training's loader.
        if total and caller.f_code is data.last_evaluated_alone_in:
            return count
        # With whole steps, a script can work out from a step's number where to resume.
        return -(-count // sizes.num_micro_batches) * sizes.accumulation - skipped

    def _is_only_evaluated(self) -> bool:
        data, script = self._data, self._script
        is_main = data is script.main_data() and not data.is_evaluated_alone
        return not (is_main or data.is_trained)

    def set_epoch(self, epoch: int) -> None:
        self._data.epoch = epoch

    def without_first(self, count: int) -> Self:
        sizes = self._script.sizes(self._data)
        steps, rest = divmod(count, accumulation := sizes.accumulation)
        # An epoch's last step may be short.
        has_length = rest and not isinstance(self.original.dataset, IterableDataset)
        if has_length and count == sizes.turns(loaders.num_batches(self.original)):
            steps += 1
        elif rest:
            raise podrun.Error(
                f"{count} batches end in the middle of a step; skip a multiple of {accumulation}"
            )
        return replace(self, _first_step=self._first_step + steps)

    def __iter__(self) -> Iterator[Any]:
        if self._script.lost_step:
            raise podrun.Error(self._script.lost_step)
        if (turn := self._script.turn) and turn.is_done and turn.is_open:
            raise podrun.Error(
                "a loop over a prepared loader starts in the middle of a training step, whose "
                "turns follow the layout; start it only `if accelerator.sync_gradients`"
            )
        is_for_training = self._script.is_for_training(self._data) or (
            torch.is_grad_enabled() and _training_code.starts_training(cpython.loop_frame())
        )
        if self._first_step and not is_for_training:
            raise podrun.Error(
                "`skip_first_batches` in an evaluation would skip a number of samples that follows "
                "the layout; prepare a loader over a torch.utils.data.Subset of the remaining ones"
            )
        return self._train() if is_for_training else self._evaluate()

    def _reachable(self, loop: FrameType) -> Reachable:
        """Finds the script's own objects. That is slow, so call it only as a loop starts."""
        accelerator = self._script.accelerator
        models = nn.ModuleList(accelerator._models)
        return reachable_from(variables_of(loop), models, accelerator.device)

    def _delivered(self, micro_batch: MicroBatch, generators: UserGenerators) -> Any:
        accelerator, data = self._script.accelerator, micro_batch.data
        generators.seed(micro_batch.seed)
        _randomness.seed_all(micro_batch.seed)
        _randomness.seed_device(accelerator.device, micro_batch.seed)
        is_placed = self._is_placed
        return (
            send_to_device(data, accelerator.device, accelerator.non_blocking)
            if is_placed
            else data
        )

    def _train(self) -> Iterator[Any]:
        script, data, accelerator = self._script, self._data, self._script.accelerator
        # A script that resumes by its own means must go on with that epoch's order.
        script_epoch = _training_code.epoch_around(cpython.loop_frame())
        if not (script.step or data.epoch):
            data.epoch = script_epoch or 0
        first, loaded, data.loaded = self._first_step, data.loaded, None
        if loaded:
            first = _resume.first_step(loaded[0], first, script_epoch, loaded[1])
        data.place = data.place if first else None
        sizes, model, epoch = script.sizes(data), script.model, data.epoch
        source = data.source(sizes.num_micro_batches, is_training=True)
        if not data.is_trained:
            _schedulers.watch_unprepared(script)
            self._checkpoints.warn_unless_resumed()
            # A script may have restored its sampler itself.
            if (state := data.first_sampler_state) and state == loaders.sampler_state(data.loader):
                source.draw_epochs_before(epoch)
        script.training.rule_out_resizes()
        found = self._reachable(cpython.loop_frame()).generators
        carried = Carried(cpython.loop_frame(), self, sizes, accelerator.device)
        with script.training:
            for batch in source.read(epoch, first):
                self._checkpoints.stop_if_asked()
                done = batch._step + 1
                place = _resume.Place(done, done == source.steps(), script_epoch)
                on_sum = functools.partial(self._count_step, epoch, place)
                own = UserGenerators(found)
                step = TrainingStep(
                    model, batch, sizes.num_micro_batches, accelerator.scaler, on_sum, own
                )
                # Two turns show a script that takes every turn for a step, on any layout.
                least = 1 + (sizes.accumulation > 1 and not data.is_trained)
                turns = step.turns(least, sizes.turns, carried.body.is_counted)
                script.rates, script.has_whole_sums = None, False
                script.training_code, script.joined = carried.code, {*carried.body.derived}
                script.wholes = carried.body.wholes
                script.keeps_gathered = carried.body.keeps_gathered
                script.sets_trigger = carried.body.sets_trigger
                data.last_evaluated_alone_in = None
                with step.running(script.note_lost_step):
                    yield from self._batches_of(turns, carried, own)
                _check_stepped(script)
                self._save_after_death()
            model.check_weights()
            self._save_after_death()
        # A save in an epoch's last step has counted that epoch, which a resume then skips.
        data.epoch, data.place = epoch + (not first or first != source.steps()), None

    def _save_after_death(self) -> None:
        """The code below the loop may need all instances."""
        if _recovery.state.purpose == "save":
            self._checkpoints.stop_if_asked()

    def _batches_of(
        self, turns: list[TrainingTurn], carried: Carried, generators: UserGenerators
    ) -> Iterator[Any]:
        script, data, accelerator, counts = self._script, self._data, self._script.accelerator, None
        for turn in turns:
            script.turn, accelerator.sync_gradients = turn, turn.is_last
            watch = _every_turn.averages_checked(script.model.model, script.step)
            try:
                with (
                    watch if turn.is_first and not turn.is_last else nullcontext(),
                    carried.calls_checked(turn),
                    carried.following(turn),
                ):
                    yield self._delivered(turn.micro_batch, generators)
            finally:
                if script.turn is turn:
                    script.turn, accelerator.sync_gradients = None, True
            turn.check_done()
            carried.check_layout()
            if not (data.is_loop_checked or turn.is_accumulating or len(turns) == 1):
                data.is_loop_checked = counts is not None
                counts = _counters.check(cpython.loop_frame(), counts or {}, carried.body.of_data)

    def _count_step(self, epoch: int, place: _resume.Place) -> None:
        script, data = self._script, self._data
        data.epoch, data.place, data.is_trained = epoch + place.is_last, place, True
        data.was_in_training_mode |= script.is_in_training_mode
        script.step, script.has_stepped = script.step + 1, False
        script.training.after_step(script.step)

    def _evaluate(self) -> Iterator[Any]:
        script, device = self._script, self._script.accelerator.device
        patches.compile_static_shapes()
        reachable, has_collectives = self._reachable(loop := cpython.loop_frame()), None
        is_single = _evaluation_code.is_on_one_process(loop)
        is_of_training = bool(script.accelerator._optimizers)
        is_alone = is_single or _evaluation_code.needs_all_batches(loop, self, is_of_training)
        self._data.is_evaluated_alone |= is_alone and (
            self._is_only_evaluated() or not is_of_training
        )
        script.has_whole_sums = script.has_whole_sums if is_single else is_alone
        self._data.last_evaluated_alone_in = loop.f_code if is_alone else None
        if loop.f_code is script.training_code and not is_single:
            script.joined -= _training_code.assigned_by(loop)
        if is_alone or _evaluation_code.updates_with_gathered(loop):
            MetricMerger(reachable.metrics, reachable.modules.values()).keep_local()
        with script.training if script.step else nullcontext():
            for turn in self._own_turns() if is_single else self._common_turns(is_alone):
                # Without a gather in the loop, a dummy would only add to the script's own sums.
                if not turn.size and has_collectives is False:
                    continue
                calls = _native.num_calls()
                script.evaluated.append(turn)
                try:
                    own = UserGenerators(reachable.generators)
                    with _randomness.preserved([device]), own.preserved():
                        yield self._delivered(turn.micro_batch, own)
                finally:
                    script.evaluated.pop()
                has_collectives = has_collectives or _native.num_calls() > calls

    def _common_turns(self, is_alone: bool) -> Iterator[EvaluationTurn]:
        script, turns = self._script, all_turns if is_alone else evaluation_turns
        for batch in self._data.source(script.job.num_instances, False).read(0):
            yield from turns(
                batch, loaders.batch_size(self.original) or 0, script.accelerator.device
            )

    def _own_turns(self) -> Iterator[EvaluationTurn]:
        """The other instances take no part, and their generators must stay like this one's."""
        device = self._script.accelerator.device
        with _randomness.preserved([device]):
            _randomness.seed_all(self._data.seed)
            for index, data in enumerate(self.original):
                seed = _native.seed(self._data.seed, "sampling", (index,))
                yield EvaluationTurn(MicroBatch(index, seed, data), 1, False, device, is_alone=True)


def _check_stepped(script: Script) -> None:
    if not script.has_stepped:
        raise podrun.Error(
            "the loop goes on after a global batch, and no prepared optimizer has stepped on "
            "it; leave accumulation to `Accelerator(gradient_accumulation_steps=...)` and "
            "`with accelerator.accumulate(model)`"
        )
