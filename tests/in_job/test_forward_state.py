"""What the function changes, or trains outside the model, ends as on the whole batch at once."""

import copy
import itertools
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score

import podrun.torch
from podrun._training import messages
from podrun.torch import Loader, Replicas

job = podrun.torch.init()
ROWS = torch.arange(72.0).view(24, 3).sin()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def batches(data=ROWS, micro=2):
    return Loader(data, global_batch_size=12, micro_batch_size=micro)


def train(model, function, others=(), micro=2):
    """Beside `train_plainly`."""
    replicas = Replicas(model)
    optimizer = torch.optim.SGD([*model.parameters(), *others], 0.1)
    for batch in batches(micro=micro):
        optimizer.zero_grad()
        replicas.backward(function, batch)
        optimizer.step()
    return replicas


def train_plainly(model, function, others=()):
    optimizer = torch.optim.SGD([*model.parameters(), *others], 0.1)
    for rows in ROWS.split(12):
        optimizer.zero_grad()
        total, count = function(model, rows)
        (total / count).backward()
        optimizer.step()


def assert_alike(ours, plain):
    torch.testing.assert_close(ours, plain)
    assert all(torch.equal(one, ours) for one in job.all_gather_object(ours.detach()))


class Centred(nn.Module):
    def __init__(self, kept_as, written):
        super().__init__()
        self.written = written
        if kept_as == "buffer":
            self.register_buffer("centre", torch.zeros(3))
        elif kept_as == "frozen":
            self.centre = nn.Parameter(torch.zeros(3), requires_grad=False)
        else:
            self.centre = torch.zeros(3)

    def forward(self, outputs):
        return move_centre(self, outputs)


def move_centre(holder, outputs):
    loss = (outputs - holder.centre - 1).square().sum()
    new = 0.9 * holder.centre + 0.1 * outputs.detach().mean(0)
    if holder.written == "assigned":
        holder.centre = new
    elif holder.written == "in place":
        holder.centre.copy_(new)
    elif holder.written == "through data":
        holder.centre.data.copy_(new)
    else:
        holder.centre.data = new
    return loss


@pytest.mark.parametrize("place", ["model", "loss module", "object"])
@pytest.mark.parametrize(
    ("kept_as", "written"),
    [
        ("buffer", "assigned"),
        ("buffer", "in place"),
        ("attribute", "assigned"),
        ("attribute", "through data"),
        ("frozen", "through data"),
        ("frozen", "as new data"),
    ],
)
def test_a_moving_average_is_that_of_the_whole_batch(place, kept_as, written):
    def run(train):
        torch.manual_seed(0)
        model, holder = nn.Linear(3, 3), Centred(kept_as, written)
        if place == "model":
            model.holder = holder
        elif place == "object":
            holder = SimpleNamespace(centre=holder.centre, written=written)

        def loss(model, rows):
            return move_centre(model.holder if place == "model" else holder, model(rows)), len(rows)

        train(model, loss)
        return torch.cat([holder.centre, model.bias])

    assert_alike(run(train), run(train_plainly))


@pytest.mark.parametrize("micro", [2, 12])
def test_a_variable_and_a_counter_of_steps_are_combined_also_without_an_own_micro_batch(micro):
    def run(train):
        torch.manual_seed(0)
        model, centre = nn.Linear(3, 3), torch.ones(3)
        model.steps = 0

        def loss(model, rows):
            nonlocal centre
            model.steps += 1
            outputs = model(rows) * model.steps - centre
            centre = centre + outputs.detach().mean(0)
            return outputs.square().sum(), len(rows)

        train(model, loss)
        return torch.cat([centre, model.bias, torch.tensor([model.steps])])

    assert_alike(run(lambda *given: train(*given, micro=micro)), run(train_plainly))


