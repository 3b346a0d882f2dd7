"""`podrun.jax` beside plain JAX. Two instances, with two replicas each."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podrun.jax
from podrun.jax import Loader, mean, value_and_grad

job = podrun.init()
rng = np.random.default_rng(0)
DATA = {"x": rng.normal(size=(23, 3)).astype("f"), "tokens": rng.integers(0, 4, 23)}
PARAMS = {"weight": jnp.array([1.0, -2.0, 0.5]), "unused": jnp.ones(2, jnp.bfloat16)}


def loader(data=DATA, size=23, **options):
    return Loader(data, global_batch_size=size, micro_batch_size=2, **options)


def loss(params, micro_batch, key):
    squares = (micro_batch["x"] @ params["weight"]) ** 2
    return (squares * micro_batch["tokens"]).sum(), micro_batch["tokens"].sum()


def whole(params):
    return jnp.divide(*loss(params, DATA, None))


def test_a_step_is_that_of_the_whole_batch():
    (batch,) = loader(shuffle=True)
    value, gradients = value_and_grad(loss)(PARAMS, batch)
    assert value == pytest.approx(float(whole(PARAMS)), 1e-6)
    np.testing.assert_allclose(gradients["weight"], jax.grad(whole)(PARAMS)["weight"], 1e-5)
    assert jax.tree.map(jax.typeof, gradients) == jax.tree.map(jax.typeof, PARAMS)


@pytest.mark.parametrize("size", [2, 10])
def test_a_mean_counts_each_sample_once(size):
    def sums(_, micro_batch, key):
        (numbers,) = micro_batch
        return {"number": numbers.sum(), "square": (numbers**2).sum()}, len(numbers)

    found = mean(sums)(jax.random.key(0), loader((list(range(23)),), size, shuffle=True))
    assert found == {"number": 11, "square": np.mean(np.arange(23) ** 2)}


def test_each_micro_batch_has_its_own_key_and_replicas_their_own_threads():
    draws, threads = [], set()

    def record(draw):
        draws.append(int(draw))
        threads.add(threading.get_ident())

    def function(weight, micro_batch, key):
        jax.debug.callback(record, jax.random.bits(key))
        return weight * micro_batch.sum(), 1

    gradients_of, batches = value_and_grad(function), loader(np.ones(16, "f"), 8)
    for batch in [*batches, *batches]:
        for _ in range(2):
            gradients_of(1.0, batch)
    jax.effects_barrier()
    assert len({draw for own in job.all_gather_object(draws) for draw in own}) == 2 * 2 * 2 * 4
    assert len(threads) > 1


def test_the_state_gets_the_mean_of_the_changes():
    def function(weight, state, rows, key):
        new = {"mean": (state["mean"] + rows.mean()) / 2, "calls": state["calls"] + 1}
        return weight * rows.sum(), len(rows), state | new

    (batch,) = loader(np.arange(6.0), 6)
    state = {"mean": jnp.array(1.0), "calls": jnp.array(7), "limit": jnp.array(jnp.inf)}
    *_, state = value_and_grad(function)(1.0, state, batch)
    assert jax.tree.map(float, state) == {"mean": 1.75, "calls": 8, "limit": np.inf}


def test_weights_that_differ_are_an_error_until_they_are_broadcast():
    own, (batch,) = jax.tree.map(lambda leaf: leaf + job.instance, PARAMS), loader()
    with pytest.raises(podrun.MismatchError, match=r"podrun\.jax\.broadcast"):
        value_and_grad(loss)(own, batch)
    assert jax.tree.all(jax.tree.map(np.array_equal, podrun.jax.broadcast(own), PARAMS))
    assert podrun.jax.broadcast(jax.random.key(job.instance)) == jax.random.key(0)


def test_a_checkpoint_keeps_pytrees_and_keys(tmp_path):
    directory = job.broadcast_object(tmp_path)

    def made(number, params=PARAMS):
        moments = jax.tree.map(lambda leaf: leaf + number, optax.adam(1).init(params))
        return {"moments": moments, "key": jax.random.key(number), "rate": jnp.array(number / 2)}

    with podrun.Checkpoints(directory, {"own": made(1)}):
        pass
    podrun.Checkpoints(directory, {"own": (restored := made(0))}).close()
    assert jax.tree.map(jax.typeof, restored) == jax.tree.map(jax.typeof, made(1))
    assert jax.tree.all(jax.tree.map(lambda one, two: (one == two).all(), restored, made(1)))
    with pytest.raises(podrun.CheckpointError, match=r"own\.moments\.0\.mu\.other"):
        podrun.Checkpoints(directory, {"own": made(0, PARAMS | {"other": jnp.ones(1)})})


def test_weights_that_only_a_variable_holds_are_an_error(tmp_path):
    gradients_of = value_and_grad(loss)

    def train(own):
        params, directory = own["params"], job.broadcast_object(tmp_path)
        with podrun.Checkpoints(directory, {"own": own}, every=2) as checkpoints:
            for batch in loader(size=4):
                params = jax.tree.map(jnp.subtract, params, gradients_of(params, batch)[1])
                checkpoints.after_step()

    with pytest.raises(podrun.CheckpointError, match="still holds the weights of the first step"):
        train({"params": PARAMS})


def test_bad_arguments_name_the_fix():
    (batch,), gradients_of = loader(), value_and_grad(loss)
    once = Loader(iter([DATA]), micro_batch_size=2)
    for error, words, call in [
        (TypeError, "give a function", lambda: value_and_grad(3)),
        (TypeError, "podrun.jax.Loader", lambda: gradients_of(PARAMS, DATA)),
        (
            TypeError,
            "outside `jax.jit`",
            lambda: jax.jit(lambda one: gradients_of(one, batch))(1.0),
        ),
        (TypeError, "no mean", lambda: value_and_grad(loss)(PARAMS, jax.random.key(0), batch)),
        (TypeError, "two values", lambda: mean(lambda *_: 1.0)(PARAMS, batch)),
        (TypeError, "is missing", lambda: Loader(DATA, micro_batch_size=2)),
        (ValueError, "the same samples", lambda: loader((np.ones(2), np.ones(3)))),
        (ValueError, "shuffle inside", lambda: loader(iter([DATA]))),
        (ValueError, "make it a tuple", lambda: loader([DATA["x"], DATA["tokens"]])),
        (TypeError, "the batch last", lambda: gradients_of(PARAMS, batch, 0.5)),
        (ValueError, "read only once", lambda: [*once, *once]),
        (ValueError, "leaves nothing", lambda: loader(size=24, drop_last=True)),
    ]:
        with pytest.raises(error, match=words):
            call()


def squares(params, micro_batch):
    return (micro_batch["x"] @ params["weight"]) ** 2


def masked_mean(params, micro_batch):
    return (squares(params, micro_batch) * micro_batch["tokens"]).sum() / micro_batch[
        "tokens"
    ].sum()


@pytest.mark.parametrize("make", [value_and_grad, mean])
@pytest.mark.parametrize(
    "function",
    [
        lambda params, data, _: (squares(params, data).mean(), len(data["x"])),
        lambda params, data, _: (-0.5 * jnp.mean(data["x"] * params["weight"]), len(data["x"])),
        lambda params, data, _: (masked_mean(params, data), data["tokens"].sum()),
    ],
)
def test_a_mean_over_the_counted_samples_is_refused(function, make):
    with pytest.raises(ValueError, match=r"returns a mean .* `mean \* count, count`"):
        make(function)(PARAMS, next(iter(loader())))


@pytest.mark.parametrize(
    ("function", "factor"),
    [
        (lambda params, data, _: (squares(params, data).mean(), 1), 1),
        (
            lambda params, data, _: (squares(params, data).mean() * len(data["x"]), len(data["x"])),
            1,
        ),
        (lambda params, data, _: (squares(params, data).sum() / 2, len(data["x"])), 0.5),
    ],
)
def test_other_means_are_right(function, factor):
    value, _ = value_and_grad(function)(PARAMS, next(iter(loader(size=22))))
    assert value == pytest.approx(factor * float(squares(PARAMS, DATA)[:22].mean()), 1e-5)


def test_a_micro_batch_in_which_nothing_counts_adds_nothing():
    def function(params, micro_batch, _):
        count = micro_batch["tokens"].sum()
        return masked_mean(params, micro_batch) * count, count

    data = DATA | {"tokens": np.where(np.arange(23) < 4, 0, DATA["tokens"])}
    value, gradients = value_and_grad(function)(PARAMS, *loader(data))
    expected, of_whole = jax.value_and_grad(masked_mean)(PARAMS, data)
    assert value == pytest.approx(float(expected), 1e-5)
    np.testing.assert_allclose(gradients["weight"], of_whole["weight"], 1e-5)


def test_a_collective_inside_the_function_is_refused():
    def function(params, micro_batch, key):
        job.barrier()
        return loss(params, micro_batch, key)

    with pytest.raises(ValueError, match="inside the function of a micro-batch"):
        value_and_grad(function)(PARAMS, *loader())
