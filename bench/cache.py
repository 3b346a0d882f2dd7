"""Times a program's first step with an empty compile cache, and with a full one.

It needs the podrun package, PyTorch with a C++ compiler, JAX and Optax.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parent.parent / "examples" / "fashion_mnist"))

IMAGES, LABELS = np.zeros((32, 1, 28, 28), "f"), np.zeros(32, "i8")


def torch_step() -> Callable[[], object]:
    import torch
    from exact import network

    import podrun.torch

    podrun.torch.init()
    model = torch.compile(network())
    return lambda: model(torch.from_numpy(IMAGES)).sum().backward()


def jax_step() -> Callable[[], object]:
    import jax
    from with_jax import initial, sums

    def step() -> object:
        key = jax.random.key(0)
        gradients = jax.jit(jax.grad(lambda *given: sums(*given)[0]["loss"]))
        return jax.block_until_ready(gradients(*jax.jit(initial)(key), (IMAGES, LABELS), key))

    return step


STEPS = {"torch": torch_step, "jax": jax_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=STEPS)
    parser.add_argument("--measure", choices=STEPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        step, start = STEPS[options.measure](), time.perf_counter()
        step()
        return print(time.perf_counter() - start)

    def run(name: str, cache: str, instances: int) -> float:
        launcher = ["podrun", "run", "--no-tags", f"-n{instances}", f"--cache={cache}"]
        times = subprocess.check_output([*launcher, sys.executable, __file__, f"--measure={name}"])
        return max(map(float, times.split()))

    print(
        "| first step, in seconds | empty cache | full | full, on 2 instances |\n|---|--:|--:|--:|"
    )
    for name in [options.only] if options.only else STEPS:
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as cache:
                rounds.append([run(name, cache, instances) for instances in (1, 1, 2)])
        medians = (f"{statistics.median(column):.2f}" for column in zip(*rounds, strict=True))
        print(f"| {name} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
