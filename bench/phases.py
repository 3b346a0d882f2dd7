"""What the split of a step's time costs. Start it with `podrun run -n 2`.

That is less than a machine's noise, so it is put together from the switches of phase in a step and
the time of one. The checksums of the weights for a report are timed where they run.
"""

import argparse
import time
import timeit
from typing import Any
from unittest.mock import patch

import torch

import podrun.torch
from podrun import _phases
from podrun._training.weight_history import WeightHistory

# The reducer makes these in Rust, which costs less than a call from Python.
NATIVE_SWITCHES = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4096)
    steps, enter, before_step = parser.parse_args().steps, _phases.enter, WeightHistory.before_step
    switches, checksum_secs = [], []

    def counted(phase: int) -> int:
        switches.append(phase)
        return enter(phase)

    def timed(history: WeightHistory, arrays: Any) -> None:
        start = time.perf_counter()
        before_step(history, arrays)
        checksum_secs.append(time.perf_counter() - start)

    torch.manual_seed(0)
    # So small a model is the worst case.
    model = torch.nn.Linear(64, 10)
    replicas, optimizer = podrun.torch.Replicas(model), torch.optim.SGD(model.parameters(), 1e-3)
    data = torch.randn(16 * steps, 64)
    loader = podrun.torch.Loader(data, global_batch_size=16, micro_batch_size=8)
    with patch.object(_phases, "enter", counted), patch.object(WeightHistory, "before_step", timed):
        start = time.perf_counter()
        for batch in loader:
            optimizer.zero_grad()
            replicas.backward(lambda model, rows: (model(rows).square().sum(), len(rows)), batch)
            optimizer.step()
        step = (time.perf_counter() - start) / steps
    count = len(switches) / steps + NATIVE_SWITCHES
    one = timeit.timeit(lambda: enter(_phases.OTHER), number=100_000) / 100_000
    if podrun.init().instance == 0:
        print(f"a step: {step * 1e6:.0f} µs; {count:.0f} switches of {one * 1e6:.2f} µs")
        print(f"the split: {count * one / step:.2%}")
        print(f"the checksums: {sum(checksum_secs) / steps / step:.2%}")


if __name__ == "__main__":
    main()
