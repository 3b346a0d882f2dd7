"""One call of `Trainer.fit`. To its loop, a batch is a whole step, and nothing is accumulated."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import podrun
from podrun import _phases, _recovery
from podrun._exact import loader as loaders
from podrun._exact.script_state import ScriptState, by_class
from podrun._exact.training import Training, check_outlasts_pod
from podrun._patches.lightning import Placeholder
from podrun._training import messages
from podrun._training.batch import Batch
from podrun.lightning import _progress
from podrun.lightning._context import Context
from podrun.lightning._early_saves import EarlySaves
from podrun.lightning._reloads import Reloads
from podrun.lightning._resume import Resume, script_state
from podrun.lightning._step import StepRunner

_KEY = "podrun"
# A replacement's `ModelCheckpoint` must save where and when the others' do.
_HANDED_OVER = (
    "dirpath",
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
)


class _Step(Placeholder):
    def __init__(self, batch: Batch) -> None:
        self.batch = batch


class Steps(loaders.LoopsOwn):
    """Stands in for the training's loader. It yields nothing until it knows where to start."""

    def __init__(self, loader: loaders.StockLoader) -> None:
        self.loader, self.original = loader, loader.original
        self.start: tuple[int, int] | None = None

    def length_for_loop(self) -> int:
        return len(self.loader)

    def steps(self) -> Iterator[_Step]:
        start, self.start = self.start, None
        return map(_Step, self.loader.read(*start)) if start else iter(())


