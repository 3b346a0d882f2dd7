"""The events that MLPerf's rules for ResNet ask for, beside those of the loop."""

import argparse
import math
import os
import platform

import recipe

import podrun


def log_submission(log: podrun.Log) -> None:
    log.event("submission_benchmark", "resnet")
    log.event("submission_division", "closed")
    log.event("submission_org", os.environ.get("MLPERF_SUBMISSION_ORG", "unknown"))
    log.event("submission_platform", os.environ.get("MLPERF_SUBMISSION_PLATFORM", platform.node()))
    log.event("submission_status", os.environ.get("MLPERF_SUBMISSION_STATUS", "research"))
    # Dropping the page cache takes root, so it is left to whoever starts a submission's run.
    log.event("cache_clear", "MLPERF_CACHE_CLEARED" in os.environ)


def log_recipe(log: podrun.Log, options: argparse.Namespace, steps_per_epoch: int) -> None:
    name, micro_size = options.optimizer, options.micro_batch_size
    accumulation = math.ceil(options.global_batch_size / micro_size / options.num_replicas)
    decay_steps = round(recipe.decay_epochs(options) * steps_per_epoch)
    warm_up = ("lars_" if name == "lars" else "") + "opt_learning_rate_warmup_epochs"
    events = {
        "seed": options.seed,
        "global_batch_size": options.global_batch_size,
        "gradient_accumulation_steps": accumulation,
        "model_bn_span": micro_size,
        "opt_name": name,
        f"{name}_opt_base_learning_rate": options.learning_rate,
        f"{name}_opt_learning_rate_decay_steps": decay_steps,
        f"{name}_opt_momentum": options.momentum,
        f"{name}_opt_weight_decay": options.weight_decay,
        warm_up: options.warmup_epochs,
    }
    if options.schedule == "polynomial":
        events[f"{name}_opt_end_learning_rate"] = recipe.END_RATE
        events[f"{name}_opt_learning_rate_decay_poly_power"] = recipe.POWER
    if name == "lars":
        events["lars_epsilon"] = 0.0
    for key, value in events.items():
        log.event(key, value)
