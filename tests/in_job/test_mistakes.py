"""Functions that are written as for plain PyTorch or DDP give the right result, or an error.

An error inside a step ends a job of several instances, so this runs on one.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import podrun.torch
from podrun.torch import Loader, Replicas

job = podrun.torch.init()
torch.manual_seed(0)
INPUTS, LABELS = torch.randn(16, 4), torch.randint(4, (16,))


def batch(labels=LABELS):
    return next(
        iter(Loader(TensorDataset(INPUTS, labels), global_batch_size=16, micro_batch_size=4))
    )


def function_of(loss):
    return lambda model, data: loss(model(data[0]), data[1])


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: (F.cross_entropy(out, y), len(y)),
        lambda out, y: (F.cross_entropy(out, y, label_smoothing=0.1), (y >= 0).sum()),
        lambda out, y: ({"loss": F.mse_loss(out, out.detach() + 1)}, len(y)),
        lambda out, y: (-out.sin().mean() + 0.1 * out.square().mean(), len(y)),
        lambda out, y: (out.square().sum() / len(y), len(y)),
    ],
)
def test_a_mean_over_the_counted_samples_is_refused(loss):
    with pytest.raises(ValueError, match=r"returns a mean .* `mean \* count, count`"):
        Replicas(nn.Linear(4, 4)).backward(function_of(loss), batch())


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: (F.cross_entropy(out, y), 1),
        lambda out, y: (F.cross_entropy(out, y) * len(y), len(y)),
        lambda out, y: (out.square().mean(1).sum(), len(y)),
        # These divide by 4, which is also the count.
        lambda out, y: (out.square().sum(0).mean(), len(y)),
        lambda out, y: (out.square().sum() / out.shape[1], len(y)),
    ],
)
def test_other_means_give_the_loss_of_the_whole_batch(loss):
    model = nn.Sequential(nn.Linear(4, 4))
    mean = Replicas(model).backward(function_of(loss), batch())
    total, count = loss(model(INPUTS), LABELS)
    assert mean == pytest.approx(total.item() / count)


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_micro_batch_in_which_nothing_counts_adds_nothing(by_hand):
    model, labels = nn.Linear(4, 5000), LABELS.index_fill(0, torch.arange(4, 8), -100)

    def loss(out, y):
        count = (y >= 0).sum()
        if by_hand:
            return (out.square().mean(1) * (y >= 0)).sum() / count * count, count
        return F.cross_entropy(out, y) * count, count

    plain, replicas = copy.deepcopy(model), Replicas(model)
    expected = loss(plain(INPUTS), labels)[0] / 12
    expected.backward()
    assert replicas.backward(function_of(loss), batch(labels)) == pytest.approx(expected.item())
    assert replicas.evaluate(function_of(loss), batch(labels)) == pytest.approx(expected.item())
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)


def test_a_loss_with_a_count_of_zero_still_counts_if_it_is_a_number():
    function = function_of(lambda out, y: (out.sum() * 0 + 1, (y >= 0).sum()))
    labels = LABELS.index_fill(0, torch.arange(4, 8), -100)
    assert Replicas(nn.Linear(4, 4)).backward(function, batch(labels)) == 4 / 12


@pytest.fixture(scope="module")
def groups():
    dist.init_process_group("podrun")
    yield {"podrun": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    dist.destroy_process_group()


@pytest.mark.parametrize("call", ["backward", "evaluate"])
@pytest.mark.parametrize("back_end", ["job", "podrun", "gloo"])
def test_a_collective_inside_the_function_is_refused(back_end, call, groups):
    def gather(out):
        if back_end == "job":
            return job.all_gather(out.detach())
        return torch.cat(torch.distributed.nn.all_gather(out, groups[back_end]))

    function = function_of(lambda out, y: (out.sum() + gather(out).sum(), len(y)))
    with pytest.raises(ValueError, match="inside the function of a micro-batch"):
        getattr(Replicas(nn.Linear(4, 4)), call)(function, batch())
    assert gather(torch.ones(1)).sum() == job.num_instances


@pytest.mark.parametrize("set_to_none", [True, False])
def test_sparse_adam_trains_as_in_pytorch(set_to_none):
    model = nn.ModuleList([nn.Embedding(9, 4, sparse=True) for _ in range(2)])
    replicas, plain = Replicas(model), copy.deepcopy(model)
    optimizers = [torch.optim.SparseAdam(one.parameters(), 0.1) for one in (model, plain)]
    # Row 1 is left out later, and row 2 is looked up with a gradient of zero.
    rows = torch.tensor([[1, 2, 3, 4, 5, 5], [0, 3, 3, 4, 6, 2], [7, 3, 3, 2, 6, 0]])
    weights = torch.tensor([[1.0] * 6, [1, 1, 1, 1, 1, 0], [1.0] * 6])

    def loss(model, data):
        return model[0](data[0]).square().sum(1) @ data[1], len(data[0])

    data = TensorDataset(rows.flatten(), weights.flatten())
    for step, one in enumerate(Loader(data, global_batch_size=6, micro_batch_size=2)):
        replicas.backward(loss, one)
        (loss(plain, (rows[step], weights[step]))[0] / 6).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def train(model, function, others=()):
    optimizer = torch.optim.SGD([*model.parameters(), *others], 0.1)
    (rows,) = Loader(INPUTS[:12, :3], global_batch_size=12, micro_batch_size=2)
    Replicas(model).backward(function, rows)
    optimizer.step()


def with_a_queue(model, rows):
    model.queue[model.place : model.place + len(rows)] = rows
    model.place = (model.place + len(rows)) % len(model.queue)
    return model(rows).sum(), len(rows)


def with_a_place_that_is_read(model, rows):
    model.place = (model.place + len(rows)) % 5
    return model(rows * model.place).sum(), len(rows)


def with_a_growing_bank(model, rows):
    model.queue = torch.cat([model.queue, rows])
    return model(model.queue).sum(), len(rows)


def with_a_hidden_state(model, rows):
    model.hidden = model(rows) + model.hidden.detach()
    return model.hidden.sum(), len(rows)


def with_a_running_mean(model, rows):
    model.count += len(rows)
    model.mean = model.mean + (rows - model.mean).sum(0) / model.count
    return model(rows).sum(), len(rows)


def with_a_list(model, rows):
    model.bank.append(rows)
    return model(torch.cat(model.bank)).sum(), len(rows)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (with_a_queue, "adds to model.place in every call"),
        (with_a_place_that_is_read, "adds to model.place in every call"),
        (with_a_growing_bank, "adds to model.queue in every call"),
        (with_a_running_mean, "adds to model.count in every call.*keep plain sums"),
        (with_a_hidden_state, "changes model.hidden, and its next call reads that"),
        (with_a_list, r"changes model.bank\[...\], and its next call reads that"),
    ],
)
def test_state_that_has_no_mean_is_refused(function, message):
    model = nn.Linear(3, 1)
    model.queue, model.place, model.hidden, model.bank = torch.ones(24, 3), 0, torch.ones(()), []
    model.count, model.mean = 0.0, torch.zeros(3)
    with pytest.raises(NotImplementedError, match=message):
        train(model, function)


@pytest.mark.parametrize("retains", [False, True])
def test_a_function_that_calls_backward_itself_is_refused(retains):
    def function(model, micro_batch):
        (loss := model(micro_batch[0]).square().sum()).backward(retain_graph=retains)
        return loss, 1

    with pytest.raises(ValueError, match="calls `backward` itself"):
        Replicas(nn.Linear(4, 4)).backward(function, batch())


def test_a_trained_parameter_without_a_name_is_refused():
    hidden = [nn.Parameter(torch.ones(3))] * 100
    with pytest.raises(NotImplementedError, match=r"shape \[3\].*make it an attribute"):
        train(nn.Linear(3, 1), lambda model, x: (model(x * hidden[0]).sum(), len(x)), hidden[:1])


TEACHER = nn.Linear(2, 2).requires_grad_(False)


def own_loop(body, model=None, steps=1, **options):
    """Runs `body(model, optimizer, inputs, step)` on each micro-batch, until it returns True."""
    model = model or nn.Linear(128, 128)
    optimizer, replicas = torch.optim.SGD(model.parameters(), 0.1), Replicas(model, **options)
    loader = Loader(torch.randn(8 * steps, 128), global_batch_size=8, micro_batch_size=2)
    for step, batch in enumerate(loader):
        optimizer.zero_grad()
        for inputs in replicas.micro_batches(batch):
            model(inputs).mean().backward()
            if body(model, optimizer, inputs, step):
                break
        optimizer.step()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, optimizer, *rest: optimizer.step(), "move that line, and clipping, below"),
        (lambda *_: True, "was left early"),
        (lambda *_: podrun.init().barrier(), "a collective call was made inside"),
        (lambda model, *_: model.register_buffer("mean", torch.ones(1)), "changes model.mean"),
        (lambda model, *_: model.bias.data.mul_(0.9) is None, "changes model.bias, as often"),
        (lambda *_: TEACHER.bias.data.mul_(0.9) is None, "frozen bias of a Linear outside"),
        (lambda model, _, x, step: step and model(x).sum().backward(), "pass overlap=False"),
    ],
    ids=range(7),
)
def test_what_would_make_an_own_loop_train_wrongly(body, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        own_loop(body, steps=2)


def test_an_own_loop_with_a_trained_parameter_outside_the_model():
    temperature = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([temperature], 0.1)
    optimizer.step()
    with pytest.raises(NotImplementedError, match=r"shape \[3\] that is not in the model"):
        own_loop(lambda *_: temperature.sum().backward())


def test_an_own_loop_has_no_memory_budget():
    with pytest.raises(ValueError, match="drop them, or use `backward`"):
        own_loop(lambda *_: None, available_memory_proportion=0.5)


def test_a_batch_loss_on_outputs_that_do_not_repeat():
    generator = torch.Generator()
    (batch,) = Loader(torch.randn(8, 4), global_batch_size=8, micro_batch_size=2)
    with pytest.raises(ValueError, match="gave other outputs when it ran again"):
        Replicas(nn.Linear(4, 4)).backward(
            lambda model, x: model(x) * torch.rand(4, generator=generator),
            batch,
            batch_loss=lambda _, outputs: outputs.std(),
        )


def test_a_batch_loss_on_objects_that_hide_their_tensors():
    (batch,) = Loader(torch.randn(8, 4), global_batch_size=8, micro_batch_size=2)
    with pytest.raises(TypeError, match="SimpleNamespace with a tensor inside"):
        Replicas(nn.Linear(4, 4)).backward(
            lambda model, x: (model(x), [SimpleNamespace(row=one) for one in model(x)]),
            batch,
            batch_loss=lambda _, outputs: outputs[0].std() + outputs[1][0].row.sum(),
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda model, x: model(x).sum(), "output is one number"),
        (lambda model, x: (model(x), len(x)), r"output\[1\] is a int"),
        (lambda model, x: [model(x), x, x], "12 rows for 8 samples; .* as a tuple"),
    ],
    ids=range(3),
)
def test_predictions_that_are_not_by_sample(function, message):
    loader = Loader(torch.randn(8, 4), global_batch_size=8, micro_batch_size=2)
    with pytest.raises((TypeError, ValueError), match=message):
        Replicas(nn.Linear(4, 4)).predict(function, loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give global_batch_size and micro_batch_size, or else"),
        ({"batch_sampler": [[0]]}, "give it with micro_batches_per_step"),
        ({"batch_sampler": [[0]], "micro_batches_per_step": 1, "shuffle": True}, "and without"),
        ({"batch_sampler": [0, 1], "micro_batches_per_step": 1}, "gave 0; each micro-batch"),
        ({"batch_sampler": [[0], []], "micro_batches_per_step": 1}, "with at least one"),
    ],
    ids=range(5),
)
def test_a_batch_sampler_that_cannot_be_used(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Loader(range(4), **options))


@pytest.mark.parametrize(
    ("habit", "answer"),
    [
        (lambda: job.rank, "`instance`"),
        (lambda: job.world_size, "`num_instances`"),
        (lambda: job.local_rank, "LOCAL_RANK"),
        (lambda: Loader(TensorDataset(INPUTS), batch_size=4), "micro_batch_size"),
        (lambda: batch().to("cpu"), "needs no move"),
        (lambda: batch().items(), "micro_batches"),
        (lambda: Replicas(nn.Linear(4, 4))(INPUTS), "call the model itself"),
    ],
)
def test_a_habit_from_ddp_is_answered_with_our_word(habit, answer):
    with pytest.raises((AttributeError, TypeError), match=answer):
        habit()
