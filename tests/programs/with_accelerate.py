"""Scripts for Accelerate's loop. See `stock.py`."""

import io
import itertools
import math
import os
import random
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import accelerate
import torch
import torchmetrics
from accelerate import skip_first_batches
from stock import GLOBAL_BATCH, IS_NAMED, NAMED, Points, Stream, digest, flat, interrupt, main, net
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from tqdm import tqdm

if IS_NAMED:
    from podrun.accelerate import Accelerator
else:
    from accelerate import Accelerator

OUTPUT = Path("output")


def new(kind=Accelerator, more=NAMED, **own):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return kind(**own, **more)


def evaluated(accelerator, model, loader):
    model.eval()
    losses, labels = [], []
    for points, label in loader:
        with torch.no_grad():
            loss = cross_entropy(model(points), label)
        losses.append(accelerator.gather_for_metrics(loss.repeat(3)))
        labels += accelerator.gather_for_metrics(label).tolist()
    assert labels == [int(label) for _, label in Points(17)]
    return torch.cat(losses).mean().item()


def accumulating(accelerator=None, is_random=True, size=2, seed=0, folder=None, resumes=False):
    """It works out its schedule, and resumes, as Transformers' `no_trainer` scripts do."""
    accelerator = accelerator or new(gradient_accumulation_steps=2)
    model, noise, epochs = net(is_random), 0.1 * is_random, 3
    torch.manual_seed(seed)
    accumulation = accelerator.gradient_accumulation_steps
    loader = DataLoader(Points(noise=noise), size, is_random)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    warm_up = 4 * accelerator.num_processes
    checking = DataLoader(Points(17, noise), 3)
    schedule = LambdaLR(
        optimizer, lambda step: min((step + accelerator.num_processes) / warm_up, 1)
    )
    model, optimizer, loader, checking, schedule = accelerator.prepare(
        model, optimizer, loader, checking, schedule
    )
    per_epoch, done, logs = math.ceil(len(loader) / accumulation), 0, []
    if resumes:
        accelerator.load_state(newest := max(folder.glob("step_*")))
        done = int(newest.name.removeprefix("step_"))
    for _ in range(done // per_epoch, epochs):
        model.train()
        skipped = done % per_epoch * accumulation
        for points, labels in skip_first_batches(loader, skipped) if skipped else loader:
            if folder:
                interrupt(done + 1)
            with accelerator.accumulate(model):
                loss = cross_entropy(model(points), labels)
                accelerator.gather(loss.repeat(size))
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                done += 1
                logs += schedule.get_last_lr()
                if folder and done == 2:
                    accelerator.save_state(folder / "step_2")
        logs.append(evaluated(accelerator, model, checking))
    assert done == 9
    return model, logs


def with_accumulate():
    return digest(*accumulating())


def other_seed():
    return digest(accumulating(seed=1)[0])


def plain(data=None, **own):
    """The shortest port: no `accumulate`, and a scheduler that is not prepared."""
    accelerator, model = new(**own), net()
    loader = DataLoader(data, 4) if data else DataLoader(Points(), 4, True, num_workers=1)
    optimizer = torch.optim.Adam(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    next(iter(loader))
    scales = random.Random(0)
    for _ in range(2):
        for step, (points, labels) in enumerate(loader):
            optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(points * scales.random()), labels))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            if (step + 1) % accelerator.gradient_accumulation_steps == 0:
                optimizer.step()
                schedule.step()
    assert schedule.last_epoch == 6
    checking, count = (
        accelerator.prepare(DataLoader(Points(17), 3)),
        torch.tensor(0, device=accelerator.device),
    )
    for points, _ in checking:
        count += len(points)
    assert accelerator.reduce(count) == 17
    torch.optim.swa_utils.update_bn(checking, model)
    return digest(model)


