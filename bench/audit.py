"""What `--audit 0.01` adds to the time of training. Start it with `podrun run -n 2`.

That is less than a machine's noise over a whole run, so it is put together from its two parts: the
steps that audit, and what the others take to learn that they do not.
"""

import argparse
import os
import statistics
import time
import timeit
from dataclasses import replace

import torch
from replicas import GLOBAL_BATCH, MICRO_BATCH, loss, resnet8
from torch import nn
from torch.utils.data import TensorDataset

import podrun.torch
from podrun.torch._audit import TensorAudit

FRACTION, PLANNED_STEPS = 0.01, 1000


def dense() -> nn.Module:
    """Has few operations for each weight, so that the hashes cost the most."""
    return nn.Sequential(nn.Flatten(), nn.Linear(3072, 2048), nn.ReLU(), nn.Linear(2048, 10))


def measure(job: podrun.Job, model: nn.Module, pairs: int) -> str:
    data = TensorDataset(torch.randn(GLOBAL_BATCH, 3, 32, 32), torch.randint(10, (GLOBAL_BATCH,)))
    (batch,) = podrun.torch.Loader(
        data, global_batch_size=GLOBAL_BATCH, micro_batch_size=MICRO_BATCH
    )
    replicas, optimizer = podrun.torch.Replicas(model), torch.optim.SGD(model.parameters(), 1e-3)

    def timed(share: float) -> float:
        """The first use of a training's first batch always audits."""
        os.environ["PODRUN_AUDIT"], batch._uses = str(share), 0
        job.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        replicas.backward(loss, batch)
        optimizer.step()
        return time.perf_counter() - start

    plain, audited = zip(*[(timed(0), timed(FRACTION)) for _ in range(pairs)], strict=True)
    step = statistics.median(plain)
    extra = statistics.median(audited) - step
    later = [replace(batch, _step=number) for number in range(PLANNED_STEPS)]
    rate = statistics.mean(TensorAudit(job, one).is_on for one in later)
    planning = timeit.timeit(lambda: [TensorAudit(job, one) for one in later], number=1)
    planning /= PLANNED_STEPS
    cells = f"{step * 1e3:.0f} ms", f"{extra * 1e3:.0f} ms", f"{planning * 1e6:.0f} µs"
    return " | ".join([*cells, f"{(rate * extra + planning) / step:.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40, help="of steps, without and with an audit")
    pairs, job = parser.parse_args().pairs, podrun.torch.init()
    torch.manual_seed(0)
    rows = {model.__name__: measure(job, model(), pairs) for model in (resnet8, dense)}
    if job.instance == 0:
        print("| model | a step | an audit adds | any step adds | in all |\n|---|--:|--:|--:|--:|")
        print("\n".join(f"| {name} | {row} |" for name, row in rows.items()))


if __name__ == "__main__":
    main()
