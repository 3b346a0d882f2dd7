"""Trains up to step argv[2], with checkpoints in argv[1]. First prints what it has resumed."""

import sys

import jax
import numpy as np
import optax

import podrun.jax

optimizer, params = optax.adam(0.1), {"weight": np.ones(3, "f4")}
own = {"params": params, "moments": optimizer.init(params), "key": jax.random.key(0)}
points = np.arange(120, dtype="f4").reshape(40, 3)
loader = podrun.jax.Loader(points, global_batch_size=8, micro_batch_size=4, shuffle=True)
gradients_of = podrun.jax.value_and_grad(
    lambda params, x, _: ((x @ params["weight"]).sum(), len(x))
)


def show():
    leaves = jax.tree.leaves([own["params"], own["moments"], jax.random.key_data(own["key"])])
    print(checkpoints.step, [leaf.tolist() for leaf in leaves], loader.state_dict())


with podrun.Checkpoints(sys.argv[1], {"own": own, "loader": loader}) as checkpoints:
    show()
    while checkpoints.step < int(sys.argv[2]):
        for batch in loader:
            _, gradients = gradients_of(own["params"], batch)
            updates, own["moments"] = optimizer.update(gradients, own["moments"])
            own["params"] = optax.apply_updates(own["params"], updates)
            own["key"], _ = jax.random.split(own["key"])
            checkpoints.after_step()
            if checkpoints.step == int(sys.argv[2]):
                break
    show()