def skipped_epoch():
    def train(is_resumed):
        accelerator, model = new(), net()
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(Points(), 4, True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if is_resumed:
            accelerator.load_state(OUTPUT / "last_step")
        for batches in (skip_first_batches(loader, len(loader)) if is_resumed else loader, loader):
            for points, labels in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(cross_entropy(model(points), labels))
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and model[1].num_batches_tracked == 3:
                    accelerator.save_state(OUTPUT / "last_step")
        return digest(model)

    assert train(False) == train(True)


def resumed_by_hand():
    def train(epochs, saved=None):
        accelerator, model = new(), net()
        model.load_state_dict(saved or model.state_dict())
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(Points(), 4, True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for _epoch in range(*epochs):
            for points, labels in loader:
                accelerator.backward(cross_entropy(model(points), labels))
                optimizer.step()
                optimizer.zero_grad()
        return model

    first = train((1, 2)).state_dict()
    assert digest(train((1, 3))) == digest(train((2, 3), first)) != digest(train((1, 2), first))


def mean_of_gathers(accelerator, model, loader):
    losses = []
    for points, labels in loader:
        losses.append(accelerator.gather(cross_entropy(model(points), labels).detach()).mean())
    return torch.stack(losses).mean()


def mean_of_batches():
    """It divides by the loader's length, and then combines the instances' means."""
    accelerator, model, loader = new(), net().eval(), DataLoader(Points(17, 0), 3)
    expected = sum(cross_entropy(model(points), labels).item() for points, labels in loader) / 6
    model, loader = accelerator.prepare(model, loader)
    own, gathered, count = 0, 0, torchmetrics.SumMetric()
    for points, labels in loader:
        loss = cross_entropy(model(points), labels).detach()
        own, gathered = own + loss, gathered + accelerator.gather(loss).mean()
        count.update(len(labels))
    means = [own / len(loader), gathered / len(loader)]
    means += [accelerator.reduce(means[0], "sum") / accelerator.num_processes]
    means += [mean_of_gathers(accelerator, model, loader)]
    assert all(abs(one - expected) < 1e-5 for one in means), means
    assert count.compute() == 17
    return digest(*means)


def own_sums():
    """It sums its losses as Transformers' and Diffusers' scripts do, at a rate of 0."""
    accelerator, model = new(), net(False)
    data, size = Points(40, 0), 4
    with torch.no_grad():
        expected = [cross_entropy(model(x), y).item() for x, y in DataLoader(data, size)]
    mean, optimizer = sum(expected) / len(expected), torch.optim.SGD(model.parameters(), 0)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, size))
    total, of_step, turns, own = 0, 0.0, 0, SimpleNamespace(tracks=True, samples={"seen": 0})
    losses, logged = [], []
    for step, (points, labels) in enumerate(loader):
        with accelerator.accumulate(model):
            loss = cross_entropy(model(points), labels)
            loss += 0
            if own.tracks:
                total += loss.detach()
            accelerator.backward(loss)
            optimizer.step()
        of_step = of_step + loss.item() / accelerator.gradient_accumulation_steps
        own.samples["seen"] += len(labels)
        losses.append(loss.item())
        turns += 1
        if accelerator.sync_gradients:
            logged, of_step = [*logged, of_step], 0.0
            assert step + 1 == turns == len(logged)
    summed = accelerator.reduce(total, "sum")
    means = [total / len(loader), total / (step + 1), total / turns, sum(logged) / len(logged)]
    means += [summed / accelerator.num_processes / len(loader)]
    with torch.no_grad():
        again = 0
        for points, labels in loader:
            again += cross_entropy(model(points), labels)
    means += [again / len(loader), accelerator.gather(total).mean() / len(loader)]
    assert all(abs(one - mean) < 1e-5 for one in means), (mean, means)
    assert torch.allclose(torch.tensor(losses), torch.tensor(expected))
    assert own.samples["seen"] * accelerator.num_processes == len(data)
    return digest(*means)


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value, count):
        self.total += value * count
        self.count += count


