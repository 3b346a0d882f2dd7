"""Trains ResNet-50 or ResNet-8, to the same weights on any layout. See docs/examples.md.

python train.py --config resnet8_test
podrun run -n 2 python train.py --config resnet8_fashion_mnist
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import data
import mlperf
import recipe
from options import parse
from torch.utils.data import RandomSampler
from trainer import Origin, Trainer, loader, say

import podrun.torch


class Run:
    def __init__(self, options: argparse.Namespace, log: podrun.Log) -> None:
        self.options, self.log = options, log
        self.progress: dict[str, Any] = {"step": 0, "epoch": 0, "accuracy": math.nan}
        mlperf.log_submission(log)
        with log.interval("init"):
            trainer = None if options.on_demand else Trainer(options)
        # MLPerf's clock starts before the data is touched.
        log.event("run_start")
        if options.training:
            self.batches = training_loader(options, images := data.load(options, is_training=True))
            log.event("train_samples", len(images))
        if options.validation:
            self.held_out = loader(options, images := data.load(options, is_training=False))
            log.event("eval_samples", len(images))
        say(f"data ready: {options.dataset}{', synthetic' * options.synthetic_data}")
        self.trainer = trainer or Trainer(options)

    def train(self) -> None:
        options = self.options
        mlperf.log_recipe(self.log, options, len(self.batches))
        with self.checkpoints() as after_step:
            for epoch in range(self.batches.epoch + 1, options.num_epochs + 1):
                if self.is_on_target():
                    break
                with self.log.interval("epoch", epoch_num=epoch):
                    self.train_epoch(after_step)
                is_due = epoch % options.epochs_per_validation == 0 or epoch == options.num_epochs
                if options.validation and is_due:
                    self.validate()
            # A run that had ended without validation, and is resumed with it.
            if options.validation and math.isnan(self.progress["accuracy"]):
                self.validate()

    def train_epoch(self, after_step: Callable[[], None]) -> None:
        steps, last = len(self.batches), time.perf_counter()
        for batch in self.batches:
            rate = recipe.learning_rate(self.options, self.progress["step"], steps)
            means = self.trainer.step(batch, rate)
            step = self.progress["step"] + 1
            self.progress.update(step=step, epoch=step / steps, accuracy=math.nan)
            before, last = last, time.perf_counter()
            speed = batch.num_samples / (last - before)
            self.log.metrics(step, **means, learning_rate=rate, throughput=speed)
            if step % max(1, steps // 5) == 0:
                figures = f"loss={means['loss']:.4f} rate={rate:.4g} throughput={speed:.1f}"
                say(f"epoch={step / steps:.2f} step={step} {figures}")
            after_step()

    def validate(self) -> None:
        step, epoch = self.progress["step"], math.ceil(self.progress["epoch"])
        with self.log.interval("eval", epoch_num=epoch):
            means = self.trainer.validate(self.held_out)
        self.progress["accuracy"] = accuracy = means["accuracy"]
        self.log.event("eval_accuracy", accuracy, epoch_num=epoch)
        self.log.metrics(step, eval_loss=means["loss"], eval_accuracy=accuracy)
        say(f"epoch={self.progress['epoch']:.2f} step={step} eval_accuracy={accuracy:.4f}")

    def validate_saved(self) -> None:
        folder = self.options.checkpoint_input_dir
        origin = Origin(self.options, ("model", "dataset"))
        state = {"origin": origin, "model": self.trainer.model, "progress": self.progress}
        for step in podrun.Checkpoints.steps(folder):
            if podrun.Checkpoints.load(folder, state, step) is not None:
                self.validate()
        if self.progress["step"] == 0:
            raise data.DataError(f"{folder} has no checkpoint to validate")

    @contextmanager
    def checkpoints(self) -> Iterator[Callable[[], None]]:
        """Resumes, and gives what to call after each step."""
        options, trainer = self.options, self.trainer
        origin = Origin(options, ("model", "optimizer", "dataset", "seed", "global_batch_size"))
        state: dict[str, Any] = {"origin": origin}
        state |= {name: getattr(trainer, name) for name in ("model", "optimizer", "scaler")}
        state |= {"loader": self.batches, "progress": self.progress}
        source, target = options.checkpoint_input_dir, options.checkpoint_output_dir
        saved = [one for one in (target, source) if one and podrun.Checkpoints.steps(one)]
        if source and source != target and not saved:
            say(f"starting from step 0, since {source} has no checkpoint")
        if not (target and options.ckpts_per_epoch):
            step = podrun.Checkpoints.load(saved[0], state) if saved else 0
            why = "--ckpts-per-epoch is 0" if target else "there is no --checkpoint-output-dir"
            say(f"starting after step {step}; no checkpoints are saved, since {why}")
            yield lambda: None
            return
        with podrun.Checkpoints(
            target,
            state,
            every=len(self.batches) / Fraction(options.ckpts_per_epoch),
            keep=None,
            all_instances=options.ckpt_all_instances,
            start_from=source if source in saved else None,
        ) as checkpoints:
            yield checkpoints.after_step

    def is_on_target(self) -> bool:
        target = self.options.target_accuracy
        return target is not None and bool(self.progress["accuracy"] >= target)

    def finish(self) -> None:
        target = self.options.target_accuracy
        is_done = target is None or self.is_on_target()
        self.log.event("run_stop", status="success" if is_done else "aborted", target=target)


def training_loader(options: argparse.Namespace, images: data.Samples) -> podrun.torch.Loader:
    if steps := options.weight_updates_per_epoch:
        sampler = RandomSampler(images, num_samples=steps * options.global_batch_size)
        return loader(options, images, sampler=sampler)
    if len(images) < options.global_batch_size:
        raise data.DataError(
            f"{len(images)} images do not fill a batch; lower --global-batch-size, or give "
            "--weight-updates-per-epoch to use them more than once"
        )
    return loader(options, images, shuffle=True, drop_last=True)


def main() -> None:
    options = parse()
    podrun.torch.init()
    with podrun.Log(
        mlperf=options.mlperf_logging,
        wandb=options.wandb,
        tensorboard=options.tensorboard_dir,
        settings=vars(options),
    ) as log:
        run = Run(options, log)
        run.train() if options.training else run.validate_saved()
        run.finish()
    accuracy = f"accuracy={run.progress['accuracy']:.4f} " if options.validation else ""
    say(f"{accuracy}weights={podrun.torch.weights_hash(run.trainer.model)}")


if __name__ == "__main__":
    try:
        main()
    except (data.DataError, podrun.CheckpointError, OSError, ValueError) as error:
        # From a loading process, the message comes at the end of a traceback.
        sys.exit(f"error: {str(error).strip().rpartition('DataError: ')[2]}")
