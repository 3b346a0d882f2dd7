"""Makes a `Trainer` exact, by attributes of the instance, which come before any subclass's methods.

Its loop stays. For each step it gets one `Batch`, in the last of the script's own turns of
accumulation, and `training_step` then runs once for each of this instance's micro-batches.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import podrun
from podrun import _native, _recovery
from podrun._exact import loader as loaders
from podrun._exact import second_sums, training
from podrun._exact.model import ExactStep, shard_to
from podrun._exact.sizes import Request
from podrun._exact.statements import read_names
from podrun._patches import accelerate as accelerate_patches
from podrun._patches import transformers as patches
from podrun._patches import wrap
from podrun._patches.accelerate import one_process
from podrun._training.batch import Batch, MicroBatch
from podrun.torch._reachable import parts_of
from podrun.torch._sharding.tensor import with_whole_state
from podrun.transformers import _evaluation
from podrun.transformers._context import Context
from podrun.transformers._run import Run, Steps


def construct(trainer: Any, original: Callable[..., None], *arguments: Any, **options: Any) -> None:
    podrun.torch.init()
    if hasattr(trainer, "_move_model_to_device"):
        wrap(trainer, "_move_model_to_device", _move_model)
    if hasattr(trainer, "_precompute_ref_logps"):
        # Accelerate would fill up TRL's last batches by the layout, which changes their padding.
        trainer._precompute_ref_logps = one_process(is_first=True)(trainer._precompute_ref_logps)
    original(trainer, *arguments, **options)
    adapt(trainer)


def _move_model(original: Callable[..., None], model: Any, device: torch.device) -> None:
    shard_to(model, device)
    original(model, device)


def adapt(trainer: Any, global_batch: int | None = None) -> None:
    """Under `--exact`, a class that the script has named comes here twice."""
    request = patches.request_of(trainer.args)
    request.ask_for(global_batch)
    request.sizes_for(*patches.script_sizes(trainer.args))
    if "training_step" not in vars(trainer):
        Adapter(trainer, request)


def _check(trainer: Any) -> None:
    args = trainer.args
    patches.require(trainer)
    accelerate_patches.require(trainer.accelerator)
    reasons = {
        "auto_find_batch_size makes the batch follow the memory": args.auto_find_batch_size,
        "enable_jit_checkpoint saves in mid-step": getattr(args, "enable_jit_checkpoint", False),
        "FSDP splits the model by the layout": args.fsdp,
    }
    for reason in (reason for reason, is_on in reasons.items() if is_on):
        raise podrun.Error(f"{reason}, so podrun cannot make it exact; turn it off")


class Adapter(Context):
    def __init__(self, trainer: Any, request: Request) -> None:
        _check(trainer)
        training.take_hold()
        super().__init__(trainer, request)
        # With one instance for several GPUs, the trainer would take `DataParallel`.
        trainer.args._n_gpu = min(trainer.args.n_gpu, 1)
        trainer._train_batch_size = trainer.args.train_batch_size
        self.run: Run | None = None
        self._num_micro_batches = 0.0
        wrap(trainer, "train", self._train)
        wrap(trainer, "get_train_dataloader", self._train_loader)
        wrap(trainer, "get_batch_samples", self._batch_samples)
        wrap(trainer, "training_step", self._step)
        wrap(trainer, "evaluation_loop", functools.partial(_evaluation.run, self))
        for name in ("train", "evaluation_loop"):
            wrap(trainer, name, self._without_second_sums)
        trainer.save_model = with_whole_state(trainer.save_model)
        # The last would otherwise bring the optimizer's whole state to the GPU.
        alone = ("_prepare_for_training", "store_flos", "_load_rng_state")
        for name in (*alone, "_load_optimizer_and_scheduler"):
            setattr(trainer, name, one_process()(getattr(trainer, name)))
        for name in ("floating_point_ops", "_track_num_input_tokens"):
            wrap(trainer, name, _only_for_micro_batches)

    def _without_second_sums(self, original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        with second_sums.refused(lambda: self.model.has_joined):
            return original(*given, **named)

    def _train(
        self,
        original: Callable[..., Any],
        resume_from_checkpoint: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        with Run(self.trainer, resume_from_checkpoint, lambda: self.model.check_weights()) as run:
            self.run = run
            try:
                self.request.settle(*patches.script_sizes(self.trainer.args), run.global_batch)
                run.global_batch = self.sizes().global_batch
                return original(run.checkpoint, *arguments, **options)
            finally:
                self.run = None

    def _train_loader(self, original: Callable[[], Any]) -> Any:
        """Outside `train`, a script gets the loader that one process would."""
        with self.as_one_process(is_first=True):
            prepared = original()
        if self.run is None or self.run.steps is not None:
            return prepared
        loader, sizes = self.unprepared(prepared), self.sizes()
        if loader.batch_size not in (None, sizes.micro_batch):
            raise podrun.Error(
                f"the trainer's loader has batches of {loader.batch_size}, and "
                f"per_device_train_batch_size is {sizes.micro_batch}; make them equal, since the "
                "global batch follows from that"
            )
        whole = loaders.StockLoader(loader, sizes.num_micro_batches, self.seed)
        self.run.steps = Steps(whole, self)
        self.model.find_metrics()
        self.model.follow_data(loader)
        return self.run.steps

    def _batch_samples(
        self, original: Callable[..., Any], batches: Iterator[Any], count: int, device: Any
    ) -> tuple[list[Any], Any]:
        assert self.run
        if self.run.is_over() or (batch := next(batches, None)) is None:
            return [], None
        self.run.begin_step()
        items: list[Any] = []

        def sampled(loaded: dict[int, MicroBatch]) -> dict[int, MicroBatch]:
            # On the CPU, so that no count waits for the GPU.
            with one_process():
                own = {at: original(iter([one.data]), 1, "cpu") for at, one in loaded.items()}
            items[:] = [one for _, one in own.values() if one is not None]
            return {at: replace(loaded[at], data=data) for at, ((data,), _) in own.items()}

        def totals() -> Any:
            counts = [len(batch._micro_batches), len(items), sum(map(float, items))]
            return _native.members().all_reduce(np.array(counts, float)).tolist()

        batch._micro_batches = sampled(batch._micro_batches)
        if reload := batch._reload:
            batch._reload = lambda: sampled(reload())
        self._num_micro_batches, has_items, total = _recovery.on_batch(
            batch, totals, is_training=True
        )
        kind = getattr(next(iter(items), None), "dtype", None)
        in_batch = torch.tensor(total, dtype=kind, device=device) if has_items else None
        return [None] * (self.sizes().accumulation - 1) + [batch], in_batch

    def _step(
        self, original: Callable[..., Any], model: Any, batch: Any, num_items_in_batch: Any = None
    ) -> Any:
        trainer = self.trainer
        if batch is None:
            return torch.zeros((), device=trainer.args.device)
        if not isinstance(batch, Batch):
            raise podrun.Error(
                f"{type(trainer).__name__} calls `training_step` from a loop of its own, which "
                "podrun cannot make exact; use the loop of Transformers' Trainer"
            )
        trainer.current_gradient_accumulation_steps = int(self._num_micro_batches)
        state, seen = trainer.state, trainer.state.num_input_tokens_seen

        def train(step: ExactStep, micro_batch: MicroBatch) -> None:
            inputs, state.num_input_tokens_seen = micro_batch.data, 0
            trainer._track_num_input_tokens(inputs)
            tokens, state.num_input_tokens_seen = state.num_input_tokens_seen, seen
            step.add(tokens=tokens, flos=trainer.floating_point_ops(inputs))
            with self.in_micro_batch():
                step.add(loss=original(model, inputs, num_items_in_batch))

        # An instance that has no micro-batch must be in the same mode as the others.
        model.train()
        getattr(trainer.optimizer, "train", lambda: None)()
        divisor = self._divisor(num_items_in_batch)
        step = self.model.run(
            batch, divisor, trainer.accelerator.scaler, train, self.as_one_process
        )
        state.num_input_tokens_seen += int(step.sums["tokens"])
        trainer.current_flos += step.sums["flos"]
        self.after_micro_batches()
        self.model.reporter.step(loss := step.sums["loss"] / divisor)
        return torch.tensor(loss, device=trainer.args.device)

    def _divisor(self, num_items_in_batch: object) -> float:
        """The trainer may count on `compute_loss` to divide. If that does not, DDP still would."""
        trainer, count = self.trainer, int(self._num_micro_batches)
        has_items = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
        is_assumed = getattr(trainer, "loss_is_scaled_for_ga", None) is None and has_items
        is_mean = is_assumed and _ignores_items(type(trainer).compute_loss)
        return count / self.sizes().turns(count) if is_mean else 1


@functools.cache
def _ignores_items(compute_loss: Callable[..., Any]) -> bool:
    function = inspect.unwrap(compute_loss)
    signature = inspect.getfullargspec(function)
    names = {"num_items_in_batch", signature.varargs, signature.varkw}
    return names.isdisjoint(
        name for part in parts_of(function.__code__) for name in read_names(part)
    )


def _only_for_micro_batches(original: Callable[[Any], Any], inputs: Any) -> Any:
    return 0 if inputs is None or isinstance(inputs, Batch) else original(inputs)
