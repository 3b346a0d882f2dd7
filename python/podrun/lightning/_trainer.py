"""Makes a Lightning `Trainer` exact, by a strategy and by attributes of its own loops."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import podrun
from podrun import _native, _recovery
from podrun._exact import loader as loaders
from podrun._exact import second_sums, training
from podrun._exact.sizes import Request, Sizes
from podrun._patches import lightning as patches
from podrun._patches import wrap
from podrun.lightning import _evaluation, _log_folders, _strategy
from podrun.lightning._context import Context
from podrun.lightning._fit import Fit
from podrun.torch import _kernels

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_WITHOUT_TRAINING = 64


def construct(
    trainer: Any, original: Callable[..., None], global_batch: int | None = None, /, **options: Any
) -> None:
    if hasattr(options.get("strategy"), "podrun"):
        # This is `podrun.lightning.Trainer` under `--exact`.
        return original(trainer, **options)
    training.join()
    request, package = Request(global_batch), patches.package_of(trainer)
    original(trainer, **_strategy.replace(package, options))
    patches.require(trainer)
    patches.install(package)
    # Lightning has just set these as its options say, or turned them off.
    _kernels.make_deterministic()
    training.take_hold()
    trainer.strategy.podrun = Adapter(trainer, request)


class Adapter:
    def __init__(self, trainer: Any, request: Request) -> None:
        self.trainer, self.request = trainer, request
        self.fit: Fit | None = None
        self._context = Context(trainer, request)
        _log_folders.keep_best(trainer)
        # The script may use its logger before it calls `fit`.
        if _native.saved_path(0) or _recovery.state.purpose == "join":
            _log_folders.keep_rows(trainer)
        wrap(trainer, "_run", self._run)
        trainer._run = second_sums.refused(lambda: self._context.has_joined)(trainer._run)
        wrap(trainer.strategy, "setup_optimizers", self._set_up_optimizers)
        # Lightning's own handler would end each instance at another step.
        trainer._signal_connector.register_signal_handlers = lambda: None
        loops = trainer.validate_loop, trainer.test_loop, trainer.predict_loop
        for loop in (trainer.fit_loop.epoch_loop.val_loop, *loops):
            _evaluation.Loop(self._context, loop)

    def _run(
        self, original: Callable[..., Any], module: Any, ckpt_path: Any = None, **options: Any
    ) -> Any:
        for name in _STEPS:
            if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
                raise podrun.Error(
                    f"{name} takes a dataloader_iter, and so picks its batches itself, which "
                    "podrun cannot make exact; let it take a batch"
                )
        if self.trainer.state.fn != "fit":
            return original(module, ckpt_path=ckpt_path, **options)
        if not module.automatic_optimization:
            raise podrun.Error(
                "with automatic_optimization off, the optimizer steps inside a micro-batch, which "
                "podrun cannot make exact; turn it on, or use podrun.torch's Replicas"
            )
        if ckpt_path:
            _log_folders.keep_rows(self.trainer)
        with Fit(self._context) as fit:
            self.fit = fit
            try:
                if fit.checkpoint and "weights_only" in options:
                    # This job wrote the file, and its hyperparameters may be any objects.
                    options["weights_only"] = False
                return original(module, ckpt_path=fit.checkpoint or ckpt_path, **options)
            finally:
                self.fit = None

    def _set_up_optimizers(self, original: Callable[[Any], None], trainer: Any) -> None:
        """`configure_optimizers` may ask for the sizes, or copy the weights."""
        self._context.model()
        trainer.fit_loop.setup_data()
        original(trainer)

    def loader(self, loader: object) -> object:
        if isinstance(loader, _evaluation.Turns):
            loader = loader.original
        usable = loaders.check_usable(loader, "Lightning's Trainer")
        if self.fit and self.trainer.training:
            return self.fit.loader(usable)
        return _evaluation.Turns(usable, self._batches_between_shares)

    def _batches_between_shares(self) -> int:
        """It must not follow the layout, since random draws are keyed by it."""
        return self.request.sizes.num_micro_batches if self.request.sizes else _WITHOUT_TRAINING

    def processes(self, real: int, caller: FrameType) -> int:
        def guess() -> Sizes | None:
            own = self.fit.accumulation if self.fit else self.trainer.accumulate_grad_batches
            return self.request.sizes_for(None, own)

        # A function that gathers gets the values of one process, and may divide by this number.
        names = {*caller.f_code.co_names}
        if names & {"all_gather", "reduce"} and "global_rank" not in names:
            return 1
        return self.request.processes(real, caller, guess)
