"""Watches the calls of `podrun.jax.value_and_grad`, or else those of `optax.apply_updates`."""

import sys
from typing import Any

from podrun_watchers import Step

_has_podrun = False


def watch_podrun(module: Any) -> None:
    usual = module._ValueAndGrad.__call__

    def call(self: Any, *arguments: Any) -> Any:
        global _has_podrun
        _has_podrun, step, results = True, Step(), usual(self, *arguments)
        trees = (arguments[0], *results[1:])
        for stage, tree in zip(("start", "gradient", "buffer"), trees, strict=False):
            record(step, stage, tree)
        step.write("JAX", "replicas")
        return results

    module._ValueAndGrad.__call__ = call


def watch_optax(optax: Any) -> None:
    usual, jax = optax.apply_updates, sys.modules["jax"]

    def write(before: Any, after: Any) -> None:
        if not _has_podrun:
            step = Step()
            record(step, "start", before)
            record(step, "weight", after)
            step.write("JAX", "none")

    def apply_updates(params: Any, updates: Any) -> Any:
        updated = usual(params, updates)
        # On several devices, the callback would see parts, and not run on all instances.
        if not _has_podrun and jax.device_count() == 1:
            jax.debug.callback(write, params, updated, ordered=True)
        return updated

    optax.apply_updates = apply_updates


def record(step: Step, stage: str, tree: Any) -> None:
    jax = sys.modules["jax"]
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        step.record_array(stage, name or "the array", leaf)
