"""Runs compiled code. Usage: compiled.py torch|jax. It prints the result, and what it compiled."""

import sys

import podrun

job = podrun.init()
if sys.argv[1] == "torch":
    import torch
    import torch._inductor.compile_fx
    from torch._dynamo.utils import counters

    import podrun.torch

    podrun.torch.init()
    function = torch.compile(lambda x: (x * x + 1).sum())
    job.barrier()
    print("compiling", file=sys.stderr)
    # A third instance waits in a collective for as long as the others compile.
    result = job.instance == 2 or function(torch.arange(4.0))
    result, misses = job.broadcast_object(result), counters["inductor"]["fxgraph_cache_miss"]
else:
    import jax
    import numpy as np

    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    result = jax.jit(lambda x: (x * x + 1).sum())(np.arange(4.0))
    hits = events.count("/jax/compilation_cache/cache_hits")
    misses = events.count("/jax/compilation_cache/compile_requests_use_cache") - hits
print(f"result={float(result)} compiled={misses}")
job.barrier()
print("compiled", file=sys.stderr)