def test_counts_of_samples_add_up():
    model = nn.Linear(3, 1)
    model.register_buffer("samples", torch.tensor(0))
    model.positives = 0

    def loss(model, rows):
        model.samples += len(rows)
        model.positives += int((rows > 0).sum())
        return model(rows).sum(), len(rows)

    train(model, loss)
    assert (model.samples, model.positives) == (24, (ROWS > 0).sum())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_counts_for_each_code_add_up_with_their_sums_and_a_slow_average_does_not(dtype):
    model = nn.Linear(3, 1)
    model.register_buffer("counts", torch.zeros(3, dtype=dtype))
    model.sums, model.average = torch.zeros(3, 3), torch.zeros(())

    def loss(model, rows):
        model.counts += rows.argmax(1).bincount(minlength=3)
        model.sums.index_add_(0, rows.argmax(1), rows)
        model.average = 0.9999 * model.average + 0.0001
        return model(rows).sum(), len(rows)

    train(model, loss)
    assert model.counts.tolist() == ROWS.argmax(1).bincount().tolist()
    torch.testing.assert_close(model.sums, torch.zeros(3, 3).index_add(0, ROWS.argmax(1), ROWS))
    assert model.average.item() == pytest.approx(0.0002, rel=1e-3)


def test_a_maximum_that_stands_at_first_is_not_taken_for_a_sum():
    """That is how a resumed run meets it."""

    def observe(model, rows):
        model.high = torch.maximum(model.high, rows.max())
        model.seen = model.seen + len(rows)
        return model(rows).sum(), len(rows)

    (model := nn.Linear(3, 1)).register_buffer("high", torch.tensor(1.0))
    model.register_buffer("seen", torch.tensor(0))
    replicas = Replicas(model)
    for batch in batches(torch.tensor([0.0] * 12 + [3.0] * 12)[:, None].expand(24, 3)):
        replicas.backward(observe, batch)
    assert (model.high, model.seen) == (3, 24)


@pytest.mark.parametrize("micro", [1, 4])
def test_running_extremes_are_those_of_all_micro_batches(micro):
    model = nn.Linear(3, 1)
    model.observer, model.by_column = MinMaxObserver(), PerChannelMinMaxObserver(1)
    model.high, model.low, model.most, model.first = float("-inf"), None, 0, 0.0
    model.register_buffer("by_code", torch.zeros(3))
    model.average, model.last = 0.0, 0.0

    def loss(model, rows):
        model.by_column(model.observer(rows))
        model.high = max(model.high, rows.max())
        model.low = rows.min() if model.low is None else torch.minimum(model.low, rows.min())
        model.most = max(model.most, int(1000 * rows.sum(1).max()))
        model.by_code.scatter_reduce_(0, rows.argmax(1), rows.amax(1), "amax")
        size = rows.abs().mean().item()
        model.first, model.last = model.first or size, size
        model.average = 0.5 * (model.average + size)
        return model(rows).sum(), len(rows)

    train(model, loss, micro=micro)
    assert model.observer.max_val == model.high == ROWS.max()
    assert model.observer.min_val == model.low == ROWS.min()
    assert model.by_column.max_val.equal(ROWS.amax(0))
    assert model.by_column.min_val.equal(ROWS.amin(0))
    assert model.most == int(1000 * ROWS.sum(1).max())
    assert model.by_code.tolist() == [ROWS[ROWS.argmax(1) == at, at].max() for at in range(3)]
    first, last = (one.abs().mean().item() for one in ROWS.split(12))
    expected = first, last, 0.25 * first + 0.5 * last
    assert (model.first, model.last, model.average) == pytest.approx(expected)


@pytest.mark.parametrize("micro", [1, 4])
def test_a_count_of_samples_that_grows_by_one_is_no_count_of_calls(micro):
    model = nn.Linear(3, 1)
    model.calls = model.rare = model.in_loop = 0
    model.register_buffer("in_buffer", torch.tensor(0))

    def loss(model, rows):
        model.calls += 1
        model.rare += int((rows % 5 == 0).sum()) // 3
        model.in_buffer.add_((rows[:, 0] % 5 == 0).sum())
        for row in rows:
            if row[0] % 5 == 0:
                model.in_loop += 1
        return model(rows).sum(), len(rows)

    replicas = Replicas(model)
    for batch in batches(torch.arange(24.0)[:, None].expand(24, 3), micro):
        replicas.backward(loss, batch)
    assert (model.calls, model.rare, model.in_buffer, model.in_loop) == (2, 5, 5, 5)


