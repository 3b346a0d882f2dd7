"""Times a training step of Keras and of JAX, with podrun and without.

It needs the podrun package, Keras, TensorFlow, JAX and Optax, and two free cores.
"""

import argparse
import contextlib
import functools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples" / "fashion_mnist"))

MICRO_BATCH, BATCHES, SAMPLES_IN_A_TURN, ROUNDS = 32, (32, 256), 2048, 21
SIDES = [("plain", 1), ("podrun", 1), ("podrun", 2)]
FRAMEWORKS = {"Keras on TensorFlow": "tensorflow", "Keras on JAX": "jax", "JAX with Optax": ""}
# podrun sums between the gradients and the update, so it cannot compile the two as one.
APART = "JAX, with the update compiled apart"
FRAMEWORKS[APART] = ""
Turn: TypeAlias = Callable[[], object]


def keras_turn(data: Any, batch: int, with_podrun: bool) -> Turn:
    import keras
    from with_keras import network

    import podrun.keras

    model = network()
    if with_podrun:
        podrun.keras.distribute(model, micro_batch_size=MICRO_BATCH)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return lambda: model.fit(*data, batch_size=batch, verbose=0)


def jax_turn(data: Any, batch: int, with_podrun: bool) -> Turn:
    import jax
    import optax
    from with_jax import initial, sums

    import podrun.jax

    optimizer, (params, means) = optax.adam(0.001), initial(jax.random.key(0))
    start = params, means, optimizer.init(params)

    @jax.jit
    def update(params: Any, moments: Any, gradients: Any) -> Any:
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments

    def mean_loss(params: Any, *rest: Any) -> Any:
        found, count, means = sums(params, *rest)
        return found["loss"] / count, (found, means)

    @jax.jit
    def backward(params: Any, means: Any, samples: Any, step: int) -> Any:
        key = jax.random.fold_in(jax.random.key(0), step)
        return jax.grad(mean_loss, has_aux=True)(params, means, samples, key)

    def apart(params: Any, means: Any, moments: Any, samples: Any, step: int) -> Any:
        gradients, (found, means) = backward(params, means, samples, step)
        params, moments = update(params, moments, gradients)
        return found, (params, means, moments)

    train = apart if os.environ["ROW"] == APART else jax.jit(apart)

    def plain() -> object:
        state = start
        for step, own in enumerate(np.random.permutation(len(data[0])).reshape(-1, batch)):
            _, state = train(*state, (data[0][own], data[1][own]), step)
        return jax.block_until_ready(state)

    if not with_podrun:
        return plain
    gradients_of = podrun.jax.value_and_grad(sums)
    sizes = {"global_batch_size": batch, "micro_batch_size": MICRO_BATCH}
    loader = podrun.jax.Loader(data, **sizes, shuffle=True)  # type: ignore[arg-type]

    def exact() -> object:
        params, means, moments = start
        for one in loader:
            _, gradients, means = gradients_of(params, means, one)
            params, moments = update(params, moments, gradients)
        return jax.block_until_ready(params)

    return exact


def serve(num_samples: int, with_podrun: bool) -> None:
    """For each batch size on stdin, takes a turn, and prints its milliseconds per step."""
    if os.environ["PODRUN_NUM_REPLICAS"] == "1":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    if not with_podrun:
        # The examples import these, which would change the frameworks' settings.
        sys.modules |= {name: ModuleType(name) for name in ("podrun.keras", "podrun.jax")}
    rng = np.random.default_rng(0)
    data = rng.random((num_samples, 1, 28, 28), "f"), rng.integers(10, size=num_samples)
    make = keras_turn if os.environ["KERAS_BACKEND"] else jax_turn
    turn_of = functools.cache(lambda batch: make(data, batch, with_podrun))
    for batch in map(int, sys.stdin):
        turn, start = turn_of(batch), time.perf_counter()
        turn()
        print((time.perf_counter() - start) * 1000 * batch / num_samples)


def measure(name: str, options: argparse.Namespace) -> Iterator[tuple[int, list[list[float]]]]:
    """For each batch size, the times of each side. Each has a process, and they take turns."""

    def start(side: str, replicas: int) -> subprocess.Popen[str]:
        launcher = ["podrun", "run", "--no-tags", "--stall-warning=0", f"-r{replicas}"]
        # Or each would keep off the others' cores.
        variables = os.environ | {
            "KERAS_BACKEND": FRAMEWORKS[name],
            "ROW": name,
            "PODRUN_CLAIM_SCOPE": f"{side}{replicas}",
        }
        line, pipe = [*launcher, sys.executable, *sys.argv, f"--serve={side}"], subprocess.PIPE
        return subprocess.Popen(line, stdin=pipe, stdout=pipe, text=True, env=variables)

    def turn(side: subprocess.Popen[str], batch: int) -> float:
        assert side.stdout
        print(batch, file=side.stdin, flush=True)
        return float(side.stdout.readline())

    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(start(*one)) for one in SIDES[: 2 if options.quick else None]]
        for batch in BATCHES[: 1 if options.quick else None]:
            rounds = [
                [turn(side, batch) for side in sides]
                for _ in range(2 if options.quick else 1 + ROUNDS)
            ]
            yield batch, [list(times) for times in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--only", nargs="+", choices=FRAMEWORKS, metavar="ROW")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(BATCHES[0] if options.quick else SAMPLES_IN_A_TURN, options.serve == "podrun")

    print("| framework | batch | ratio | its own, ms | podrun, ms | with 2 replicas, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in options.only or [*FRAMEWORKS][options.quick :]:
        for batch, times in measure(name, options):
            ratios = [ours / theirs for theirs, ours in zip(*times[:2], strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            medians = " | ".join(f"{statistics.median(side):.1f}" for side in times)
            print(f"| {name} | {batch} | {ratio} | {medians} |")


if __name__ == "__main__":
    main()
