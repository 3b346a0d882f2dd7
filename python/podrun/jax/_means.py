"""Turns a function of one micro-batch into one of a global batch."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from podrun import _native, _recovery
from podrun._audit.step import Audit
from podrun._training import consistency, evaluation, process, xla, xla_reducer
from podrun._training.batch import Batch, MicroBatch, for_evaluation, inside_micro_batch
from podrun._training.loss_sums import LossOutput, parse
from podrun._training.replica_pool import Bind, ReplicaPool, run_one, seed_words
from podrun._training.reporter import Reporter
from podrun._training.step import sum_type
from podrun._training.weight_history import WeightHistory
from podrun._values.kinds import without_key_type
from podrun.jax import _mean_check, _state, _weights
from podrun.jax._loader import Loader

_DRIFT_FIX = (
    "make them from one seed or pass them through podrun.jax.broadcast, and update them alike"
)


def value_and_grad(
    function: Callable[..., Any], *, accumulation: Literal["exact", "plain"] = "exact"
) -> Callable[..., tuple[Any, ...]]:
    """Returns a function from `(params, batch)` to the global batch's mean loss and its gradients.

    `function(params, micro_batch, key)` returns the loss, *summed* over the micro-batch, and the
    count of samples or tokens in that sum. In place of the loss it may return a dictionary of sums,
    one of them "loss"; the result is then a dictionary of their means. It is compiled by `jax.jit`.

    For a model with state, such as batch norm's, `function(params, state, micro_batch, key)`
    returns the new state as a third value, and so does the result, called with `(params, state,
    batch)`.

    Args:
        accumulation: "plain" keeps only one copy of the gradients for each replica. The bits then
            repeat only with the same number of replicas.
    """
    return _ValueAndGrad(function, accumulation)


def mean(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function from `(params, batches)`, or `(params, state, batches)`, to the mean.

    `function` is as for `value_and_grad`, and a new state is dropped. `batches` is usually a
    `Loader`. Each of its samples counts once.
    """
    return _Mean(function)


class _OverMicroBatches:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(
                f"the first argument is a {type(function).__name__}; give a function from the "
                "parameters, a micro-batch and a key to a sum and a count"
            )
        self._function, self._job = function, _native.members()
        self._pool = ReplicaPool(self._job)
        self._calls, self._reporter = 0, Reporter(self._job)
        self._may_be_mean = True
        process.record_versions(self._job, jax)

    @functools.cached_property
    def _program(self) -> xla.ReplicaFunction:
        """This is lazy, since `jax.distributed.initialize` must precede any use of a device."""
        return xla.ReplicaFunction(self._job, self._micro_batch, is_eager=False)

    def _micro_batch(self, model: Any, own: Any) -> Any:
        raise NotImplementedError

    def _output(self, model: Any, own: Any) -> tuple[LossOutput, Any]:
        """Returns the function's output, and a list with the new state if the model has one."""
        data, words = own
        key = jax.random.fold_in(jax.random.key(words[0]), words[1])
        with inside_micro_batch():
            returned = self._function(*model, data, key)
        if len(model) == 2 and isinstance(returned, tuple | list) and len(returned) == 3:
            return parse(returned[:2]), [returned[2]]
        return parse(returned), []

    def _loss_and_count(self, model: Any, data: Any) -> tuple[Any, Any]:
        output = self._output(model, (data, seed_words(0)))[0]
        return output.sums.get(None, output.sums.get("loss", 0)), output.weight

    def _bind(self, model: Any, batch: Batch) -> Bind:
        if self._may_be_mean and (own := next(iter(batch._micro_batches.values()), None)):
            _mean_check.check(self._loss_and_count, model, own.data)
            self._may_be_mean = False
        bind = self._program.with_shared(model)
        return lambda replica, one: bind(replica, (one.data, seed_words(one.seed)))

    def _check(self, model: tuple[Any, ...]) -> None:
        leaves = jax.tree.leaves(model)
        if len(model) not in (1, 2) or any(isinstance(leaf, Batch | Loader) for leaf in leaves):
            raise TypeError(
                "give the parameters, then the state if there is one, and the batch last; any "
                "other value goes into the state"
            )
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "this call waits for other instances, and cannot be traced; call it outside "
                "`jax.jit`, which it applies to your function by itself"
            )
        self._calls += 1
        if self._calls == 1:
            consistency.check_versions(self._job, "JAX", jax.__version__)
            consistency.check_models(self._job, _weights.describe(model))
        if consistency.is_due(self._calls):
            consistency.check_weights(self._job, map(without_key_type, leaves), _DRIFT_FIX)