def test_what_a_model_collects_is_its_instances_whole_share_and_is_named(monkeypatch):
    monkeypatch.setattr(messages, "note", (notes := []).append)
    model = nn.Linear(3, 1)
    model.growing, model.fixed = {}, dict.fromkeys(range(3), 0)
    model.rows = []

    def loss(model, rows):
        for code in rows.argmax(1).tolist():
            model.growing[code] = model.growing.get(code, 0) + 1
            model.fixed[code] += 1
        model.rows.append(rows)
        return model(rows).sum(), len(rows)

    train(model, loss)
    own = [*map(sum, (model.growing.values(), model.fixed.values(), map(len, model.rows)))]
    assert job.all_reduce(np.array(own), "sum").tolist() == [len(ROWS)] * 3
    named = {*re.findall(r"collects into model\.(\S+),", " ".join(notes))}
    assert named == ({"growing", "fixed", "rows"} if job.num_instances > 1 else set())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sums_and_their_count_add_up_also_if_the_loss_reads_them(dtype):
    model = nn.Linear(3, 1)
    model.total, model.count = torch.zeros(3), torch.zeros((), dtype=dtype)

    def loss(model, rows):
        model.total, model.count = model.total + rows.sum(0), model.count + len(rows)
        return model(rows - model.total / model.count).sum(), len(rows)

    train(model, loss)
    assert model.count == len(ROWS)
    torch.testing.assert_close(model.total, ROWS.sum(0))


def test_tables_of_integers_and_flags_keep_all_writes_and_a_sum_needs_no_count():
    model = nn.Linear(3, 1)
    model.register_buffer("codes", torch.full((24,), -1))
    model.is_seen, model.total = torch.zeros(24, dtype=torch.bool), np.float64(0)
    model.is_last = torch.zeros(24, dtype=torch.bool)

    def loss(model, batch):
        rows, indices = batch
        model.is_last.copy_(torch.isin(torch.arange(24), indices))
        model.codes[indices], model.is_seen[indices] = rows.argmax(1), True
        model.total += rows.numpy().sum()
        return model(rows).sum(), len(rows)

    replicas = Replicas(model)
    for batch in batches(torch.utils.data.TensorDataset(ROWS, torch.arange(24))):
        replicas.backward(loss, batch)
    assert model.codes.equal(ROWS.argmax(1))
    assert model.is_seen.all()
    assert model.is_last.nonzero().flatten().tolist() == [22, 23]
    assert model.total == pytest.approx(ROWS.sum().item(), abs=1e-5)


def test_a_moving_average_in_a_numpy_array_is_that_of_the_whole_batch():
    def run(train):
        torch.manual_seed(0)
        model, centre = nn.Linear(3, 3), np.ones(3, np.float32)

        def loss(model, rows):
            outputs = model(rows) - torch.tensor(centre)
            centre[:] += 0.1 * outputs.detach().numpy().mean(0)
            return outputs.square().sum(), len(rows)

        train(model, loss)
        return torch.cat([torch.tensor(centre), model.bias])

    assert_alike(run(train), run(train_plainly))


def test_only_an_own_generator_that_is_drawn_from_gets_a_warning(capfd):
    of_torch, of_numpy, of_python = torch.Generator(), np.random.default_rng(), random.Random()
    idle, keyed = torch.Generator(), torch.default_generator

    def loss(model, rows):
        noise = torch.rand((), generator=of_torch) + of_numpy.random() + of_python.random()
        noise += torch.rand((), generator=keyed) + idle.initial_seed() % 2
        return model(rows * noise).sum(), len(rows)

    train(nn.Linear(3, 1), loss)
    named = re.findall(r"warning: a micro-batch draws from (\w+), a gen", capfd.readouterr().err)
    assert sorted(named) == ["of_numpy", "of_python", "of_torch"] * (job.instance == 0)


