"""Uses JAX's own collectives. With an argument, instance 1 then raises while the others wait."""

import sys

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
print(f"of {jax.process_count()}: {multihost_utils.process_allgather(jax.process_index())}")
multihost_utils.sync_global_devices("printed")
if sys.argv[1:] and jax.process_index() == 1:
    raise ValueError
multihost_utils.sync_global_devices("done")
