"""`available_memory_proportion`, on one instance with one replica or more."""

import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import podrun.torch
from podrun.torch import Loader, Replicas, weights_hash

job = podrun.init()
WIDTH, MICRO_SIZE, DEPTH = 32, 64, 6
TENSOR_BYTES = 4 * WIDTH * MICRO_SIZE


@pytest.fixture(autouse=True)
def _room_for_100_tensors(monkeypatch):
    monkeypatch.setenv("PODRUN_MEMORY_LIMIT", str(100 * TENSOR_BYTES * job.num_replicas))


def network():
    def block():
        linear = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
        return nn.Sequential(linear, nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(DEPTH)))


def loader():
    data = torch.randn(4 * MICRO_SIZE, WIDTH)
    return Loader(data, global_batch_size=4 * MICRO_SIZE, micro_batch_size=MICRO_SIZE)


def squares(model, inputs):
    return model(inputs).square().sum(), len(inputs)


def trained(function, proportion, seed=0):
    """The weights and statistics, and how often the function was called."""
    torch.manual_seed(seed)
    model, batches, calls = network(), loader(), []
    replicas = Replicas(model, available_memory_proportion=proportion)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        replicas.backward(lambda *given: calls.append(0) or function(*given), *batches)
        optimizer.step()
    assert model[0][1].num_batches_tracked == 2
    return weights_hash(model), len(calls)


def changes_its_input(model, inputs):
    return squares(model, inputs.mul_(2))


def draws_from_python(model, inputs):
    return squares(model, inputs * random.random())


def casts(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return squares(model, inputs)


def differentiates(model, inputs):
    outputs = model(inputs.requires_grad_())
    (slope,) = torch.autograd.grad(outputs.square().sum(), inputs, create_graph=True)
    return slope.square().sum(), len(inputs)


def checkpoints(model, inputs):
    last = nn.Sequential(nn.Dropout(), nn.Tanh())
    return checkpoint(last, model(inputs), use_reentrant=False).sum(), len(inputs)


@pytest.mark.parametrize(
    "function", [squares, changes_its_input, draws_from_python, casts, differentiates, checkpoints]
)
def test_less_memory_costs_passes_and_changes_no_bit(function):
    hashes, calls = zip(*(trained(function, one) for one in (None, 0.12, 0.07)), strict=True)
    assert len(set(hashes)) == 1
    assert hashes[0] != trained(function, None, seed=1)[0]
    assert 8 == calls[0] < calls[1] < calls[2]


def test_an_operation_that_saves_a_tensor_before_it_fills_it_is_not_cut_short():
    def gradient(proportion):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(nn.RReLU(0.8, 1.2) for _ in range(12)))
        Replicas(model, available_memory_proportion=proportion).backward(squares, *loader())
        return model[0].weight.grad.tolist()

    assert gradient(0.07) == gradient(0.08) == gradient(0.1) == gradient(None)


def test_a_piece_in_which_nothing_counts_does_not_spoil_the_mean():
    def positive(model, inputs):
        return inputs[inputs > 0].mean() * (inputs > 0).sum(), (inputs > 0).sum()

    batches = Loader(torch.tensor([[3.0], [0], [0], [1]]), global_batch_size=4, micro_batch_size=4)
    assert Replicas(nn.ReLU(), available_memory_proportion=1e-9).evaluate(positive, batches) == 2


def test_what_fits_is_computed_once():
    assert trained(squares, 0.9) == trained(squares, None)


def peak_of(run, proportion):
    """The most outputs of layers that were alive at once for one micro-batch, in tensors."""
    most = 0

    class Watched(nn.Tanh):
        def forward(self, inputs):
            nonlocal most
            alive.add((outputs := super().forward(inputs)).untyped_storage())
            most = max(most, sum(one.nbytes() for one in alive) / TENSOR_BYTES)
            return outputs

    alive = weakref.WeakSet()
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Watched() for _ in range(60))).eval()
    replicas = Replicas(model, available_memory_proportion=proportion, concurrent=False)
    getattr(replicas, run)(squares, *loader())
    return most


def test_training_stays_within_the_proportion():
    assert peak_of("backward", None) == 60
    assert 25 < peak_of("backward", 0.5) <= 50
    assert 4 < peak_of("backward", 0.1) <= 10


def test_inference_stays_within_the_proportion():
    assert peak_of("evaluate", None) == peak_of("evaluate", 0.5) == 2
    assert 0 < peak_of("evaluate", 0.01) <= 1


def test_inference_in_pieces_counts_each_sample_once():
    data = [(torch.full((WIDTH,), float(index)), f"name {index}") for index in range(150)]
    batches, sizes = Loader(data, global_batch_size=128, micro_batch_size=MICRO_SIZE), set()

    def total(model, micro_batch):
        inputs, names = micro_batch
        assert list(names) == [f"name {int(row[0])}" for row in inputs]
        sizes.add(len(inputs))
        return model(inputs)[:, 0].sum(), len(inputs)

    replicas = Replicas(nn.ReLU(), available_memory_proportion=0.005)
    assert replicas.evaluate(total, batches) == 149 / 2
    assert 2 < max(sizes) <= MICRO_SIZE / 2


def test_what_cannot_be_cut_into_pieces_is_said(capfd):
    replicas = Replicas(network(), available_memory_proportion=0.01)
    replicas.evaluate(squares, loader())
    assert "batch norm in training mode needs whole micro-batches" in capfd.readouterr().err
    sizes = {"global_batch_size": 8, "micro_batch_size": 4}
    by_column = Loader(torch.ones(8, 5), **sizes, collate_fn=lambda rows: torch.stack(rows, 1))
    assert Replicas(nn.ReLU(), available_memory_proportion=1e-6).evaluate(squares, by_column) == 4
    assert "cannot work in pieces" in capfd.readouterr().err


def test_a_proportion_that_cannot_be_met_is_said(capfd):
    assert trained(squares, 0.01)[0] == trained(squares, None)[0]
    assert "about 0.07 of the memory at the least" in capfd.readouterr().err


@pytest.mark.parametrize("proportion", [0, -1, 1.5, float("nan"), "0.5"])
def test_a_bad_proportion_is_refused(proportion):
    with pytest.raises(ValueError, match="give a number above 0, up to 1"):
        Replicas(network(), available_memory_proportion=proportion)


def test_a_function_that_does_not_repeat_itself_is_refused():
    own = torch.Generator()
    with pytest.raises(ValueError, match="computed other values when it ran again"):
        trained(lambda model, x: squares(model, x + torch.rand(x.shape, generator=own)), 0.1)


def test_a_change_in_place_of_what_the_backward_pass_needs_is_still_an_error():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        trained(lambda model, x: (model(x).exp().add_(1).sum(), len(x)), 0.9)