def test_a_change_that_comes_late_and_in_one_micro_batch_is_not_lost():
    model, seen = nn.Linear(3, 1), []
    model.mark = torch.zeros(())

    def loss(model, micro_batch):
        rows = micro_batch.pop("rows")
        seen.append(float(model.mark))
        if torch.equal(rows, ROWS[20:22]):
            model.mark = model.mark + 5
        return model(rows).sum(), len(rows)

    replicas = Replicas(model)
    for batch in batches([{"rows": row} for row in ROWS]):
        replicas.backward(loss, batch)
    assert model.mark == 5
    assert [one for part in job.all_gather_object(seen) for one in part] == [0] * 12


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_the_rows_of_a_table_get_the_values_of_their_samples(start):
    model = nn.Linear(3, 3)
    model.register_buffer("table", torch.full((24, 3), start))

    def loss(model, numbers):
        outputs = model(ROWS[numbers])
        model.table[numbers] = outputs.detach()
        return outputs.sum(), len(numbers)

    Replicas(model).backward(loss, next(iter(batches(torch.arange(24)))))
    assert_alike(model.table, torch.cat([model(ROWS[:12]), torch.full((12, 3), start)]))


def test_a_moving_average_of_counts_takes_in_the_micro_batches_with_none():
    model = nn.Linear(3, 3)
    model.register_buffer("usage", torch.zeros(12))

    def loss(model, numbers):
        model.usage.mul_(0.5).add_(numbers.bincount(minlength=12))
        return model(ROWS[numbers]).sum(), len(numbers)

    Replicas(model).backward(loss, next(iter(batches(torch.arange(12)))))
    assert_alike(model.usage, torch.full((12,), 1 / 6))


def test_an_embedding_with_a_largest_norm_trains_as_in_pytorch():
    def run(train):
        torch.manual_seed(0)
        model = nn.Embedding(9, 4, max_norm=0.5)
        train(model, lambda model, rows: (model((rows * 4 + 4).long()).sin().sum(), len(rows)))
        return model.weight

    assert_alike(run(train), run(train_plainly))


def test_a_cache_that_grows_stays_whole():
    class Model(nn.Linear):
        length, table = 0, None

        def forward(self, rows):
            if (needed := int(rows[0, 0] * 20 + 22)) > self.length:
                self.length, self.table = needed, torch.arange(needed)
            return super().forward(rows) * self.table[needed - 1]

    model = Model(3, 1)
    train(model, lambda model, rows: (model(rows).sum(), len(rows)))
    assert_alike(model.table, torch.arange(model.length))


@pytest.mark.parametrize("micro", [2, 12])
def test_hooks_that_a_model_installs_in_its_first_call_are_there_once(micro):
    class Model(nn.Sequential):
        has_hooks = False

        def forward(self, rows):
            if not self.has_hooks:
                self[0].register_forward_hook(lambda _, __, outputs: outputs * 2)
                self.has_hooks = True
            return super().forward(rows)

    def run(train):
        torch.manual_seed(0)
        model = Model(nn.Linear(3, 3))
        train(model, lambda model, rows: (model(rows).square().sum(), len(rows)))
        return model(ROWS)

    assert_alike(run(lambda *given: train(*given, micro=micro)), run(train_plainly))


def test_batch_norm_in_a_loss_module_is_updated_once_in_a_step():
    norm = nn.BatchNorm1d(3)
    train(nn.Linear(3, 1), lambda model, rows: (model(norm(rows)).sum(), len(rows)))
    first, second = ROWS.view(2, 12, 3).mean(1)
    assert_alike(norm.running_mean, 0.09 * first + 0.1 * second)
    assert norm.num_batches_tracked == 2


