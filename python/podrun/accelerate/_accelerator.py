"""Makes an `Accelerator` exact, by attributes of the instance. The loop stays the script's."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

import podrun
from podrun._exact import loader as loaders
from podrun._exact import training
from podrun._exact.model import shard_to
from podrun._patches import accelerate as patches
from podrun._patches import wrap
from podrun.accelerate import _collectives, _every_turn, _schedulers
from podrun.accelerate._checkpoints import Checkpoints
from podrun.accelerate._loader import PreparedLoader
from podrun.accelerate._script import Script
from podrun.torch import _model_sync


def construct(
    accelerator: Any, original: Callable[..., None], *arguments: Any, **options: Any
) -> None:
    original(accelerator, *arguments, **options)
    # Transformers' `Trainer` has its own adapter.
    if not sys._getframe(2).f_globals["__name__"].startswith("transformers."):
        adapt(accelerator)


def adapt(accelerator: Any, global_batch: int | None = None) -> None:
    """Under `--exact`, a class that the script has named comes here twice."""
    if "podrun" not in vars(accelerator):
        patches.require(accelerator)
        training.take_hold()
        accelerator.podrun = script = Script(accelerator)
        _collectives.install(script)
        wrappers: dict[str, Callable[..., Any]] = {
            "prepare_model": _prepare_model,
            "prepare_data_loader": functools.partial(_prepare_loader, Checkpoints(script)),
            "prepare_optimizer": _prepare_optimizer,
            "prepare_scheduler": _schedulers.prepare,
            "backward": _backward,
            "_do_sync": _on_accumulate,
        }
        for name, wrapper in wrappers.items():
            wrap(accelerator, name, functools.partial(wrapper, script))
    accelerator.podrun.request.ask_for(global_batch)


def _prepare_model(
    script: Script, original: Callable[..., Any], model: Any, *given: Any, **options: Any
) -> Any:
    shard_to(model, script.accelerator.device)
    with patches.one_process():
        prepared = original(model, *given, **options)
    # As under DDP, all instances have the first one's weights from here on.
    _model_sync.broadcast(script.job, [*prepared.parameters(), *prepared.buffers()])
    return prepared


def _prepare_loader(
    checkpoints: Checkpoints,
    script: Script,
    _: object,
    data_loader: Any,
    device_placement: bool | None = None,
    slice_fn_for_dispatch: Any = None,
) -> PreparedLoader:
    """Each instance loads its own batches, so none is dispatched or sliced."""
    if isinstance(data_loader, PreparedLoader):
        return data_loader
    is_placed = (
        script.accelerator.device_placement if device_placement is None else device_placement
    )
    data = script.add(loaders.check_usable(data_loader, "the script"))
    return PreparedLoader(script, data, checkpoints, is_placed)


def _prepare_optimizer(
    script: Script, original: Callable[..., Any], optimizer: Any, **options: Any
) -> Any:
    def step(inner: Callable[..., Any], *given: Any, **named: Any) -> Any:
        script.has_stepped |= script.accelerator.sync_gradients
        return inner(*given, **named)

    if (prepared := original(optimizer, **options)) is not optimizer:
        wrap(prepared, "step", step)
    return prepared


def _backward(script: Script, original: Callable[..., None], loss: Tensor, **options: Any) -> None:
    if script.turn and script.turn.is_done:
        raise podrun.Error(
            "`accelerator.backward` is called a second time for one batch; add the losses up, or "
            "for models that step in turn, as in a GAN, give each a podrun.torch.Replicas"
        )
    if script.turn is None:
        raise podrun.Error(
            "`accelerator.backward` is called where podrun has no open micro-batch; call it "
            "once for each batch, in a loop straight over the prepared training loader, and "
            "with `model.train()` above that loop"
        )
    script.rates = _every_turn.check_rates(script.accelerator._optimizers, script.rates)
    (turn := script.turn).is_done = True
    with patches.undivided():
        turn.mean_loss = turn.backward(loss, functools.partial(original, loss, **options))
    turn.loss = loss if turn.is_last else None
    while turn.after_sum:
        turn.after_sum.pop(0)()


def _on_accumulate(script: Script, _: object) -> None:
    """The loader has set `sync_gradients` already."""
    if script.turn:
        script.turn.is_accumulating = True
