"""One call of `Trainer.train`: where it resumes, what its checkpoints keep, and when it stops."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any, Self
from unittest.mock import patch

import torch
import transformers
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState, TrainerControl

import podrun
from podrun import _exchange, _native, _phases, _recovery
from podrun._exact.held import Settings
from podrun._exact.loader import LoopsOwn, StockLoader
from podrun._exact.script_state import SETTINGS, ScriptState, by_class, of_data
from podrun._exact.training import Training, check_outlasts_pod
from podrun._patches.accelerate import as_member, one_process
from podrun._training import messages
from podrun._training.batch import Batch
from podrun._training.consistency import any_true
from podrun.transformers import _weights as weights
from podrun.transformers._context import Context

# Transformers keeps this entry of `stateful_callbacks`, and needs nothing of podrun to read it.
_KEY = "podrun"
_STATE_FILE = "trainer_state.json"
_SCRIPT_FILE = "podrun_state.pt"
_WISHES = ("training_stop", "epoch_stop", "save", "evaluate", "log")


class Steps(LoopsOwn):
    """Stands in for the trainer's loader. It yields a `Batch` for each step."""

    def __init__(self, loader: StockLoader, context: Context) -> None:
        self.loader, self.original, self._context = loader, loader.original, context
        self._accumulation = context.sizes().accumulation
        self._epoch = self._first_epoch = self._first_step = 0
        self.next = 0, 0
        """The epoch and the step that a resume starts at."""

    def length_for_loop(self) -> int:
        return len(self.loader) * self._accumulation

    def resume_at(self, first_epoch: int, first_step: int) -> None:
        """The trainer counts a stream's epochs anew, from `first_epoch`."""
        self._first_epoch, self._first_step = first_epoch, first_step

    def without_first(self, count: int) -> Self:
        """`resume_at` has done that, and also knows of a stream's epochs."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._epoch = self._first_epoch + epoch

    def steps(self) -> Iterator[Batch]:
        first, self._first_step = self._first_step, 0
        for batch in self.loader.read(self._epoch, first):
            self.next = batch._epoch, batch._step + 1
            yield batch

    def for_script(self, caller: FrameType) -> Any:
        loader = self._context.for_script(self.original, caller)
        loader.set_epoch(self._epoch)
        return loader

    def is_at_end(self) -> bool:
        return self.next[1] == self.loader.steps()


class Run(TrainerCallback):
    def __init__(self, trainer: Any, given: Any, at_end: Callable[[], None]) -> None:
        self._trainer, self._job, self._at_end = trainer, _native.members(), at_end
        # Without checkpoints the result still goes there, and a refusal at the end would lose it.
        if trainer.args.save_strategy != "no" or not trainer.args.push_to_hub:
            check_outlasts_pod(trainer.args.output_dir)
        self._training = Training(self._save_before_step)
        self.begin_step = self._training.begin_step
        self._arguments: tuple[Any, Any] = None, None
        """The model and the trial of the last step."""
        self.checkpoint = _exchange.broadcast(self._job, self._choose(given))
        state = _state_of(self.checkpoint) if self.checkpoint else None
        self._callbacks: dict[str, Any] = (state or {}).get("stateful_callbacks") or {}
        self._saved: dict[str, Any] = self._callbacks.get(_KEY, {})
        self.global_batch: int | None = self._saved.get("global_batch_size")
        self.steps: Steps | None = None
        self._saved_step: int | None = None
        self._awaits_epoch_end = self._is_save_waiting = False
        self._loss: Any = 0
        self._script: ScriptState | None = None
        self._undo = ExitStack()

    def _choose(self, given: Any) -> Any:
        """The trainer would take a checkpoint that a kill has left unfinished."""
        if self._job.instance:
            return None
        if newest := self._training.newest_checkpoint:
            # A kill may have come between a later save, which removed this one, and its report.
            whole = [one for one in _whole(Path(newest).parent) if _step(one) >= _step(newest)]
            if not whole:
                raise podrun.CheckpointError(
                    f"{newest} was saved before the restart, and is gone; keep output_dir on a "
                    "file system that all hosts share"
                )
            messages.note(f"the training goes on from {whole[0]}")
            return whole[0]
        if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and not given:
            messages.note(
                "the training starts from step 0, since it had no checkpoint to resume; for one, "
                "set save_steps, and leave save_only_model off"
            )
        whole = _whole(Path(self._trainer.args.output_dir)) if given is True else []
        return whole[-1] if whole else given

    def __enter__(self) -> Self:
        trainer, undo = self._trainer, self._undo
        undo.enter_context(self._training)
        trainer.add_callback(self)
        undo.callback(trainer.remove_callback, self)
        wrappers: dict[str, Callable[..., Any]] = {
            "_maybe_log_save_evaluate": self._after_step,
            "_evaluate": self._evaluate,
            "_save_checkpoint": self._save,
            "_save_rng_state": self._save_generators,
            "_load_rng_state": self._load_generators,
            "_load_from_checkpoint": functools.partial(weights.load, trainer),
            "_issue_warnings_after_load": functools.partial(weights.check_loaded, trainer),
        }
        for name, wrapper in wrappers.items():
            around = functools.partial(wrapper, getattr(trainer, name))
            undo.enter_context(patch.object(trainer, name, around))
        handler = trainer.callback_handler
        events = {"on_train_begin": self._begin, "on_epoch_begin": self._begin_epoch}
        for name, wrapper in (events | {"on_step_end": self._end_step}).items():
            around = functools.partial(wrapper, getattr(handler, name))
            undo.enter_context(patch.object(handler, name, around))
        return self

    def _begin(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        steps = self.steps
        assert steps is not None
        self._script = ScriptState(self._trainer.model, self._script_objects, lambda: steps.loader)
        control = original(*arguments, **options)
        self._script.begin()
        self._restore_script()
        return control

    def _script_objects(self) -> dict[str, object]:
        """A callback that has a state for Transformers takes care of itself."""
        callbacks = self._trainer.callback_handler.callbacks
        own = (one for one in callbacks if not isinstance(one, Run | ExportableState))
        assert self.steps is not None
        data = of_data(self.steps.original, held_out=self._trainer.eval_dataset)
        arguments = vars(self._trainer.args)
        numbers = (key for key, one in arguments.items() if type(one) in (int, float, bool))
        settings = Settings(arguments, (key for key in numbers if not key.startswith("_")))
        return {"trainer": self._trainer, f"{SETTINGS}args": settings} | by_class(own) | data

    def _restore_script(self) -> None:
        assert self._script
        if self._saved.get("has_script_state"):
            path = Path(self.checkpoint, _SCRIPT_FILE)
            self._script.restore(torch.load(path, weights_only=True, mmap=True))

    def _begin_epoch(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """After a resume, the callbacks may begin an epoch for the second time."""
        if not self._saved.pop("is_in_epoch", False):
            return original(*arguments, **options)
        groups = [(one, dict(one)) for one in self._trainer.optimizer.param_groups]
        control = original(*arguments, **options)
        for group, before in groups:
            group.update(before)
        self._restore_script()
        return control

    def _end_step(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """After a resume, the trainer would count a stream's epochs from 0 again."""
        assert self.steps is not None
        assert self._script
        self._script.model.hooks.check()
        if self.steps.loader.steps() is None:
            state, (epoch, step) = self._trainer.state, self.steps.next
            state.epoch = epoch + step / state.max_steps
        return original(*arguments, **options)

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self.steps is not None
        self._training.resume_at(state.global_step)
        if not self.checkpoint:
            return
        length = self.steps.loader.steps()
        if not args.ignore_data_skip:
            in_stream = self._saved.get("next", (0, state.global_step))
            self.steps.resume_at(
                *(in_stream if length is None else (0, state.global_step % length))
            )
        if not self._saved:
            return
        self._trainer._tr_loss += self._saved["loss_since_log"]
        # The trainer's last result would be the mean over the steps since the resume only.
        if "logged_loss" in self._saved and hasattr(self._trainer, "_initial_global_step"):
            self._trainer._total_loss_scalar = self._saved["logged_loss"]
            self._trainer._initial_global_step = self._saved["first_step"]
        else:
            self._trainer._total_loss_scalar -= self._saved["loss_since_log"]
        self._trainer._globalstep_last_logged = self._saved["last_logged"]
        if hasattr(self._trainer, "_total_train_tokens"):
            self._trainer._total_train_tokens = self._saved["num_tokens"]
        # The trainer restores these only on request, and early stopping would count anew.
        for callback in self._trainer.callback_handler.callbacks:
            saved = self._callbacks.get(type(callback).__name__)
            if isinstance(callback, ExportableState) and isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def is_over(self) -> bool:
        """From the checkpoint of a finished run, the trainer would make one more step."""
        state, saved = self._trainer.state, self._saved
        has_stopped_early = saved.get("has_stopped") and saved["max_steps"] == state.max_steps
        if state.global_step >= state.max_steps or has_stopped_early:
            self._trainer.control.should_training_stop = True
        return bool(self._trainer.control.should_training_stop)

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        """A callback that goes by the clock, or runs on one instance, must decide for all."""
        own = (one for one in self._trainer.callback_handler.callbacks if one is not self)
        self._training.compare(by_class(own), self._trainer.model)
        names = [f"should_{one}" for one in _WISHES]
        agreed = self._training.after_step(state.global_step, [vars(control)[one] for one in names])
        vars(control).update(zip(names, agreed, strict=True))
        assert self.steps is not None
        # A resume would leave out what is due at the end of this epoch, so a save waits for that.
        self._awaits_epoch_end = self.steps.is_at_end()
        if self._awaits_epoch_end:
            self._is_save_waiting, control.should_save = control.should_save, False

    def on_epoch_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        control.should_save |= self._is_save_waiting
        self._awaits_epoch_end = self._is_save_waiting = False

    def _evaluate(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # That is `eval_on_start`. After a resume, it would use up early stopping's patience.
        if self._saved and options.get("skip_scheduler"):
            return None
        metrics, control = original(*arguments, **options), self._trainer.control
        control.should_training_stop = any_true(self._job, control.should_training_stop)
        return metrics

    def _after_step(
        self,
        original: Callable[..., None],
        loss: Any,
        norm: Any,
        model: Any,
        trial: Any,
        *arguments: Any,
        **options: Any,
    ) -> None:
        self._loss, self._arguments = loss.double(), (model, trial)
        is_evaluated = self._trainer.control.should_evaluate
        # The trainer would gather the instances' equal losses.
        with patch.object(transformers.trainer, "nested_gather", lambda own, *_: own, create=True):
            original(self._loss, norm, model, trial, *arguments, **options)
        loss.copy_(self._loss)
        if not self._awaits_epoch_end:
            assert self.steps is not None
            if self._script and (is_evaluated or self.steps.is_at_end()):
                self._script.follow_first_instance()
            if is_over := self._trainer.control.should_training_stop:
                self._at_end()
            self._training.between_steps(self._save_whole, is_over)

    def _save_before_step(self) -> None:
        assert self.steps is not None
        self.steps.next = self.steps.next[0], self.steps.next[1] - 1
        self._training.between_steps(self._save_whole, False)

    def _save_whole(self) -> str:
        trainer = self._trainer
        if self._saved_step != trainer.state.global_step:
            with patch.object(trainer.args, "save_only_model", False):
                trainer._save_checkpoint(*self._arguments)
            trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        return str(self._folder(self._arguments[1]))

    def _folder(self, trial: Any) -> Path:
        trainer = self._trainer
        return Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")

    def _save(self, original: Callable[..., None], model: Any, trial: Any) -> None:
        trainer, state = self._trainer, self._trainer.state
        assert self.steps is not None
        assert self._script
        of_script = {} if trainer.args.save_only_model else self._script.saved()
        state.stateful_callbacks[_KEY] = {
            "has_script_state": bool(of_script),
            "is_in_epoch": not self.steps.is_at_end(),
            "global_batch_size": self.global_batch,
            "next": self.steps.next,
            "loss_since_log": float(self._loss),
            "logged_loss": trainer._total_loss_scalar,
            "first_step": getattr(trainer, "_initial_global_step", 0),
            "last_logged": trainer._globalstep_last_logged,
            "num_tokens": getattr(trainer, "_total_train_tokens", 0),
            "has_stopped": trainer.control.should_training_stop,
            "max_steps": state.max_steps,
        }
        folder = self._folder(trial)

        def save() -> None:
            # A barrier of PyTorch's would rule out a restart in place.
            own_barrier = patch("torch.distributed.barrier", self._job.barrier)
            with as_member(), own_barrier, weights.under_own_names(trainer.model):
                if trainer.args.should_save:
                    # This file comes last, and so marks a whole checkpoint.
                    (folder / _STATE_FILE).unlink(missing_ok=True)
                    if of_script:
                        folder.mkdir(parents=True, exist_ok=True)
                        torch.save(of_script, folder / _SCRIPT_FILE)
                original(model, trial)
            self._job.barrier()

        with _phases.saving():
            _recovery.repeat(save)
        if not trainer.args.save_only_model:
            self._saved_step = state.global_step
            self._training.note_checkpoint(folder)

    def _load_generators(self, original: Callable[[Any], None], checkpoint: Any) -> None:
        """The script's state has them. The trainer would undo the draws at an epoch's start."""
        if not self._saved.get("has_script_state"):
            original(checkpoint)

    def _save_generators(self, original: Callable[[str], None], folder: str) -> None:
        """No micro-batch changes their state, so one file serves any number of instances."""
        if self._trainer.args.should_save:
            with one_process():
                original(folder)


def _state_of(checkpoint: str | os.PathLike[str]) -> dict[str, Any] | None:
    try:
        state: dict[str, Any] = json.loads(Path(checkpoint, _STATE_FILE).read_bytes())
    except (OSError, ValueError):
        return None
    return state


def _step(checkpoint: str) -> int:
    return int(checkpoint.rpartition("-")[2])


def _whole(directory: Path) -> list[str]:
    """Returns the whole checkpoints in `directory`, by their steps."""
    found = (one for one in directory.glob("checkpoint-*") if one.name[11:].isdecimal())
    return sorted((str(one) for one in found if _state_of(one)), key=_step)
