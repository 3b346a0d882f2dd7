"""The two replicas of one instance: when they run at once, and what the user is told."""

import random
import threading

import pytest
import torch
from torch import nn

import podrun.torch
from podrun.torch import Loader, Replicas

LOADER = Loader(torch.randn(16, 3), global_batch_size=8, micro_batch_size=2)
BATCH = next(iter(LOADER))


def squares(model, inputs):
    return model(inputs).square().sum(), len(inputs)


def threads_of(model, before=lambda: None, **options):
    threads = set()

    def loss(model, inputs):
        threads.add(threading.get_ident())
        before()
        return squares(model, inputs)

    Replicas(model, **options).backward(loss, BATCH)
    return len(threads)


def test_they_run_at_once():
    """Each waits for the other in every micro-batch, which could not be done in turn."""
    meeting, is_trial = threading.Barrier(2, timeout=60), True

    def loss(model, inputs):
        if not is_trial:
            meeting.wait()
        return squares(model, inputs)

    replicas = Replicas(nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()))
    replicas.backward(loss, BATCH)
    is_trial = False
    replicas.backward(loss, BATCH)
    assert threads_of(nn.Linear(3, 1)) == 2
    assert threads_of(nn.Linear(3, 1), concurrent=False) == 1


def test_a_compiled_model_runs_in_turn_with_a_note(capfd):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    assert threads_of(torch.compile(model, backend="aot_eager")) == 1
    assert "replicas run in turn, because the model is compiled" in capfd.readouterr().err
    assert model[1].num_batches_tracked == 1


def test_every_shape_is_compiled_on_its_own_however_many_there_are():
    shapes = []

    def backend(graph, inputs):
        shapes.extend(one.shape for one in inputs if not isinstance(one, nn.Parameter))
        return graph

    replicas = Replicas(torch.compile(nn.Sequential(nn.Linear(3, 1)), backend=backend))
    for rows in range(2, 14):
        replicas.backward(lambda model, _, rows=rows: squares(model, torch.ones(rows, 3)), BATCH)
    assert set(shapes) == {(rows, 3) for rows in range(2, 14)}


def test_a_forward_hook_makes_them_run_in_turn(capfd):
    model, features = nn.Linear(3, 1), []
    model.register_forward_hook(lambda *seen: features.append(seen))
    assert threads_of(model) == 1
    assert "in turn, because the model has a forward hook" in capfd.readouterr().err


def test_a_shared_generator_makes_them_run_in_turn(capfd):
    assert threads_of(nn.Linear(3, 1), random.random) == 1
    assert "in turn, because the function draws from Python's `random`" in capfd.readouterr().err


def test_a_step_with_a_draw_that_the_trial_missed_is_repeated_in_turn():
    batch = Loader(torch.arange(8.0)[:, None], global_batch_size=8, micro_batch_size=2, seed=1)

    def loss(model, inputs):
        return model(inputs).sum() * (random.random() if inputs[0] else 1), len(inputs)

    def result(**options):
        model = nn.Linear(1, 1)
        batch.set_epoch(0)
        Replicas(model, **options).backward(loss, next(iter(batch)))
        return model.weight.grad.item()

    assert result() == result(concurrent=False) != 3.5


@pytest.mark.parametrize("first_row", [0, 4])
def test_scratch_space_that_threads_would_share_makes_them_run_in_turn(first_row):
    loader = Loader(torch.arange(8.0)[:, None], global_batch_size=8, micro_batch_size=2)
    model, scratch, threads = nn.Linear(1, 1), {"output": None}, set()

    def loss(model, inputs):
        threads.add(threading.get_ident())
        if inputs[0] < first_row:
            return model(inputs).sum(), len(inputs)
        scratch["output"] = model(inputs)
        return scratch["output"].sum(), len(inputs)

    Replicas(model).backward(loss, next(iter(loader)))
    assert (len(threads), model.weight.grad.item()) == (1, 3.5)


def test_a_layer_that_keeps_its_output_for_the_loss_runs_at_once():
    class Layer(nn.Linear):
        def forward(self, inputs):
            self.output = super().forward(inputs)
            return self.output

    assert threads_of(nn.utils.weight_norm(Layer(3, 1))) == 2


def test_changes_to_the_model_between_steps_reach_both():
    model = nn.Sequential(nn.Linear(3, 1))
    replicas = Replicas(model)
    assert replicas.backward(squares, BATCH) > 0
    model.append(nn.Dropout(1.0))
    assert replicas.backward(squares, BATCH) == 0
    model.eval()
    assert replicas.backward(squares, BATCH) > 0


@pytest.mark.parametrize("failing_call", range(4))
def test_a_job_of_one_instance_goes_on_after_an_exception(failing_call):
    model, calls = nn.BatchNorm1d(3), iter(range(100))

    def loss(model, inputs):
        result = squares(model, inputs)
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        return result

    replicas = Replicas(model)
    with pytest.raises(KeyboardInterrupt):
        replicas.backward(loss, BATCH)
    assert (model.weight.grad, model.num_batches_tracked) == (None, 0)
    replicas.backward(loss, BATCH)
    assert model.num_batches_tracked == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: model(x).sum(), "return two values"),
        (lambda model, x: (model(x), 2), r"sum is of shape \[2, 1\]; it must be one number"),
        (lambda model, x: (model(x).sum(), None), "count is None"),
        (lambda model, x: (model(x).sum().item(), 2), "without `item`"),
        (lambda model, x: ({"error": model(x).sum()}, 2), 'one must be named "loss"'),
        (torch.ones(()), "give a function"),
    ],
)
def test_a_wrong_function_is_told_what_to_return(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Replicas(nn.Linear(3, 1)).backward(function, BATCH)


def test_batches_come_from_the_loader_and_stay_whole():
    with pytest.raises(TypeError, match="cannot be unpacked"):
        _inputs, _labels = BATCH
    with pytest.raises(TypeError, match="take batches from a podrun"):
        Replicas(nn.Linear(3, 1)).backward(squares, torch.ones(2, 3))


def test_the_thread_count_is_the_setting_and_not_the_cores():
    counts = set()
    threads_of(nn.Linear(3, 1), lambda: counts.add(torch.get_num_threads()))
    assert counts == {podrun.init().threads_per_replica} == {1}
