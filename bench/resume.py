"""The peak memory of a resume, beside that of the training which saved, and of `torch.load`."""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import podrun.torch

LAYERS = 20


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def instance(task: str, megabytes: int, directory: Path) -> None:
    """The state is a model and Adam's two moments."""
    job, width = podrun.torch.init(), round((megabytes * 1e6 / 12 / LAYERS) ** 0.5)
    torch.optim.Adam([torch.nn.Parameter(torch.ones(1))]).step()
    before = peak()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    optimizer = torch.optim.Adam(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    start = time.perf_counter()
    if task == "training":
        model(torch.ones(width)).sum().backward()
        optimizer.step()
    elif task == "torch.load":
        saved = torch.load(directory / "plain.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        podrun.Checkpoints(directory / "podrun", state).close()
    figures = job.all_gather_object([peak() - before, time.perf_counter() - start])
    if job.instance == 0:
        print(json.dumps([*map(max, *figures)]))
    if task == "training":
        # A checkpoint that has seen no optimizer's step would keep the gradients too.
        optimizer.zero_grad()
        with podrun.Checkpoints(directory / "podrun", state) as checkpoints:
            checkpoints.after_step()
        if job.instance == 0:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
                directory / "plain.pt",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    print("| state | training | resume | `torch.load` |\n|--:|--:|--:|--:|")
    for megabytes in parser.parse_args().megabytes:
        cells = [f"{megabytes} MB"]
        with tempfile.TemporaryDirectory() as directory:
            for task in ("training", "resume", "torch.load"):
                program = [sys.executable, __file__, "instance", task, str(megabytes), directory]
                output = subprocess.check_output(
                    ["podrun", "run", "--no-tags", "-n", "2", *program]
                )
                memory, seconds = json.loads(output)
                cells.append(f"{memory:.0f} MB" + f", {seconds:.1f} s" * (task != "training"))
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["instance"]:
        instance(sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
    else:
        main()