def carried_values():
    """A factor of the loss decays, a bar ends the loop, and the log has the step's loss."""
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    factor, seen, logged, meter, bar = 1.0, 0, [], Meter(), tqdm(file=io.StringIO())
    metric, in_place = torchmetrics.SumMetric(), torch.zeros(())
    for points, labels in loader:
        with accelerator.accumulate(model):
            terms = {"entropy": cross_entropy(model(points), labels)}
            loss = terms["entropy"] * factor
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        factor *= 0.5
        seen += len(accelerator.gather_for_metrics(labels))
        meter.update(loss.item(), len(labels))
        metric.update(len(labels))
        in_place.add_(loss.detach().cpu())
        bar.update(1)
        if accelerator.sync_gradients:
            logged += [loss.item(), accelerator.reduce(loss, "mean").item()]
            assert abs(terms["entropy"] * factor * 2 - loss) < 1e-6
        if bar.n == 2:
            break
    counts = factor, seen, meter.count, metric.compute()
    assert counts == (0.25, 40, 40, 40), counts
    assert abs(meter.total / 20 - in_place) + abs(sum(logged) / 2 - in_place) < 1e-5
    return digest(model, logged, meter.total)


def prepared():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return accelerator, *accelerator.prepare(model, optimizer, DataLoader(Points(), 4))


def norm_of(model):
    return sum(one.grad.norm().item() for one in model.parameters() if one.grad is not None)


def values_of_steps():
    """Only a step's last turn has the gradients and the new rate. A sum may rise by 1 by chance."""
    accelerator, model, optimizer, loader = prepared()
    scheduler = accelerator.prepare(LambdaLR(optimizer.optimizer, lambda step: 1 / (1 + step)))
    norms, rates, found, first = [], 0.0, 0, None
    for points, labels in loader:
        if first is None:
            first = points
        accelerator.backward(cross_entropy(model(points), labels))
        norm = norm_of(model)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        norms.append(norm)
        rates += scheduler.get_last_lr()[0]
        found += int(labels.min() >= 0)
    assert (len(norms), len({*norms}), found, min(norms) > 0) == (12, 3, 3, True), norms
    # A later model's loader is neither the first nor shuffled.
    optimizer = torch.optim.SGD((second := net()).parameters(), 0.1)
    second, optimizer, loader = accelerator.prepare(second, optimizer, DataLoader(Points(), 4))
    for points, labels in loader:
        accelerator.backward(cross_entropy(second(points), labels))
        optimizer.step()
        optimizer.zero_grad()
    return digest(norms, rates, second)


def whole_containers():
    class Adding(Meter):
        def add(self, count):
            self.count += count

    (accelerator, model, optimizer, loader), meter = prepared(), Adding()
    kept, seen, counts, text = [], set(), Counter(), ""
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        kept.append(labels)
        seen.update(enumerate(labels.tolist()))
        counts.update(labels.tolist())
        text += str(len(labels))
        meter.add(len(labels))
    assert meter.count == 46
    every = accelerator.gather(torch.cat(kept)).tolist()
    assert every == [int(label) for _, label in Points()]
    assert (counts, text) == (Counter(every), "4" * 11 + "2")
    assert seen == {(at % 4, label) for at, label in enumerate(every)}
    assert accelerator.reduce(torch.tensor(counts.total()), "sum") == 46


def gathered_into_meters():
    accelerator, model, optimizer, loader = prepared()
    metric, counts = torchmetrics.SumMetric(), []
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        ones = torch.ones_like(points).mean(1)
        metric.update(accelerator.gather_for_metrics(ones))
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        counts.append(accelerator.gather(labels >= 0).sum().item())
    assert metric.compute() == sum(counts) == 46


