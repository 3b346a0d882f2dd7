"""The flags of train.py. `configs.yml` has named sets of them."""

import argparse
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

from data import DATA_SETS
from models import MODELS
from recipe import SCHEDULES

import podrun

MOST = 2**63 - 1


def number(kind: Callable[[str], Any], least: float, most: float = MOST) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except (ValueError, ArithmeticError):
            pass
        whole = "whole " if kind is int else ""
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a {whole}number from {least} to {most:g}"
        )

    return parse


COUNT, AMOUNT, SHARE = number(int, 1), number(float, 0), number(float, 0, 1)


def fraction(text: str) -> Fraction:
    """0.333333 is a third."""
    return Fraction(text if "/" in text else float(text)).limit_denominator(10**5)


def data_set(text: str) -> str:
    return text.lower().replace("_", "-").replace("cifar-", "cifar")


def parser() -> podrun.ArgumentParser:
    flags = podrun.ArgumentParser(
        description="Trains a ResNet, to the same weights on any layout.",
        epilog="Example: podrun run -n 2 python train.py --config resnet8_test",
        allow_abbrev=False,
        configs=Path(__file__).with_name("configs.yml"),
    )
    flags.set_defaults(config="resnet8_test")

    add = flags.add_argument_group("model and data").add_argument
    add("--model", choices=MODELS, default="resnet8")
    add("--dataset", type=data_set, choices=DATA_SETS, default="fashion-mnist")
    add("--dataset-path", type=Path, help="its folder")
    add("--synthetic-data", type=bool, help="random images in its place")
    add("--image-size", type=number(int, 8, 4096), default=32)
    add("--augmentation", type=bool, default=True, help="random crops and flips")
    add("--num-workers", type=number(int, 0, 256), default=0, help="loading processes per instance")

    add = flags.add_argument_group("recipe").add_argument
    add("--seed", type=number(int, 0), default=0)
    add("--num-epochs", type=COUNT, default=1)
    add("--weight-updates-per-epoch", type=COUNT, help="by default, one pass over the data")
    add("--global-batch-size", type=COUNT, default=128)
    add("--micro-batch-size", type=COUNT, default=32)
    add("--gradient-accumulation-count", type=COUNT, help="sets the global batch, by the replicas")
    add("--optimizer", type=str.lower, choices=["sgd", "lars"], default="sgd")
    add("--learning-rate", type=AMOUNT, default=0.1, help="its peak")
    add("--momentum", type=SHARE, default=0.9)
    add("--weight-decay", type=AMOUNT, default=0.0, help="not of batch norm and biases")
    add("--lars-eta", type=AMOUNT, default=1e-3)
    add("--warmup-epochs", type=AMOUNT, default=0.0)
    add("--schedule", type=str.lower, choices=SCHEDULES, default="cosine")
    add("--decay-epochs", type=AMOUNT, help="by default, all after the warm-up")
    add("--label-smoothing", type=SHARE, default=0.0)
    add("--bn-momentum", type=SHARE, default=0.9, help="what running statistics keep in a step")

    add = flags.add_argument_group("devices").add_argument
    add("--num-replicas", type=COUNT, help="without a launcher")
    add("--on-demand", type=bool, help="take the devices once the data is ready, and not at once")
    add("--precision", type=str.lower, choices=["float32", "mixed"], default="float32")
    add("--compile", type=bool, help="torch.compile each block")
    add("--pipeline-cuts", nargs="*", default=[], metavar="LAYER", help="layers that end a stage")
    add("--pipeline-validation-model", type=bool, help="validate in stages too")
    add(
        "--available-memory-proportion",
        type=number(float, 1e-6, 1),
        default=0.6,
        help="for activations",
    )

    add = flags.add_argument_group("validation and checkpoints").add_argument
    add("--training", type=bool, default=True, help="False validates the saved checkpoints")
    add("--validation", type=bool, default=True)
    add("--epochs-per-validation", type=COUNT, default=1)
    add("--target-accuracy", type=SHARE, help="stop once the validation reaches it")
    add("--checkpoint-output-dir", type=Path, help="where to save, and to resume from")
    add("--checkpoint-input-dir", type=Path, help="where to start from, if that has none")
    add("--ckpts-per-epoch", type=number(fraction, 0), default=1, help="0 is none; 0.25 or 1/4 too")
    add("--ckpt-all-instances", type=bool, help="instance N writes a copy in DIR/rankN")

    add = flags.add_argument_group("logging").add_argument
    add("--mlperf-logging", type=bool)
    add("--wandb", type=bool, help="Weights & Biases")
    add("--tensorboard-dir", type=Path)
    return flags


def parse() -> argparse.Namespace:
    """Also joins the job, since the global batch may follow from its replicas."""
    flags = parser()
    options = flags.parse_args()
    try:
        options.num_replicas = podrun.init(options.num_replicas).num_replicas
    except ValueError as error:
        flags.error(str(error))
    given = {word.split("=")[0][2:].replace("-", "_") for word in sys.argv if word[:2] == "--"}
    micro_size = options.micro_batch_size
    count = options.gradient_accumulation_count
    if count and ("gradient_accumulation_count" in given or "global_batch_size" not in given):
        size = micro_size * options.num_replicas * count
        if "global_batch_size" in given and size != options.global_batch_size:
            flags.error(
                f"micro-batch size x replicas x accumulation count is {size}, and not "
                f"--global-batch-size {options.global_batch_size}; give only one of the two"
            )
        options.global_batch_size = size
    if options.global_batch_size % micro_size:
        flags.error(
            f"micro-batches of {micro_size} do not divide a global batch of "
            f"{options.global_batch_size}; change --micro-batch-size or --global-batch-size"
        )
    for folder in (options.checkpoint_input_dir, options.checkpoint_output_dir):
        if folder and (folder.is_file() or (folder / "manifest.json").exists()):
            flags.error(f"{folder} is no directory of checkpoints; give the one that has step-N")
    if not options.training and not (options.validation and options.checkpoint_input_dir):
        flags.error("--training False needs --validation True and a --checkpoint-input-dir")
    if (
        options.target_accuracy is not None
        and "target_accuracy" in given
        and not options.validation
    ):
        flags.error("--target-accuracy needs --validation True")
    return options
