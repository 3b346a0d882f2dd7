"""Times a training step of Keras and of JAX, with podrun and without.

It needs the podrun package, Keras, TensorFlow, JAX and Optax, and two free cores.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples" / "fashion_mnist"))

MICRO_BATCH, BATCHES, SAMPLES_IN_A_TURN = 32, (32, 256), 2048
FRAMEWORKS = {"Keras on TensorFlow": "tensorflow", "Keras on JAX": "jax", "JAX with Optax": ""}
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
    def fused(params: Any, means: Any, moments: Any, samples: Any, step: int) -> Any:
        key = jax.random.fold_in(jax.random.key(0), step)
        gradients, (found, means) = jax.grad(mean_loss, has_aux=True)(params, means, samples, key)
        params, moments = update(params, moments, gradients)
        return found, (params, means, moments)

    def plain() -> object:
        state = start
        for step, own in enumerate(np.random.permutation(len(data[0])).reshape(-1, batch)):
            _, state = fused(*state, (data[0][own], data[1][own]), step)
        return jax.block_until_ready(state)

    gradients_of = podrun.jax.value_and_grad(sums)
    sizes = {"global_batch_size": batch, "micro_batch_size": MICRO_BATCH}
    loader = podrun.jax.Loader(data, **sizes, shuffle=True)  # type: ignore[arg-type]

    def exact() -> object:
        params, means, moments = start
        for one in loader:
            _, gradients, means = gradients_of(params, means, one)
            params, moments = update(params, moments, gradients)
        return jax.block_until_ready(params)

    return exact if with_podrun else plain


def measure(rounds: int, num_samples: int, batches: list[int], sides: list[bool]) -> None:
    """Prints the milliseconds per step in each round, for each batch size and side."""
    rng = np.random.default_rng(0)
    data = rng.random((num_samples, 1, 28, 28), "f"), rng.integers(10, size=num_samples)
    make = keras_turn if os.environ["KERAS_BACKEND"] else jax_turn
    turns = {(batch, side): make(data, batch, side) for batch in batches for side in sides}
    times: dict[str, list[float]] = {}
    for number, ((batch, side), turn) in itertools.product(range(1 + rounds), turns.items()):
        start = time.perf_counter()
        turn()
        if number:
            millis = (time.perf_counter() - start) * 1000 * batch / num_samples
            times.setdefault(f"{batch} {side}", []).append(millis)
    print(json.dumps(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    rounds, num_samples = (1, BATCHES[0]) if options.quick else (15, SAMPLES_IN_A_TURN)
    batches = list(BATCHES[: 1 if options.quick else None])
    if options.measure == 1:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        return measure(rounds, num_samples, batches, [False, True])
    if options.measure == 2:
        return measure(rounds, num_samples, batches[-1:], [True])

    def run(back_end: str, replicas: int) -> Any:
        launcher = ["podrun", "run", "--no-tags", f"-r{replicas}", f"-xKERAS_BACKEND={back_end}"]
        program = [sys.executable, *sys.argv, f"--measure={replicas}"]
        return json.loads(subprocess.check_output(launcher + program))

    print("| framework | batch | its own, ms | podrun, ms | ratio | 2 replicas, ms |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, back_end in list(FRAMEWORKS.items())[options.quick :]:
        one, two = run(back_end, 1), {} if options.quick else run(back_end, 2)
        for batch in batches:
            theirs, ours = one[f"{batch} False"], one[f"{batch} True"]
            ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            columns = (theirs, ours, two.get(f"{batch} True"))
            own, exact, both = (f"{statistics.median(ms):.1f}" if ms else "" for ms in columns)
            print(f"| {name} | {batch} | {own} | {exact} | {ratio} | {both} |")


if __name__ == "__main__":
    main()