def by_epochs(first=None, signal_at=None):
    """It saves only between epochs, and knows nothing of a signal's save in the middle of one."""
    accelerator, model, optimizer, loader = prepared()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer.optimizer, 1, 0.5)
    accelerator.register_for_checkpointing(scheduler)
    if first is not None:
        accelerator.load_state("step_5")
    for epoch in range(scheduler.last_epoch + (first or 0), 3):
        for points, labels in loader:
            accelerator.backward(cross_entropy(model(points), labels))
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and epoch == signal_at:
                os.kill(os.getpid(), signal.SIGUSR1)
        scheduler.step()
    return digest(model)


def by_epochs_stopped():
    by_epochs(signal_at=1)


def by_epochs_resumed():
    return by_epochs(0)


def refused_next_epoch():
    by_epochs(1)


def refused_hook():
    (accelerator, model, optimizer, loader), means = prepared(), []
    model[0].register_forward_hook(lambda _, given, found: means.append(found.mean().item()))
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()


def refused_own_collective():
    (accelerator, model, optimizer, loader), seen = prepared(), []
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        seen.extend(labels.tolist())
    accelerate.utils.gather_object(seen)


def refused_cells():
    (accelerator, model, optimizer, loader), totals = prepared(), torch.zeros(2)
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        totals[1] += len(labels)


def refused_sum_from_default():
    (accelerator, model, optimizer, loader), totals = prepared(), {}
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        totals["rows"] = totals.get("rows", 0) + len(labels)


def refused_first_loss():
    (accelerator, model, optimizer, loader), first = prepared(), None
    for points, labels in loader:
        loss = cross_entropy(model(points), labels)
        if first is None:
            first = loss.item()
        accelerator.backward(loss / first)
        optimizer.step()


def trained_with(layer):
    accelerator, model, optimizer, loader = prepared()
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(layer(points)), labels))
        optimizer.step()
    return digest(model)


def cached_by_shape():
    class Scaling(torch.nn.Module):
        def forward(self, points):
            if not hasattr(self, "scales"):
                self.scales = torch.linspace(0, 1, points.size(1)).to(points)
            return points * self.scales

    return trained_with(Scaling())


def refused_first_batch():
    class Centring(torch.nn.Module):
        def forward(self, points):
            if not hasattr(self, "centre"):
                self.centre = points.mean(0)
            return points - self.centre

    trained_with(Centring())


def refused_count_in_a_layer():
    def count(layer, _, outputs):
        layer.num_rows = getattr(layer, "num_rows", 0) + len(outputs)

    (layer := torch.nn.Identity()).register_forward_hook(count)
    trained_with(layer)


def refused_skipped_evaluation():
    accelerator = new()
    _, loader = accelerator.prepare(net().eval(), DataLoader(Points(), 4))
    for _, labels in accelerator.skip_first_batches(loader, 2):
        accelerator.gather_for_metrics(labels)


def numbered_on():
    def saved(is_resumed):
        settings = {"project_dir": "numbered", "automatic_checkpoint_naming": True}
        accelerator = new(project_config=accelerate.utils.ProjectConfiguration(**settings))
        accelerator.prepare(net())
        if is_resumed:
            accelerator.load_state()
        return os.path.basename(accelerator.save_state())

    assert [saved(False), saved(True)] == ["checkpoint_0", "checkpoint_1"]


def refused_deletion():
    (accelerator, model, optimizer, loader), unseen = prepared(), dict.fromkeys(range(3))
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        for label in unseen.keys() & {*labels.tolist()}:
            del unseen[label]


def refused_previous():
    (accelerator, model, optimizer, loader), previous = prepared(), None
    for points, labels in loader:
        mixed = points if previous is None else points + previous.mean(0)
        previous = points
        accelerator.backward(cross_entropy(model(mixed), labels))
        optimizer.step()


def refused_bank():
    (accelerator, model, optimizer, loader), bank = prepared(), []
    for points, labels in loader:
        bank.append(points)
        mixed = points + torch.cat(bank).mean(0)
        accelerator.backward(cross_entropy(model(mixed), labels))
        optimizer.step()


