"""The share of useful time with a kill every 15 s: podrun, torchrun's restarts, and torchft.

It is the samples that count, in a run with kills, over those of the same launcher without any.
torchft is left out unless it is installed.
"""

import argparse
import contextlib
import itertools
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

MICRO_BATCH, MICRO_BATCHES, WIDTH = 256, 12, 512
TORCHRUN_SAVES_EVERY = 5


class Line(NamedTuple):
    time: float
    rank: int
    pid: int
    step: int
    micro_batches: int


def note(rank: int, step: int, micro_batches: int = MICRO_BATCHES) -> None:
    with open("steps", "a") as file:
        print(time.time(), rank, os.getpid(), step, micro_batches, file=file)


def model_and_optimizer() -> tuple[Any, Any]:
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    pairs = [(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU()) for _ in range(6)]
    model = torch.nn.Sequential(*itertools.chain(*pairs))
    return model, torch.optim.AdamW(model.parameters())


def with_podrun(_: int) -> None:
    import torch

    import podrun.torch

    model, optimizer = model_and_optimizer()
    data = torch.utils.data.TensorDataset(torch.randn(1, WIDTH).expand(10**9 // 64, -1))
    sizes: Any = {"global_batch_size": MICRO_BATCH * MICRO_BATCHES, "micro_batch_size": MICRO_BATCH}
    loader, replicas = podrun.torch.Loader(data, **sizes), podrun.torch.Replicas(model)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with podrun.Checkpoints("saved", state) as checkpoints:
        for batch in loader:
            optimizer.zero_grad()
            replicas.backward(lambda model, x: (model(x[0]).square().sum(), MICRO_BATCH), batch)
            optimizer.step()
            checkpoints.after_step()
            note(podrun.init().instance, checkpoints.step)


def accumulate(model: Any, count: int, no_sync: Any = contextlib.nullcontext) -> None:
    import torch

    rows = torch.ones(MICRO_BATCH, WIDTH)
    for left in reversed(range(count)):
        with no_sync() if left else contextlib.nullcontext():
            model(rows).square().mean().backward()


def with_torchrun(instances: int) -> None:
    import torch

    # The restarts share one store, in which Gloo would find the addresses of the last.
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    dist: Any = torch.distributed
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], dist.TCPStore(*address))
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=instances)
    (model, optimizer), first = model_and_optimizer(), 0
    if os.path.exists("saved"):
        first, *states = torch.load("saved")
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for step in itertools.count(first + 1):
        optimizer.zero_grad()
        accumulate(wrapped, MICRO_BATCHES // instances, wrapped.no_sync)
        optimizer.step()
        if step % TORCHRUN_SAVES_EVERY == 0 and dist.get_rank() == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), "saving")
            os.replace("saving", "saved")
        note(dist.get_rank(), step)


def with_torchft(instances: int) -> None:
    torchft, dist = import_module("torchft"), import_module("torch.distributed")
    (model, plain), rank = model_and_optimizer(), int(os.environ["GROUP"])
    store, timeout = dist.TCPStore("127.0.0.1", 0, is_master=True), timedelta(seconds=5)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout),
        lambda saved: (model.load_state_dict(saved[0]), plain.load_state_dict(saved[1])),
        lambda: (model.state_dict(), plain.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=f"group{rank}",
    )
    optimizer = torchft.Optimizer(manager, plain)
    while True:
        before, own = manager.current_step(), MICRO_BATCHES // instances
        optimizer.zero_grad()
        accumulate(model, own)
        # Its DDP wrapper ends a survivor on an assertion when a sum fails.
        for work in [manager.allreduce(one.grad) for one in model.parameters()]:
            work.wait()
        optimizer.step()
        if manager.current_step() > before:
            note(rank, manager.current_step(), own * manager.num_participants())


@contextlib.contextmanager
def started(name: str, instances: int, folder: str) -> Iterator[Callable[[], None]]:
    """Yields a function that starts again what has died, where no launcher does."""
    program = [os.path.abspath(__file__), "--train", name, "--instances", str(instances)]
    variables = os.environ | {"PODRUN_HOME": folder, "CUDA_VISIBLE_DEVICES": ""}
    launchers = {
        "podrun": f"podrun run -n {instances} --restarts 99 {sys.executable}",
        "torchrun": f"{sys.executable} -m torch.distributed.run --standalone --max-restarts 99 "
        f"--nproc-per-node {instances}",
        "torchft": sys.executable,
    }
    if name == "torchft":
        server = import_module("torchft.coordination").LighthouseServer
        lighthouse = server("127.0.0.1:0", 1, join_timeout_ms=5000, heartbeat_timeout_ms=500)
        variables["TORCHFT_LIGHTHOUSE"] = (
            f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
        )

    def start(number: int) -> "subprocess.Popen[bytes]":
        own = variables | {"GROUP": str(number), "GLOO_SOCKET_IFNAME": "lo"}
        line = [*launchers[name].split(), *program]
        with open(Path(folder, "log"), "ab") as log:
            return subprocess.Popen(line, cwd=folder, env=own, stdout=log, stderr=log)

    def revive() -> None:
        for number, process in enumerate(processes):
            if process.poll() is not None and name != "torchft":
                sys.exit(Path(folder, "log").read_text())
            processes[number] = process if process.returncode is None else start(number)

    processes = [start(number) for number in range(instances if name == "torchft" else 1)]
    try:
        yield revive
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def measure(name: str, options: argparse.Namespace) -> tuple[float, float, float]:
    """Returns the useful share, and in seconds a step and the median time from a kill to one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        started(name, options.instances, folder) as revive,
    ):
        (file := Path(folder, "steps")).touch()

        def lines() -> list[Line]:
            rows = (one.split() for one in file.read_text().splitlines())
            return [Line(float(row[0]), *map(int, row[1:])) for row in rows]

        def wait(secs: float) -> float:
            end = time.time() + secs
            while time.time() < end:
                revive()
                time.sleep(0.02)
            return time.time()

        while len({one.rank for one in lines() if one.step > 5}) < options.instances:
            wait(0.2)
        edges, kills = [time.time(), wait(options.period)], []
        for number in range(options.kills):
            victim = [one for one in lines() if one.rank == (number + 1) % options.instances][-1]
            os.kill(victim.pid, signal.SIGKILL)
            kills.append(time.time())
            wait(options.period)
        edges.append(time.time())
        # A step that is done again counts when it was first finished.
        firsts = {one.step: one for one in reversed(lines())}.values()
    quiet, broken = (
        sum(one.micro_batches for one in firsts if start < one.time <= end) / (end - start)
        for start, end in itertools.pairwise(edges)
    )
    times = [math.inf, *(one.time for one in firsts)]
    pauses = [min(one for one in times if one > at + 0.01) - at for at in kills]
    return broken / quiet, MICRO_BATCHES / quiet, statistics.median(pauses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=4, choices=[2, 3, 4, 6, 12])
    parser.add_argument("--kills", type=int, default=4, help="of each instance in turn")
    parser.add_argument("--period", type=float, default=15, help="seconds between two kills")
    parser.add_argument("--rows", nargs="+", default=["podrun", "torchrun", "torchft"])
    parser.add_argument("--train", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        globals()[f"with_{options.train}"](options.instances)
        return
    print("| | useful time | a step, s | from a kill to a new step, s |\n|---|--:|--:|--:|")
    for name in (one for one in options.rows if one != "torchft" or find_spec(one)):
        share, step, pause = measure(name, options)
        print(f"| {name} | {share:.0%} | {step:.2f} | {pause:.2f} |", flush=True)


if __name__ == "__main__":
    main()