class Fit:
    def __init__(self, context: Context) -> None:
        self._context, self._trainer = context, context.trainer
        self._training = Training(self._save_before_step)
        states = self._training.handed_over or ()
        for callback, state in zip(self._trainer.checkpoint_callbacks, states, strict=False):
            vars(callback).update(state)
        self.checkpoint = self._training.newest_checkpoint
        self.accumulation: int = self._trainer.accumulate_grad_batches
        self.steps: Steps | None = None
        self._saved: dict[str, Any] = {}
        """podrun's part of the checkpoint, until the training has started."""
        self._place: dict[str, bool] = {}
        """Where in the loop that was saved, until the first epoch's steps start."""
        self._script: ScriptState | None = None
        self._resume: Resume | None = None
        self._reloads = Reloads(self._trainer)
        self._runner, self._early_saves = StepRunner(context), EarlySaves(self._trainer)
        self._undo = ExitStack()
        if self.checkpoint:
            messages.note(f"the training goes on from {self.checkpoint}")

    def __enter__(self) -> Self:
        trainer, fit = self._trainer, self._trainer.fit_loop
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (fit, "run", self._run),
            (trainer, "_run_sanity_check", self._check_sanity),
            *(
                (loop, "setup_data", functools.partial(self._set_up_data, name))
                for name, loop in self._reloads.loops.items()
            ),
            (fit, "on_run_start", self._begin),
            (fit.epoch_loop, "on_run_start", self._begin_epoch),
            (fit.epoch_loop.automatic_optimization, "_make_closure", self._runner.closure),
            (fit.epoch_loop, "on_advance_end", self._after_step),
            (fit, "on_advance_end", self._after_epoch),
            (trainer.strategy, "save_checkpoint", self._save),
            (trainer.strategy, "remove_checkpoint", self._early_saves.remove),
        ]
        values: dict[str, Any] = {"accumulate_grad_batches": 1}
        for name in ("limit_train_batches", "val_check_interval"):
            if type(count := getattr(trainer, name)) is int and not trainer.fast_dev_run:
                values[name] = self._in_steps(name, count)
        with self._undo as undo:
            undo.enter_context(self._training)
            undo.enter_context(patch.multiple(trainer, **values))
            for owner, name, wrapper in wrappers:
                around = functools.partial(wrapper, getattr(owner, name))
                undo.enter_context(patch.object(owner, name, around))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._undo.__exit__(*error)

    def _in_steps(self, name: str, count: int) -> int:
        if count % self.accumulation:
            raise podrun.Error(
                f"{name}={count} falls in the middle of a step, which no number of instances may "
                f"change; give a multiple of accumulate_grad_batches, {self.accumulation}"
            )
        return count // self.accumulation

    def loader(self, loader: Any) -> Steps:
        saved = self._saved
        request, size = self._context.request, loaders.batch_size(loader)
        sizes = request.settle(size, self.accumulation, saved.get("global_batch_size"))
        seed = saved.get("seed") if self.steps is None else self.steps.loader.seed
        seed = loaders.seed_of_script() if seed is None else seed
        self.steps = Steps(loaders.StockLoader(loader, sizes.num_micro_batches, seed))
        return self.steps

    def _run(self, original: Callable[[], None]) -> None:
        trainer, loop, is_open = self._trainer, self._trainer.fit_loop, False
        if saved := self._saved if self._script else {}:
            self._place = saved["place"]
            is_open = _progress.settle(trainer, saved["place"])
            # A user may resume a training that has stopped early, to train it further.
            if self.checkpoint or saved["is_interrupted"]:
                trainer.should_stop = saved["should_stop"]
        original()
        # With no step left, the script must still get its hooks, its state and its metrics.
        if saved and self._resume is None:
            loop.reset()
            loop.on_run_start()
            if is_open:
                loop.on_advance_start()
                loop.advance()
                loop.on_advance_end()
            loop.on_run_end()

    def _set_up_data(self, name: str, original: Callable[[], None]) -> None:
        loaded = self._trainer._checkpoint_connector._loaded_checkpoint.get(_KEY, {})
        self._saved = self._saved or loaded
        self._reloads.set_up(name, original, self._saved)

    def _new_script_state(self) -> ScriptState:
        return script_state(self._trainer, lambda: getattr(self.steps, "loader", None))

    def _check_sanity(self, original: Callable[[], None]) -> None:
        """A resume leaves it out, so what it changes belongs into the checkpoints."""
        if self.steps is None:
            return original()
        self._script = self._new_script_state()
        if not self._saved:
            original()
        elif self._trainer.enable_validation and self._trainer.num_sanity_val_steps:
            self._reloads.make_first_for_validation()

    def _begin(self, original: Callable[[], None]) -> None:
        # The `Tuner` trains before the sanity check.
        self._script = self._script or self._new_script_state()
        self._resume = Resume(self._trainer, self._saved, self._script)
        self._script.note_numbers()
        original()
        self._saved, self._reloads.script = {}, self._script
        self._resume.begin(self._reloads)
        self._training.resume_at(self._trainer.global_step)

    def _begin_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        for callback in trainer.checkpoint_callbacks:
            check_outlasts_pod(getattr(callback, "dirpath", None))
        if len(trainer.fit_loop._combined_loader.flattened) != 1:
            raise podrun.Error(
                "podrun cannot share out several training loaders at once; give one, over a data "
                "set that joins their samples, such as torch.utils.data.StackDataset"
            )
        assert self._resume
        self._resume.begin_epoch()
        self.steps = trainer.fit_loop._combined_loader.flattened[0]
        assert self.steps is not None
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self.steps.start = trainer.current_epoch, done
        original(fetcher)
        if self.steps.start:
            iter(fetcher)
            fetcher.fetched += done
        self._context.model().find_metrics()
        self._context.model().follow_data(self.steps.original)
        self._runner.begin_epoch()
        if place := self._place:
            self._place = {}
            _progress.go_on(trainer, fetcher, place["lacks_validation"])

    def begin_step(self, step: _Step) -> Any:
        self._early_saves.clear()
        # The loggers go by this count, in which a resume may have the last step twice.
        self._trainer.fit_loop.epoch_loop._batches_that_stepped = self._trainer.global_step
        self._training.begin_step()
        return self._runner.begin(step.batch, step)

    def _after_step(self, original: Callable[[Any], None], fetcher: Any) -> None:
        trainer = self._trainer
        assert self._resume
        self._resume.script.model.note_modes()
        self._resume.script.model.hooks.check()
        self._training.compare(by_class(trainer.callbacks), trainer.lightning_module)
        wishes = [trainer.should_stop]
        (trainer.should_stop,) = self._training.after_step(trainer.global_step, wishes)
        validated = _progress.num_validated(trainer)
        original(fetcher)
        if validated != _progress.num_validated(trainer):
            self._resume.script.follow_first_instance()
        # A resume would leave out what is due at the end of this epoch.
        if not trainer.fit_loop.epoch_loop.done:
            self._early_saves.write_again()
            self._stop_if_asked()

    def _after_epoch(self, original: Callable[[], None]) -> None:
        original()
        assert self._resume
        self._resume.script.follow_first_instance()
        self._early_saves.write_again()
        self._stop_if_asked(self._trainer.fit_loop.done)

    def _stop_if_asked(self, is_over: bool = False) -> None:
        if is_over:
            self._context.model().check_weights()
        callbacks = map(vars, self._trainer.checkpoint_callbacks)
        states = [{key: one[key] for key in _HANDED_OVER if key in one} for one in callbacks]
        self._training.between_steps(self._save_last, is_over, states)

    def _save_last(self) -> str:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        path = os.path.join(folder, "last.ckpt")
        # A callback must take the file for its own, or it goes on in `last-v1.ckpt`.
        for one in trainer.checkpoint_callbacks:
            if getattr(one, "save_last", None) and one.dirpath == folder:
                path = one.last_model_path if one.last_model_path.startswith(folder) else path
                one.last_model_path = path
        # A link leads to the best checkpoint, which must stay.
        if trainer.is_global_zero and os.path.islink(path):
            os.remove(path)
        trainer.save_checkpoint(path)
        if trainer.is_global_zero and self._training.must_stop:
            print(f"podrun: the step is saved for `fit(ckpt_path={path!r})`", file=sys.stderr)
        return path

    def _save_before_step(self) -> None:
        """Takes back what the loop has counted of the open step."""
        epochs = self._trainer.fit_loop.epoch_loop
        steps = epochs.automatic_optimization.optim_progress.optimizer.step
        for progress in (epochs.batch_progress, steps):
            for counts in (progress.current, progress.total):
                vars(counts).update(dict.fromkeys(vars(counts), counts.completed))
        epochs.batch_progress.is_last_batch = False
        self._stop_if_asked()

    @_phases.saving()
    def _save(
        self, original: Callable[..., None], checkpoint: dict[str, Any], path: Any, **options: Any
    ) -> None:
        is_whole = "optimizer_states" in checkpoint and self.steps is not None
        if self.steps is not None and is_whole:
            checkpoint[_KEY] = {
                "global_batch_size": self._context.sizes.global_batch,
                "seed": self.steps.loader.seed,
                "loaders": self._reloads.made,
                "place": _progress.place_of(self._trainer),
                "should_stop": bool(self._trainer.should_stop),
                "is_interrupted": self._training.must_stop,
                "metrics": dict(self._trainer._logger_connector._callback_metrics),
                **(self._resume.state() if self._resume else {}),
            }
            if self._runner.batch is not None:
                self._early_saves.note(path)

        def save() -> None:
            original(checkpoint, path, **options)
            self._trainer.strategy.barrier()

        # Another instance writes it, if the first has died.
        _recovery.repeat(save)
        if is_whole:
            self._training.note_checkpoint(path)