def refused_rate_beside_loss():
    (accelerator, model, optimizer, loader), rows = prepared(), []
    for points, labels in loader:
        accelerator.backward(loss := cross_entropy(model(points), labels) * 1)
        optimizer.step()
        rows.append((loss.item(), len(points), norm_of(model)))


def short_last_step():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    own, gathered, kept, batches, means = 0, 0, [], 0.0, 0.0
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        size, all_labels = labels.size(0), accelerator.gather_for_metrics(labels)
        own += size
        gathered += len(all_labels)
        kept.extend(all_labels)
        batches += float(points.ndim)
        ones = torch.ones(points.shape[0], 1)
        means += ones.sum(1).mean().item()
    own = accelerator.reduce(torch.tensor(own, device=accelerator.device), "sum").item()
    counts = round(own, 3), gathered, len(kept), batches / len(loader)
    assert (*counts, means) == (46, 46, 46, 2, 3), counts
    return own


def names_of_checkpoints():
    """A signal's save continues the script's names, and overwrites none of them."""
    accelerator = new(gradient_accumulation_steps=2)
    accelerator.prepare(net(), DataLoader(Points(), 2))
    script, found = accelerator.podrun, []
    for name in ("checkpoint-002", "step_4", "step_7", "epoch_2"):
        script.step = 2
        accelerator.save_state(OUTPUT / name)
        script.step = 7
        found.append(script.stop_if_asked.__self__._new_folder().name)
    assert found == ["checkpoint-007", "step_14", "podrun_step_7", "step_7"]


def sums_beside_a_gather():
    accelerator, model = new(), net().eval()
    model, loader = accelerator.prepare(model, DataLoader(Points(17, 0), 3))
    count, gathered = 0, []
    for _, labels in loader:
        gathered.append(accelerator.gather_for_metrics(labels))
        count += len(labels)
    assert count == len(torch.cat(gathered)) == 17
    metric, first = torchmetrics.SumMetric(), []
    for _, labels in loader:
        metric.update(accelerator.gather_for_metrics(torch.ones_like(labels)))
    for _, labels in loader:
        first.extend(accelerator.gather_for_metrics(labels))
        break
    assert (metric.compute(), len(first)) == (17, 3)
    if accelerator.is_main_process:
        assert sum([len(labels) for _, labels in loader]) == 17
    return digest(count)


def stream():
    return plain(Stream(Points()), mixed_precision="bf16")


def schedule_by_processes():
    accelerator, loader = new(), DataLoader(Points(), 4, True)
    return len(loader) // accelerator.num_processes


def resumable():
    return digest(accumulating(folder=OUTPUT / "resumable")[0])


def unbroken():
    return digest(accumulating(folder=OUTPUT / "unbroken")[0])


def resumed():
    return digest(accumulating(folder=OUTPUT / "resumable", resumes=True)[0])


def plain_resume():
    """Accelerate alone loads podrun's checkpoint."""
    accelerator = new(accelerate.Accelerator, {})
    model = accelerator.prepare(net())
    accelerator.load_state(max((OUTPUT / "resumable").glob("step_*")))
    return 9 - int(model[1].num_batches_tracked)


def like_one_process():
    """Returns the largest differences from Accelerate's own class: in weights, and in logs."""
    ours = accumulating(new(), False, 4)
    theirs = accumulating(
        new(accelerate.Accelerator, {}, gradient_accumulation_steps=GLOBAL_BATCH // 4), False, 4
    )
    moved = (flat(theirs[0]) - flat(net(False))).abs().max()
    logs = [abs(one - two) for one, two in zip(ours[1], theirs[1], strict=True)]
    return [float((flat(ours[0]) - flat(theirs[0])).abs().max() / moved), max(logs)]


def refused_batch():
    accumulating(size=3)


def refused_counter():
    accelerator, model, steps = new(), net(), 0
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, labels in loader:
        accelerator.backward(cross_entropy(model(points), labels))
        optimizer.step()
        steps += 1  # noqa: SIM113 - scripts count so
        if steps == 4:
            break


def in_every_turn(work, rate=0.01):
    accelerator, model = new(), net()
    optimizer, average = torch.optim.SGD(model.parameters(), rate), AveragedModel(model)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(points), labels))
            optimizer.step()
            optimizer.zero_grad()
        work(model, optimizer.param_groups[0], average)