def test_evaluation_drops_changes_to_state_and_keeps_what_is_collected():
    class Counter(nn.Module):
        count = 0

    model, centred, counter, kept = nn.Linear(3, 3), Centred("buffer", "in place"), Counter(), []
    counter.count = 0

    def loss(model, rows):
        counter.count += len(rows)
        kept.append(rows)
        return centred(model(rows)), len(rows)

    mean = Replicas(model).evaluate(loss, batches())
    assert mean == pytest.approx((model(ROWS) - 1).square().sum().item() / 24)
    assert not centred.centre.any()
    assert job.all_reduce(torch.tensor([counter.count, len(kept)])).tolist() == [24, 12]


@pytest.mark.parametrize("micro", [2, 12])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_parameters_outside_the_model_get_their_gradients(kind, micro):
    def run(train):
        torch.manual_seed(0)
        model, head, temperature = nn.Linear(3, 3), nn.Linear(3, 1), kind(torch.ones(()))

        def loss(model, rows):
            return head(model(rows) * temperature).square().sum(), len(rows)

        train(model, loss, [temperature, head.weight])
        return torch.cat([temperature[None], head.weight[0], model.bias])

    assert_alike(run(lambda *given: train(*given, micro=micro)), run(train_plainly))


@pytest.mark.parametrize("call", ["backward", "evaluate"])
@pytest.mark.parametrize("method", ["update", "forward"])
def test_torchmetrics_see_all_samples_in_order(call, method):
    model = nn.Linear(3, 1)
    ours = torchmetrics.MetricCollection([BinaryAUROC(), BinaryAccuracy(), BinaryF1Score()])
    plain = copy.deepcopy(ours)

    def scores_and_labels(model, rows):
        return model(rows)[:, 0].sigmoid(), (rows[:, 1] * 7 % 1 > 0.5).long()

    def loss(model, rows):
        getattr(ours, method)(*scores_and_labels(model, rows))
        return model(rows).sum(), len(rows)

    replicas = Replicas(model)
    for batch in batches():
        getattr(replicas, call)(loss, batch)
    plain.update(*scores_and_labels(model, ROWS))
    torch.testing.assert_close(ours.compute(), plain.compute())
    assert torch.equal(*(torch.cat(one["BinaryAUROC"].target) for one in (ours, plain)))


def test_metrics_that_cannot_be_merged_see_all_samples_in_order():
    metric, latest = torchmetrics.PearsonCorrCoef(), torchmetrics.aggregation.RunningSum(1)

    def function(_, rows):
        metric(rows[:, 0], rows[:, 1])
        latest.update(rows[-1, 0])
        return 0, len(rows)

    Replicas(nn.Identity()).evaluate(function, batches())
    assert latest.compute() == ROWS[-1, 0]
    torch.testing.assert_close(metric.compute(), ROWS.T.corrcoef()[0, 1])


def test_a_teacher_and_a_plain_tensor_start_from_those_of_the_first_instance():
    model, teacher = nn.Linear(3, 1), nn.Linear(3, 1).requires_grad_(False)
    model.scale = torch.tensor(1.0 + job.instance)
    teacher.bias.fill_(2 + job.instance)
    train(model, lambda model, x: ((model(x) * model.scale - teacher(x)).square().sum(), len(x)))
    assert (model.scale.item(), teacher.bias.item()) == (1, 2)


def test_a_count_that_a_class_holds_goes_up_once_in_a_step():
    class Annealed(nn.Linear):
        calls = 0

        def forward(self, x):
            Annealed.calls += 1
            return super().forward(x) / Annealed.calls

    train(Annealed(3, 1), lambda model, x: (model(x).square().sum(), len(x)))
    assert Annealed.calls == len(batches())


def test_items_from_an_iterator_are_not_repeatable(capfd):
    others = itertools.cycle(ROWS)
    train(nn.Linear(3, 1), lambda model, x: (model(x + next(others)).square().sum(), len(x)))
    assert ("takes items from `others`" in capfd.readouterr().err) == (job.instance == 0)
