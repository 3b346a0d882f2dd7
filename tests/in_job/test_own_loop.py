"""A loop of the user's own, with its own `loss.backward()`. Three instances."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassAUROC

import podrun.torch
from podrun.torch import Loader, Replicas

job = podrun.torch.init()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def network():
    """Its second layer is large enough to be summed during the backward pass."""
    return nn.Sequential(nn.Linear(6, 128), nn.Tanh(), nn.Linear(128, 128), nn.Linear(128, 4))


def samples(count=21):
    return torch.randn(count, 6), torch.randint(4, (count,))


def loader_of(*tensors, micro=2):
    size = -(-len(tensors[0]) // micro) * micro
    return Loader(TensorDataset(*tensors), global_batch_size=size, micro_batch_size=micro)


def assert_same_gradients(model, plain):
    for own, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(own.grad, expected.grad)


@pytest.mark.parametrize("count", [24, 21, 1])
def test_it_matches_plain_pytorch_on_the_whole_batch(count):
    plain, (inputs, labels) = copy.deepcopy(model := network()), samples(count)
    replicas, loader = Replicas(model), loader_of(inputs, labels)
    # The second step submits early, and adds to the gradients of the first.
    for batch in (*loader, *loader):
        step = replicas.micro_batches(batch)
        for own_inputs, own_labels in step:
            loss = F.cross_entropy(model(own_inputs), own_labels)
            loss.backward()
            step.log(loss=loss, label=own_labels.float().mean())
        expected = F.cross_entropy(plain(inputs), labels)
        expected.backward()
        assert_same_gradients(model, plain)
        assert step.means == pytest.approx(
            {"loss": expected.item(), "label": labels.float().mean().item()}
        )
    assert job.all_gather_object(step.means) == [step.means] * 3


def test_a_count_of_tokens_weighs_the_micro_batches():
    plain, (inputs, labels) = copy.deepcopy(model := network()), samples()
    labels[:5] = -100
    (batch,) = loader_of(inputs, labels)
    step = Replicas(model).micro_batches(batch, count=lambda data: (data[1] >= 0).sum())
    for own_inputs, own_labels in step:
        (loss := F.cross_entropy(model(own_inputs), own_labels)).backward()
        step.log(loss=loss)
    (expected := F.cross_entropy(plain(inputs), labels)).backward()
    assert_same_gradients(model, plain)
    assert step.means["loss"] == pytest.approx(expected.item())


def test_a_draw_from_an_own_generator_gets_a_warning(capfd):
    model, noise = network(), torch.Generator()
    (batch,) = loader_of(*samples())
    for inputs, labels in Replicas(model).micro_batches(batch):
        F.cross_entropy(model(inputs + torch.randn(6, generator=noise)), labels).backward()
    assert ("draws from noise, a generator" in capfd.readouterr().err) == (job.instance == 0)


def twice(model, inputs, labels):
    F.cross_entropy(model(inputs), labels).backward()
    model(inputs).square().mean().backward()


def reentrant(model, inputs, labels):
    hidden = model[0](inputs)
    for _ in range(2):
        hidden = checkpoint(model[2], hidden, use_reentrant=True)
    F.cross_entropy(model[3](hidden), labels).backward()


@pytest.mark.parametrize("body", [twice, reentrant])
def test_a_gradient_may_come_in_several_passes(body):
    plain, data = copy.deepcopy(model := network()), samples()
    replicas, loader = Replicas(model), loader_of(*data)
    for batch in (*loader, *loader, *loader):
        for micro_batch in replicas.micro_batches(batch):
            body(model, *micro_batch)
        body(plain, *data)
    assert_same_gradients(model, plain)


def test_a_gradient_that_is_kept_is_never_overwritten():
    replicas, kept = Replicas(model := network()), []
    for batch in Loader(TensorDataset(*samples(24)), global_batch_size=8, micro_batch_size=2):
        model.zero_grad()
        for inputs, labels in replicas.micro_batches(batch):
            F.cross_entropy(model(inputs), labels).backward()
        kept.append((model[2].weight.grad, model[2].weight.grad.clone()))
    assert all(torch.equal(*pair) for pair in kept)
    assert not torch.equal(kept[0][0], kept[1][0])


def test_the_other_half_of_a_gan_is_left_as_it_was():
    critic, generator = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), network()
    replicas, _ = Replicas(generator), Replicas(critic)
    (batch,) = loader_of(*samples(24))
    for inputs, _ in replicas.micro_batches(batch):
        critic(generator(inputs)).square().mean().backward()
    assert generator[0].weight.grad is not None
    assert critic[0].weight.grad is None
    assert critic[1].num_batches_tracked == 0


def test_a_metric_gets_the_samples_of_all_instances():
    model, (inputs, labels), metric = network(), samples(), MulticlassAUROC(4)
    (batch,) = loader_of(inputs, labels)
    for own_inputs, own_labels in Replicas(model).micro_batches(batch):
        metric.update(logits := model(own_inputs), own_labels)
        F.cross_entropy(logits, own_labels).backward()
    assert metric.compute() == MulticlassAUROC(4)(model(inputs), labels)


def test_zero_grad_inside_the_loop_is_refused():
    replicas, loader = Replicas(model := network()), loader_of(*samples())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        for inputs, labels in replicas.micro_batches(batch):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    step(*loader)
    with pytest.raises(ValueError, match="call `zero_grad` above the loop"):
        step(*loader)


def test_a_backward_pass_below_the_loop_is_refused():
    replicas, (batch,) = Replicas(model := network()), loader_of(*samples())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = [F.cross_entropy(model(x), y) for x, y in replicas.micro_batches(batch)]
    # A step without any gradient is allowed.
    optimizer.step()
    sum(losses).backward()
    with pytest.raises(ValueError, match="call it inside that loop"):
        optimizer.step()


def test_an_operation_without_a_deterministic_kernel_runs_and_is_named(capfd):
    (batch,), model = loader_of(*samples()), network()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for inputs, _ in Replicas(model).micro_batches(batch):
            model(inputs.put_(torch.tensor([0]), torch.ones(1))).sum().backward()
    is_named = "warning: PyTorch has no deterministic kernel for put_" in capfd.readouterr().err
    assert is_named == (job.instance == 0)


def test_a_scaler_works_on_an_instance_without_a_micro_batch():
    model, (batch,), scaler = network(), loader_of(*samples(2)), torch.GradScaler("cpu")
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model[0].bias.clone()
    for inputs, labels in Replicas(model).micro_batches(batch):
        scaler.scale(F.cross_entropy(model(inputs), labels)).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model[0].bias, before - 0.1 * model[0].bias.grad)
