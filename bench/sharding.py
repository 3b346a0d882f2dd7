"""Peak memory, the time of a step, and the pause of a save: sharded, beside FSDP2 and DDP.

It needs Transformers. The model is a Llama of 110 million parameters, with AdamW and clipping.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

LEVELS = ["none", "optimizer", "gradients", "weights"]
OUT_OF_MEMORY = 137
TOKENS, WORDS = 128, 16000


def resident_mib(field: str, file: str = "status") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self", file).read_text())[0]) / 1024


def llama(layers: int) -> Any:
    import transformers

    sizes: Any = {
        "hidden_size": 768,
        "intermediate_size": 2048,
        "num_attention_heads": 12,
    }
    config = transformers.LlamaConfig(vocab_size=WORDS, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config)


def loss(model: Any, tokens: Any) -> tuple[Any, int]:
    return model(tokens, labels=tokens, use_cache=False).loss * len(tokens), len(tokens)


def with_podrun(level: Any, layers: int, count: int) -> tuple[Any, Callable[[], object]]:
    import torch

    import podrun.torch

    with torch.device("meta"):
        model = llama(layers)
    replicas, total = podrun.torch.Replicas(model, shard=level), count * podrun.init().num_instances
    data = torch.randint(WORDS, (total, TOKENS), generator=torch.Generator().manual_seed(0))
    (batch,) = podrun.torch.Loader(data, global_batch_size=total, micro_batch_size=1)
    return model, lambda: replicas.backward(loss, batch)


def with_peer(peer: str, layers: int, count: int) -> tuple[Any, Callable[[], object]]:
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if peer == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(
            llama(layers), gradient_as_bucket_view=True
        )
    else:
        with torch.device("meta"):
            model = llama(layers)
        mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        model.to_empty(device="cpu").init_weights()
    data = torch.randint(WORDS, (count, 1, TOKENS))

    def backward() -> None:
        for number, tokens in enumerate(data, 1):
            if peer == "DDP":
                model.require_backward_grad_sync = number == count
            loss(model, tokens)[0].backward()

    return model, backward


def instance(row: str, options: argparse.Namespace, directory: str) -> None:
    import torch
    import torch.distributed.fsdp

    import podrun.torch
    from podrun._training import process
    from podrun._values import sharded

    job = podrun.torch.init()
    torch.distributed.init_process_group("gloo")
    if row == "FSDP2":
        # It gets the allocator's settings that podrun's sharding has, which lower its peak.
        process.release_freed_memory()
    with torch.device("meta"):
        torch.optim.AdamW(llama(1).parameters()).step()
    torch.manual_seed(0)
    base = resident_mib("VmRSS")
    set_up = with_podrun if row in LEVELS else with_peer
    model, backward = set_up(row, options.layers, options.micro_batches)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def timed(call: Callable[[], object]) -> float:
        job.barrier()
        start = time.perf_counter()
        call()
        return float(max(job.all_gather_object(time.perf_counter() - start)))

    def step() -> None:
        backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    times = [timed(step) for _ in range(options.steps + 1)]
    # Memory that instances share counts once, and not for each of them.
    own_share = resident_mib("Pss_Shmem", "smaps_rollup") - resident_mib("RssShmem")
    peak = max(job.all_gather_object(resident_mib("VmHWM") + own_share - base))
    figures: dict[str, Any] = {"peak": peak, "step": statistics.median(times[1:])}
    if row in LEVELS:
        figures["hash"] = podrun.torch.weights_hash(model)[:8]
    if row == "weights":
        state = [one for of_one in optimizer.state.values() for one in of_one.values()]
        slices = map(sharded.own_slice, (*model.parameters(), *state))
        part = [one.elements for one in slices if one]
        parts = {"model": model, "optimizer": optimizer}
        copies, pauses = [], []
        with podrun.Checkpoints(directory, parts, every=1, keep=1) as checkpoints:
            for _ in range(options.steps):
                kept: list[Any] = []
                copies.append(timed(lambda: kept.extend(one.clone() for one in part)))  # noqa: B023
                kept.clear()
                # Without a step, the save would wait for an optimizer that seems to accumulate.
                optimizer.step()
                optimizer.zero_grad()
                pauses.append(timed(checkpoints.after_step))
                checkpoints.save()
        figures |= {"pause": statistics.median(pauses), "copy": statistics.median(copies)}
    if job.instance == 0:
        print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--rows", nargs="+", default=["DDP", "FSDP2", *LEVELS])
    parser.add_argument("--micro-batches", type=int, default=1, help="for each instance")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--instance", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.instance:
        return instance(options.instance[0], options, options.instance[1])
    print("| instances | how | peak MiB | step, s | weights | pause of a save, s | one copy, s |")
    print("|--:|---|--:|--:|---|--:|--:|", flush=True)
    for count in options.instances:
        for row in options.rows:
            with tempfile.TemporaryDirectory() as directory:
                limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 9 // 10 // count
                launcher = f"podrun run --no-tags -n {count} --memory-limit {limit}B".split()
                line = [*launcher, sys.executable, *sys.argv, "--instance", row, directory]
                done = subprocess.run(line, stdout=subprocess.PIPE)
            if done.returncode == OUT_OF_MEMORY:
                print(f"| {count} | {row} | out of memory | | | | |", flush=True)
                continue
            done.check_returncode()
            found = json.loads(done.stdout)
            saves = [f"{found[key]:.2f}" if key in found else "" for key in ("pause", "copy")]
            cells = [f"{found['peak']:.0f}", f"{found['step']:.2f}", found.get("hash", ""), *saves]
            print(f"| {count} | {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