def refused_average():
    in_every_turn(lambda model, _, average: average.update_parameters(model))


def refused_distant_average():
    in_every_turn(lambda model, _, average: average.update_parameters(model), rate=10)


def rate_in_every_turn():
    in_every_turn(lambda _, group, __: group.update(lr=group["lr"] * 0.9))


def left_in_a_step():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    turns = itertools.count()
    for points, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(points), labels))
            optimizer.step()
            optimizer.zero_grad()
        if next(turns) == 6:
            break


def triggered():
    """Only the last sample sets the trigger. The list is named beside the gather that fills it."""
    accelerator, model, seen = new(), net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(range(60), 4))
    for numbers in loader:
        loss = sum(one.sum() for one in model.parameters()) * 0 + numbers[-1]
        accelerator.backward(loss)
        optimizer.step()
        seen.extend(accelerator.gather_for_metrics(numbers).tolist())
        if loss.item() == 39:
            accelerator.set_trigger()
        if accelerator.sync_gradients and accelerator.check_trigger():
            break
    assert seen == [*range(40)], seen


def refused_lowest():
    accelerator, model, lowest = new(), net(), 9
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, labels in loader:
        accelerator.backward(loss := cross_entropy(model(points), labels))
        optimizer.step()
        if points.min() < lowest:
            lowest = loss.item()


def with_own_sampler():
    class Shuffling:
        def __init__(self):
            self.random = random.Random(0)

        def __len__(self):
            return 46

        def __iter__(self):
            return iter(self.random.sample(range(46), 46))

    def orders(first_epoch):
        accelerator, model, seen = new(), net(), []
        optimizer = torch.optim.SGD(model.parameters())
        loader = DataLoader(range(46), 4, sampler=Shuffling())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for _epoch in range(first_epoch, 3):
            for numbers in loader:
                accelerator.backward(sum(one.sum() for one in model.parameters()))
                optimizer.step()
                seen.extend(numbers.tolist())
        return seen

    return orders(0)[92:] == orders(2) != orders(0)[:46]


def padded():
    accelerator, rows = new(), []
    data = [torch.ones(1 + at // 2) for at in range(14)]
    for batch in accelerator.prepare(DataLoader(data, 2)):
        wide = accelerator.pad_across_processes(batch, dim=1)
        rows += accelerator.gather_for_metrics(wide).tolist()
    assert rows == [one.tolist() for one in data]


def refused_without_source():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    exec("for points, _ in loader: accelerator.backward(model(points).sum())", locals())


def refused_bound():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, labels in itertools.islice(loader, 10):
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(points), labels))
            optimizer.step()


def refused_call():
    class Training:
        num_steps = 0

        def step(self, points, labels):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model(points), labels))
                optimizer.step()
            self.num_steps += 1

    accelerator, model, training = new(), net(), Training()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for batch in loader:
        training.step(*batch)


def refused_log():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for step, (points, labels) in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(loss := cross_entropy(model(points), labels))
            optimizer.step()
        if step % 10 == 0:
            print(loss)


def refused_sums_by_key():
    accelerator, model, totals = new(), net(), {"loss": 0}
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, labels in loader:
        accelerator.backward(loss := cross_entropy(model(points), labels))
        optimizer.step()
        for key in totals:
            totals[key] += loss.item()


def refused_gather():
    accelerator, model = new(), net()
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(Points(), 4))
    for points, _ in loader:
        accelerator.gather(model(points))


main(globals())
