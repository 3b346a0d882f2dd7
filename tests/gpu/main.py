"""Checks every claim about GPUs on this machine, and prints the figures.

Each layout is one job, which prints a hash for each way to train, and what it has checked itself.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import time
from importlib.util import find_spec

import faults
from checks import HERE, PROGRAMS, check, each, run, say, settings, verdicts

BENCHMARK = HERE.parents[1] / "bench/peers/programs/steps.py"
CONTROL = "plain accumulation"
PARTS = ["torch", "jax", "scenarios", "trainers", "size", "faults", "benchmark"]
TRAINERS = {
    "transformers": ("with_trainer.py", "causal masked classifier generation stream"),
    "lightning": ("with_lightning.py", "classifier collecting early_stopping stream"),
    "accelerate": ("with_accelerate.py", "with_accumulate plain stream"),
}


def layouts(num_gpus, is_quick):
    """Those that the machine has room for. The first is the one that all are compared with."""
    found = ["-n 1", "--share-gpus -n 2" if num_gpus == 1 else "-n 2"]
    if not is_quick:
        found += [f"--share-gpus -n {num_gpus + 2} -r {num_gpus + 4}"]
        needs = {"-n 1 -r 2": 2, "-n 3": 3, "-n 2 -r 4": 4}
        found += [layout for layout, least in needs.items() if num_gpus >= least]
        for layout in (one for one in needs if one not in found):
            say("not run", layout, f"it needs {needs[layout]} GPUs")
    return found


def compare(framework, program, chosen, arguments):
    first, *others = each(lambda one: run(one, program, *arguments, *one.split()), chosen)
    for layout, result in zip(chosen, (first, *others), strict=True):
        for claim, (is_met, details) in (result or {}).get("checks", {}).items():
            check(is_met, f"{framework}, {layout}: {claim}", details)
    for name in first["not run"] if first else ():
        say("not run", f"{framework}: {name}", first["not run"][name])
    results = [(one, result) for one, result in zip(chosen[1:], others, strict=True) if result]
    for name, digest in first["hashes"].items() if first and results else ():
        differing = [layout for layout, result in results if result["hashes"][name] != digest]
        if name == CONTROL:
            check(differing, f"{framework}: the control, {name}, differs")
        else:
            details = f"it differs on {', '.join(differing)}" if differing else digest
            check(not differing, f"{framework}: one hash for {name}", details)


def scenarios(chosen, device):
    """The ways to train that the tests compare on CPUs."""
    layouts = [f"-x DEVICE={device} {one}" for one in (*chosen[:2], f"{chosen[1]} --shard weights")]
    first, *others = each(lambda one: run(one, PROGRAMS / "scenarios.py"), layouts)
    for layout, other in zip(layouts[1:], others, strict=True):
        if first and other:
            differing = [name for name in first if first[name] != other[name]]
            claim = f"{layout}: of {len(first)} ways to train, only the control differs"
            check(differing == ["plain_accumulation"], claim, differing)


def exact(chosen, package, program, names):
    def parse(lines):
        return dict(json.loads(line[7:]) for line in lines if line.startswith("result "))

    def results(layout):
        arguments = program, *names.split(), "unbroken", "other_seed"
        return run(f"--exact --global-batch-size 20 {layout}", *arguments, parse=parse)

    if not (find_spec(package) and find_spec("accelerate")):
        return say("not run", f"--exact {program.name}", f"it needs {package} and accelerate")
    first, *others = each(results, [*chosen[:2], f"{chosen[1]} --shard weights"])
    if first and all(others):
        differing = [name for name in first if any(first[name] != one[name] for one in others)]
        check(not differing, f"--exact {program.name}: one hash for {names}", differing or "")
        check(first["unbroken"] != first["other_seed"], f"{program.name}: the control differs")


def trainers(chosen):
    works = [(package, PROGRAMS / file, names) for package, (file, names) in TRAINERS.items()]
    each(lambda work: exact(chosen, *work), works)


def jax(chosen, arguments):
    if not find_spec("jax"):
        return say("not run", "JAX", "it is not installed")
    # JAX would take most of the GPU, which other jobs need.
    own = "-x XLA_PYTHON_CLIENT_PREALLOCATE=false " * (settings["jobs"] > 1)
    compare("JAX", HERE / "on_jax.py", [own + one for one in chosen[:4]], arguments)


def benchmark(num_gpus, is_on_cpu):
    same, fastest = ("Gloo", "Gloo, small buckets") if is_on_cpu else ("NCCL", "NCCL, any kernels")
    works = [("transformer", 1), ("transformer", 4)] + [("resnet50", 1)] * bool(
        find_spec("torchvision")
    )
    for model, accumulation in works[: 1 if is_on_cpu else None]:
        sizes = [str(accumulation * num_gpus), "1" if is_on_cpu else "30"]
        device = ["--device", "cpu" if is_on_cpu else "cuda"]
        if found := run(
            f"-n {num_gpus}", BENCHMARK, model, *sizes, "podrun", same, fastest, *device
        ):
            ours, ddp, free = (
                statistics.median(found["values"][one]) for one in ("podrun", same, fastest)
            )
            say(
                "figure",
                f"{model}, accumulation {accumulation}, -n {num_gpus}",
                f"{ours:.1f} ms a step, and DDP {ddp:.1f} ms with the same kernels, which is "
                f"{ddp / ours:.3f} of its speed (the goal is 0.97); deterministic kernels cost DDP "
                f"{ddp / free - 1:.1%}",
            )


def main():
    parser = argparse.ArgumentParser("scripts/gpu-tests", description=__doc__)
    parser.add_argument(
        "--pretend",
        type=int,
        metavar="GPUS",
        help="try this script's own logic, with the CPU in the place of so many GPUs",
    )
    parser.add_argument("--quick", action="store_true", help="two layouts, and only our own models")
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument(
        "--parallel",
        action="store_true",
        help="run the jobs side by side, on GPUs that no one else uses",
    )
    options, start = parser.parse_args(), time.monotonic()
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    num_gpus = options.pretend or int(subprocess.check_output(count))
    if not num_gpus:
        sys.exit("PyTorch sees no GPU here; to try this script without one, pass --pretend 1")
    arguments = ["cpu" if options.pretend else "cuda", *["--quick"] * options.quick]
    chosen = layouts(num_gpus, options.quick)
    settings["jobs"] = 16 if options.parallel else 1
    parts = {
        "torch": functools.partial(compare, "PyTorch", HERE / "on_torch.py", chosen, arguments),
        "jax": functools.partial(jax, chosen, arguments),
        "scenarios": functools.partial(scenarios, chosen, arguments[0]),
        "trainers": functools.partial(trainers, chosen),
        "size": functools.partial(exact, chosen, "peft", HERE / "at_size.py", "float16 llama lora"),
        "faults": functools.partial(faults.check_all, chosen[1]),
    }
    usual = PARTS[: 2 if options.quick else 4 if options.pretend else -1]
    wanted = options.only or [*usual, "benchmark"]
    each(lambda name: parts[name](), [name for name in parts if name in wanted])
    if "benchmark" in wanted:
        benchmark(num_gpus, bool(options.pretend))
    counts = ", ".join(f"{verdicts.count(one)} {one}" for one in ("ok", "FAILED", "not run"))
    print(f"{counts}, in {time.monotonic() - start:.0f} s")
    sys.exit("FAILED" in verdicts)


if __name__ == "__main__":
    main()