class _ValueAndGrad(_OverMicroBatches):
    def __init__(self, function: Callable[..., Any], accumulation: str) -> None:
        process.refuse_sharding("JAX")
        super().__init__(function)
        _recovery.forbid_in_place("the program trains with JAX")
        self._steps = xla_reducer.steps(self._job, accumulation)
        self._history = WeightHistory(self._job)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        model = arguments[:-1]
        self._check(model)
        if self._calls == 1:
            _state.check(model)
        batch = _check_batch(arguments[-1])
        batch._begin_use(is_training=True, weight=next(iter(jax.tree.leaves(model[0])), None))
        self._history.before_step(one for one in jax.tree.leaves(model[0]) if hasattr(one, "shape"))
        return _recovery.on_batch(batch, lambda: self._step(model, batch), is_training=True)

    def _step(self, model: tuple[Any, ...], batch: Batch) -> tuple[Any, ...]:
        bind, own = self._bind(model, batch), batch._seeded_micro_batches()
        step = functools.partial(self._try_step, model, batch, bind, own, Audit(self._job, batch))
        while (results := step()) is None:
            pass
        return results

    def _try_step(
        self, model: Any, batch: Batch, bind: Bind, own: dict[int, MicroBatch], audit: Audit
    ) -> tuple[Any, ...] | None:
        """Returns None if the step must be made again."""
        leaves, num_parameters = jax.tree.leaves(model), len(jax.tree.leaves(model[0]))
        templates = [leaf if isinstance(leaf, jax.Array) else jax.typeof(leaf) for leaf in leaves]
        shapes = [tuple(one.shape) for one in templates]
        with self._steps.begin(batch, shapes, sum_type(templates)) as step:
            watched = audit.watch(step.submit, own.values())

            def submit(index: int, result: Any) -> None:
                if not result:
                    return watched(index, None)
                output, values = result
                step.losses.add(output)
                if xla.is_on_gpu() or output.weight == 0:
                    values = _without_nans_if_empty(values, output.weight)
                watched(index, dict(enumerate(values)))

            self._pool.run(batch, bind, submit, own=own)
            totals = step.finish()
            if not audit.passes(functools.partial(run_one, bind, submit)):
                return None
            gradients = step.quotients(range(num_parameters), totals.weight)
            changes = step.quotients(range(num_parameters, len(shapes)), totals.num_micro_batches)
        self._reporter.step(totals.means)
        return totals.means, *_as_pytrees(model, gradients, changes)

    def _micro_batch(self, model: Any, own: Any) -> Any:
        def loss(parameters: Any) -> Any:
            output, states = self._output((parameters, *model[1:]), own)
            return jnp.reshape(output.loss, ()), (output, states)

        gradients, (output, states) = jax.grad(loss, has_aux=True)(model[0])
        if len(states) != len(model[1:]):
            raise TypeError("the function takes a state; return the new one after the count")
        dtype = sum_type(jax.tree.leaves(model))
        changes = _state.changes(model[1], states[0], dtype) if states else []
        return output, [one.astype(dtype) for one in jax.tree.leaves(gradients)] + changes


def _check_batch(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"the batch is a {type(batch).__name__}; take batches from a podrun.jax.Loader"
        )
    return batch


@jax.jit
def _without_nans_if_empty(values: list[Any], count: Any) -> list[Any]:
    """A mean of nothing, times its count of 0, is NaN."""
    return [jnp.where(jnp.isnan(one) & jnp.all(count == 0), 0, one) for one in values]


@jax.jit
def _as_pytrees(model: Any, gradients: list[Any], changes: list[Any]) -> list[Any]:
    """Returns the gradients, and any new state. It is compiled, since `device_put` is slow."""
    parameters, structure = jax.tree.flatten(model[0])
    typed = [one.astype(of.dtype) for one, of in zip(gradients, parameters, strict=True)]
    states = [_state.changed(state, changes) for state in model[1:]]
    return [jax.tree.unflatten(structure, typed), *states]


class _Mean(_OverMicroBatches):
    def __call__(self, *arguments: Any) -> Any:
        model = arguments[:-1]
        self._check(model)
        batches: Iterable[Batch] = arguments[-1]

        def compute(batch: Batch) -> list[LossOutput]:
            found: list[LossOutput] = []
            self._pool.run(batch, self._bind(model, batch), lambda _, one: found.append(one))
            return found

        checked = map(_check_batch, for_evaluation(batches))
        means = evaluation.means(self._job, checked, compute, jax.device_get)
        self._reporter.result(means, "eval_")
        return means

    def _micro_batch(self, model: Any, own: Any) -> Any:
        return self._output(model, own)[0]
