"""Scripts for Lightning's Trainer. See `stock.py`."""

import argparse
import heapq
import importlib
import io
import os
import random
import signal
from array import array
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import deaths
import numpy as np
import torch
import torchmetrics
from stock import GLOBAL_BATCH, IS_NAMED, NAMED, Points, Stream, digest, flat, interrupt, main, net
from torch.utils.data import DataLoader

pl = importlib.import_module(os.environ.get("PACKAGE", "lightning.pytorch"))
Trainer = importlib.import_module("podrun.lightning").Trainer if IS_NAMED else pl.Trainer


class Classifier(pl.LightningModule):
    def __init__(self, is_random=True):
        super().__init__()
        self.net, self.is_random = net(is_random), is_random
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.train_accuracy = self.accuracy.clone()
        self.outputs, self.seen, self.num_trained = [], [], 0

    def on_after_batch_transfer(self, batch, _):
        return batch[0] * (torch.rand(()) + 0.5 if self.is_random else 1), batch[1]

    def training_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.train_accuracy(logits, batch[1])
        self.log("train_accuracy", self.train_accuracy, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        self.num_trained += len(logits)
        return {"loss": loss, "logits": logits.detach()}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = torch.nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"loss": loss, "accuracy": self.accuracy})
        self.outputs.append(batch[1])

    test_step = validation_step

    def on_validation_epoch_end(self):
        self.seen.append(torch.cat(self.outputs).tolist())
        self.outputs.clear()

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LinearLR(
            optimizer, total_iters=self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class WithPlateau(Classifier):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": schedule, "monitor": "loss"}


class Lines(pl.loggers.Logger):
    name, version = "lines", 0

    def __init__(self):
        self.lines = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.lines.append({**metrics, "step": step})


class Watching(pl.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen.append(digest(outputs["loss"], outputs["logits"], batch[1], batch_idx))


def trainer_for(name, kind=Trainer, more=NAMED, **own):
    usual = {"max_epochs": 2, "logger": Lines(), "log_every_n_steps": 1}
    usual |= {
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return kind(default_root_dir=f"output/{name}", **usual | own | more)


def loaders(noise=0.1, **own):
    return DataLoader(Points(noise=noise), 4, **{"shuffle": True} | own), DataLoader(
        Points(17, noise), 3
    )


def outcome(trainer, module, *data, **options):
    trainer.fit(module, *data, **options)
    return digest(module, trainer.logger.lines, module.seen, module.num_trained)


def classifier():
    watching, module = Watching(), Classifier()
    own = {"callbacks": [watching], "enable_progress_bar": True, "gradient_clip_val": 0.5}
    trainer = trainer_for("classifier", accumulate_grad_batches=2, devices=2, strategy="ddp", **own)
    found = outcome(trainer, module, *loaders(num_workers=1))
    assert module.num_trained == 2 * 46
    assert module.seen[-1] == [int(label) for _, label in Points(17)]
    predictions = torch.cat(trainer.predict(module, loaders()[1]))
    assert len(predictions) == 17
    return digest(
        found,
        watching.seen,
        predictions,
        trainer.test(module, [*loaders(shuffle=False)], verbose=False),
    )


def early_stopping():
    saving = pl.callbacks.ModelCheckpoint(monitor="loss")
    own = {
        "callbacks": [pl.callbacks.EarlyStopping("loss", patience=2), saving],
        "enable_checkpointing": True,
    }
    trainer = trainer_for(
        "early", max_epochs=30, precision="bf16-mixed", limit_val_batches=4, **own
    )
    found = outcome(trainer, WithPlateau(), *loaders(drop_last=True))
    assert trainer.current_epoch < 30
    return digest(
        found, trainer.validate(ckpt_path="best", dataloaders=loaders()[1], verbose=False)
    )


class Meter:
    def __init__(self):
        self.sum, self.count, self.average = 0.0, 0, 0.0

    def update(self, value, count=1):
        self.sum += value * count
        self.count += count
        self.average = self.sum / self.count


class Keeping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.labels = []


class Collecting(Classifier):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.last = {"labels": batch[1]}
        return super().training_step(batch, batch_idx)["loss"] / self.calls

    def on_validation_epoch_start(self):
        self.meter, self.keeping, self.batches = Meter(), Keeping(), set()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.meter.update(batch[1].float().mean().item(), count=len(batch[1]))
        self.keeping.labels += batch[1].tolist()
        self.batches.add(batch_idx)
        self.correlation(batch[0][:, 0], batch[0][:, 1])
        self.latest.update(batch_idx)
        if batch_idx == 0:
            self.sample = batch[0]

    def on_validation_end(self):
        self.count = self.all_gather(torch.tensor(self.meter.count)).sum() / self.trainer.world_size


def collecting():
    module = Collecting()
    module.correlation = torchmetrics.PearsonCorrCoef()
    module.latest = torchmetrics.aggregation.RunningSum(2)
    found = outcome(trainer_for("collecting"), module, *loaders())
    assert (module.count, module.latest.compute()) == (17, 4 + 5)
    labels = [int(label) for _, label in Points(17)]
    assert (module.calls, module.keeping.labels, len(module.batches)) == (2 * 12, labels, 6)
    assert abs(module.meter.average - sum(labels) / 17) < 1e-6
    return digest(found, module.last["labels"], module.sample, module.correlation.compute())


class Tables(Classifier):
    """It collects by index and by key, and its validation looks at what it has."""

    def __init__(self):
        super().__init__()
        self.by_label, self.last_loss, self.recent = torch.zeros(3), np.zeros(3), deque(maxlen=4)
        self.counts, self.listed, self.few, self.best = {}, [0] * 100, [], []
        self.hits, self.shortest, self.longest = np.zeros(3), 9, 0
        self.labels, self.latest = {at: [] for at in range(100)}, dict.fromkeys(range(100), 0.0)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)["loss"]
        self.by_label.index_add_(0, batch[1], torch.ones(len(batch[1])))
        self.last_loss[batch[1][0]] = loss.item()
        self.recent.append(len(batch[1]))
        self.longest = max(self.longest, len(batch[1]))
        self.shortest = min(len(batch[1]), self.shortest)
        np.add.at(self.hits, batch[1].numpy(force=True), 1)
        for label in batch[1].tolist():
            self.listed[label] += 1
            self.labels[label].append(batch_idx)
            self.latest[label] = loss.item()
            self.counts[label] = (  # The statement has several lines.
                self.counts.get(label, 0) + 1
            )
        return loss

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if len(self.few) < 2:
            self.few.append(batch_idx)
        heapq.heappush(self.best, batch_idx)
        if len(self.best) > 2:
            heapq.heappop(self.best)


def tables():
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            torch.save(batch_indices[0], f"{folder}/{trainer.global_rank}.pt")

    class Buffering(pl.Callback):
        def on_predict_start(self, *_):
            self.sizes, self.labels = [], []

        def on_predict_batch_end(self, trainer, module, outputs, batch, *_):
            self.sizes.append(len(batch[1]))
            self.labels += batch[1].tolist()

        def on_predict_end(self, trainer, module):
            assert sum(self.sizes) == len(self.labels)
            rank = trainer.global_rank
            torch.save(self.labels, f"{folder}_{rank}.pt")

    os.makedirs(folder := f"output/tables_{os.environ.get('WORLD_SIZE')}", exist_ok=True)
    buffering = Buffering()
    own = {"max_epochs": 1, "num_sanity_val_steps": 0, "callbacks": [Writer("epoch"), buffering]}
    found = outcome(trainer := trainer_for("tables", **own), module := Tables(), *loaders(0))
    counts = torch.stack([label for _, label in Points(noise=0)]).bincount().tolist()
    assert (
        module.by_label.tolist()
        == module.hits.tolist()
        == module.listed[:3]
        == [*map(module.counts.get, range(3))]
        == counts
    )
    assert ([*module.recent], module.few, sorted(module.best)) == ([4, 4, 4, 2], [0, 1], [4, 5])
    assert (module.shortest, module.longest) == (2, 4)
    for loader, count in (trainer.train_dataloader, 46), (trainer.val_dataloaders, 17):
        assert sum(len(labels) for _, labels in loader) == count
    trainer.predict(module, loaders()[1])
    trainer.strategy.barrier()
    files = (torch.load(f"{folder}/{name}") for name in sorted(os.listdir(folder)))
    assert [at for file in files for batch in file for at in batch] == [*range(17)]
    files = map(torch.load, sorted(Path().glob(f"{folder}_*.pt")))
    labels = [int(label) for _, label in Points(17)]
    assert [one for file in files for one in file] == buffering.labels == labels
    return digest(found, module.last_loss.tolist(), module.labels, module.latest)


class Mined(torch.utils.data.Dataset):
    def __init__(self):
        self.points, self.scales = Points(noise=0), np.ones(46, "f")

    def __len__(self):
        return 46

    def __getitem__(self, at):
        return self.points[at][0] * self.scales[at], self.points[at][1], at

    def halve(self, places):
        self.scales[places] = 0.5


def add_up(totals, **terms):
    for key, term in terms.items():
        totals[key] = totals.get(key, 0) + term


def under_other_names():
    """It writes into its sampler, its data set and a helper, and adds to what it does not name."""

    class Mining(Classifier):
        def __init__(self):
            super().__init__()
            self.earlier, self.totals, self.passed, self.train_count = None, {}, {}, 0
            self.last = {"size": 0}
            self.labels, self.bank = Counter(), SimpleNamespace(rows=torch.zeros(46), totals={})

        def on_after_batch_transfer(self, batch, _):
            return batch

        def training_step(self, batch, batch_idx):
            loss, places = super().training_step(batch[:2], batch_idx)["loss"], batch[2].cpu()
            self.trainer.train_dataloader.sampler.weights[places] = loss.item() + 1
            self.trainer.train_dataloader.dataset.halve(places.numpy())
            self.bank.rows[places] = 1
            self.totals["count"] = self.totals.get("count", 0) + len(places)
            add_up(self.passed, count=len(places))
            add_up(self.bank.totals, count=len(places))
            name = f"{self.trainer.state.stage.value}_count"
            setattr(self, name, getattr(self, name) + len(places))
            self.labels.update(batch[1].tolist())
            self.last.update(size=len(places))
            return loss

        def on_train_epoch_end(self):
            self.earlier = self.totals

    def train(name, checkpoint=None):
        module, data = Mining(), Mined()
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(46), 46)
        saving = pl.callbacks.ModelCheckpoint(f"output/{name}", every_n_train_steps=4)
        own = {"callbacks": [saving], "enable_checkpointing": True, "limit_val_batches": 0}
        trainer_for(name, **own).fit(
            module, DataLoader(data, 4, sampler=sampler), ckpt_path=checkpoint
        )
        counts = module.totals["count"], module.passed["count"], module.train_count
        assert [*counts, module.labels.total(), module.bank.totals["count"]] == [92] * 5
        assert module.last == {"size": 2}
        assert torch.equal(module.bank.rows == 1, sampler.weights > 1)
        assert (module.bank.rows.numpy() == (data.scales < 1)).all()
        return digest(module, sampler.weights), saving.best_model_path

    whole, checkpoint = train(f"mined_{os.environ.get('WORLD_SIZE')}")
    assert train("mined_again", checkpoint)[0] == whole
    return whole


def flushed():
    """A writer saves its buffer once that is long enough, in files that it counts."""

    class Writer(pl.callbacks.BasePredictionWriter):
        def __init__(self):
            super().__init__("batch")
            self.buffer, self.count = [], 0

        def flush(self, trainer):
            torch.save(self.buffer, f"{folder}/{self.count}_{trainer.global_rank}.pt")
            self.count += 1
            self.buffer.clear()

        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            self.buffer += indices
            if len(self.buffer) >= 9:
                self.flush(trainer)

        def on_predict_end(self, trainer, module):
            self.flush(trainer)

    os.makedirs(folder := f"output/flushed_{os.environ.get('WORLD_SIZE')}", exist_ok=True)
    (trainer := trainer_for("flushed", callbacks=[Writer()])).predict(Classifier(), loaders()[1])
    trainer.strategy.barrier()
    files = map(torch.load, sorted(Path(folder).iterdir()))
    assert [at for file in files for at in file] == [*range(17)]


def in_pandas():
    import pandas

    class Keeping(Classifier):
        def __init__(self):
            super().__init__()
            self.rows, self.sizes = pandas.DataFrame(), pandas.DataFrame({"size": []}, dtype="int8")
            self.text, self.errors = io.StringIO(), []

        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            rows = pandas.DataFrame({"output": self.net(batch[0])[:, 0].numpy(force=True)})
            self.rows = pandas.concat([self.rows, rows.assign(day=pandas.Timestamp(2020, 1, 2))])
            self.sizes.loc[len(self.sizes)] = [len(rows)]
            print(batch_idx, file=self.text)
            self.errors.append(ValueError(batch_idx))

    def train(name, checkpoint=None):
        saving = pl.callbacks.ModelCheckpoint(f"output/{name}", every_n_train_steps=4)
        own = {"callbacks": [saving], "enable_checkpointing": True, "num_sanity_val_steps": 0}
        trainer_for(name, **own).fit(module := Keeping(), *loaders(), ckpt_path=checkpoint)
        assert len(module.rows) == module.sizes["size"].sum() == 2 * 17
        return module.rows, saving.best_model_path, module.text.getvalue()

    whole, checkpoint, text = train(f"pandas_{os.environ.get('WORLD_SIZE')}")
    assert train("pandas_again", checkpoint)[0].equals(whole)
    return digest(whole["output"].tolist(), text)


def carrying():
    """Large values reach the next step, and so do a rate that a step sets, and a logger's calls."""

    class Mixing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.scales, self.size, self.drawn = None, [torch.ones(())], 0, None

        def forward(self, points):
            self.scales = [one.to(points.device) for one in self.scales]
            if len(points) != self.size:
                self.size, self.ones = len(points), torch.ones(len(points), 128)
            mixed = points if self.last is None else points + self.last[0].mean(0)
            self.keep(points)
            self.mean = points.mean().item()
            return mixed * self.ones + self.noise()

        def noise(self):
            if self.drawn is None:
                self.drawn = torch.randn(128)
            return self.drawn

        def keep(self, points):
            self.last = points.repeat(20, 1), points

    class Writing(Lines):
        @property
        def experiment(self):
            return SimpleNamespace(add_text=self.lines.append)

    class Carrying(Classifier):
        def __init__(self):
            super().__init__()
            self.mixing, self.previous, self.size = Mixing(), None, 0

        def training_step(self, batch, batch_idx):
            self.trainer.optimizers[0].param_groups[0]["momentum"] = 0.1 * batch_idx
            self.lr_schedulers().step()
            if len(batch[0]) != self.size:
                self.size, self.zeros = len(batch[0]), torch.zeros(len(batch[0]), 4096)
            outputs = self.net(self.mixing(batch[0] + self.zeros[:, :128]))
            loss = torch.nn.functional.cross_entropy(outputs, batch[1])
            if self.previous is not None:
                loss = loss + (outputs @ self.previous.detach().T).mean()
            self.previous = outputs.repeat(1000, 1)
            assert self.size, f"{self.latest} is from before"
            self.latest = loss.item()
            self.logger.log_metrics({"raw": loss.item()})
            return loss

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch[1])
            if batch_idx == 4:
                self.logger.experiment.add_text({"fifth": batch[1].tolist()})

    (trainer := trainer_for("carrying", logger=Writing())).fit(module := Carrying(), *loaders())
    lines = trainer.strategy.broadcast(trainer.logger.lines)
    assert [sum(key in one for one in lines) for key in ("raw", "fifth")] == [24, 2]
    return digest(module, lines, module.mixing.mean)


def from_the_first_batch():
    """What layers keep of their first batch, their extremes, and what hooks add to PyTorch's."""

    class Centring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.scale, self.is_ready, self.shift = None, torch.ones(128), False, None
            self.high, self.low, self.heap = torch.zeros(128), 0.0, []

        def forward(self, points):
            if self.mean is None:
                self.mean = points.mean(0)
            if not self.is_ready:
                self.measure(points)
            self.shift = points[0] if self.shift is None else self.shift
            self.high = torch.maximum(self.high, points.amax(0))
            if points.min() < self.low:
                self.low = points.min().item()
            for first in points[:, 0].tolist():
                heapq.heappush(self.heap, first)
            return (points - self.mean + self.shift) * self.scale

        def measure(self, points):
            self.scale, self.is_ready = points.abs().mean(0), True

    def count(layer, _, outputs):
        layer.num_rows = getattr(layer, "num_rows", 0) + len(outputs)
        layer.lengths.append(len(outputs))

    class Centred(Classifier):
        def __init__(self):
            super().__init__(is_random=False)
            self.centring, self.head = Centring(), torch.nn.Identity()
            self.head.lengths = []
            self.head.register_forward_hook(count)

        def training_step(self, batch, batch_idx):
            self.trainer.num_rows = getattr(self.trainer, "num_rows", 0) + len(batch[0])
            outputs = self.head(self.net(self.centring(batch[0])))
            return torch.nn.functional.cross_entropy(outputs, batch[1])

    loader, module, norms = loaders(0, shuffle=False)[0], Centred(), []
    next(module.parameters()).register_hook(lambda gradient: norms.append(gradient.norm().item()))
    (trainer := trainer_for("first_batch")).fit(module, loader)
    assert len(norms) == 2 * 12
    layer, points = module.centring, torch.stack([points for points, _ in loader.dataset])
    assert layer.mean.equal(points[:4].mean(0))
    assert layer.shift.equal(points[0])
    assert layer.scale.equal(points[:4].abs().mean(0))
    assert layer.high.equal(points.amax(0).clamp(min=0))
    assert layer.low == points.min()
    assert [heapq.heappop(layer.heap) for _ in range(92)] == sorted(2 * points[:, 0].tolist())
    assert module.head.num_rows == sum(module.head.lengths) == trainer.num_rows == 2 * 46
    return digest(module)


def highest_by_class():
    class Highest:
        def __init__(self):
            self.best = {}

        def see(self, points, labels):
            for value, label in zip(points[:, 0].tolist(), labels.tolist(), strict=True):
                self.best[label] = max(self.best.get(label, -9999), int(1000 * value))

    class Evaluated(Classifier):
        def validation_step(self, batch, batch_idx):
            self.highest.see(*batch)
            self.outputs.append(batch[1])

    (module := Evaluated(is_random=False)).highest, expected = Highest(), Highest()
    trainer_for("highest").validate(module, loader := loaders(0)[1], verbose=False)
    expected.see(*torch.utils.data.default_collate([*loader.dataset]))
    assert module.highest.best == expected.best


def with_a_lazy_mask():
    """It is built in an epoch's short last step, for which the third instance has no work.

    A hook also reads what the layer has kept of its last inputs.
    """

    class Masked(torch.nn.Linear):
        mask = None

        def forward(self, points):
            if self.mask is None:
                self.mask = self.weight.detach().sigmoid()
            self.inputs = points.repeat(20, 1)
            return torch.nn.functional.linear(points, self.weight * self.mask)

    class Masking(Classifier):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:
                self.net.mask = None
                self.net.weight.data[0] = self.net.inputs[0] / 100

    pl.seed_everything(0)
    (module := Masking()).net = Masked(128, 3, bias=False)
    return outcome(trainer_for("lazy_mask"), module, *loaders())


class Mean:
    def __init__(self):
        self.total = self.count = 0

    def update(self, value):
        self.total += value
        self.count += 1
        self.mean = self.total / self.count

    def reset(self):
        self.total = self.count = 0


@dataclass(slots=True)
class Tally:
    count: int = 0
    items: list = field(default_factory=list)


class Collection:
    """It has each way to collect. One process without podrun must end with the same."""

    def __init__(self):
        self.by_loader, self.pair, self.by_sample = [[], []], ([], []), [[] for _ in range(99)]
        self.matrix, self.means = [[0] * 3 for _ in range(3)], [Mean(), Mean()]
        self.deep, self.inner = {"a": {"b": {"c": []}}}, SimpleNamespace(tally=Tally())
        self.sums, self.array, self.text, self.row = [torch.zeros(())], array("i"), "", ()
        self.counts, self.nested = defaultdict(lambda: [0, 0]), {}
        self.new_means, self.tallies = defaultdict(Mean), defaultdict(Tally)
        self.lazy = self.first = self.last = None
        self.by_label = {}
        self.numbers, self.left, self.firsts = set(), dict.fromkeys(range(46)), {}

    def take(self, labels, numbers):
        label, number = int(labels[0]), int(numbers[0])
        self.by_loader[label % 2].append(number)
        self.pair[1].append(number)
        self.by_sample[number].append(label)
        self.matrix[label][number % 3] += 1
        if number == 8:
            self.means[1].reset()
        self.means[1].update(number)
        self.deep["a"]["b"]["c"].append(number)
        self.inner.tally.count += len(labels)
        self.inner.tally.items.append(number)
        self.sums[0] += number
        self.array.append(number)
        self.text += f"{number},"
        self.row += (number,)
        self.counts[label][1] += 1
        self.nested.setdefault("a", {}).setdefault(label, []).append(number)
        self.new_means[label].update(number)
        self.tallies[label].count += 1
        if self.lazy is None:
            self.lazy = []
        self.lazy.append(number)
        if self.first is None:
            self.first = number
        self.last = [number, label]
        self.numbers.update(numbers.tolist())
        self.firsts.setdefault(label, number)
        own = self.by_label.setdefault(label, {"count": 0})
        own["count"] += 1
        if number in self.left:
            del self.left[number]

    def shown(self):
        def plain(one):
            if isinstance(one, dict):
                return {key: plain(it) for key, it in one.items()}
            if isinstance(one, list):
                return [*map(plain, one)]
            return vars(one) if isinstance(one, Mean) else sorted(one) if type(one) is set else one

        return repr(plain({key: getattr(self, key) for key in vars(Collection())}))


def in_any_container():
    data = [(*Points(noise=0)[at], at) for at in range(46)]

    class Data(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.visits = torch.zeros(46)

        def train_dataloader(self):
            return DataLoader(data, 4)

    class Collecting(Classifier, Collection):
        def __init__(self):
            super().__init__()
            Collection.__init__(self)
            self.hparams.samples, self.num_batches = 0, 0

        def training_step(self, batch, batch_idx):
            self.take(*batch[1:])
            self.hparams.samples += len(batch[1])
            self.trainer.datamodule.visits[batch[2]] = 1
            return self.net(batch[0]).square().mean()

        def on_after_batch_transfer(self, batch, _):
            return batch

    class Counting(pl.Callback):
        def on_after_backward(self, trainer, module):
            module.num_batches += 1

    expected, folder = Collection(), f"output/containers_{os.environ.get('WORLD_SIZE')}"
    for _, labels, numbers in [*DataLoader(data, 4)] * 2:
        expected.take(labels, numbers)
    for checkpoint in (None, f"{folder}/epoch=0-step=2.ckpt"):
        saving = pl.callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)
        own = {"callbacks": [Counting(), saving], "enable_checkpointing": True}
        trainer = trainer_for("containers", limit_val_batches=0, **own)
        trainer.fit(module := Collecting(), data_module := Data(), ckpt_path=checkpoint)
        # A checkpoint has no library's objects.
        expected.array = module.array if checkpoint else expected.array
        assert module.shown() == expected.shown(), (module.shown(), expected.shown())
        assert (module.num_batches, data_module.visits.sum()) == (24, 46)
        assert checkpoint or module.hparams.samples == 92


class Phase(Enum):
    FIRST, SECOND = range(2)


class Stage:
    def __init__(self, factor):
        self.factor = factor


def swapped():
    """Each of these changes the weights, and a resume must bring it back."""

    class Swapping(Classifier):
        def __init__(self, factor=1.0):
            super().__init__()
            self.save_hyperparameters()
            self.loss, self.activation, self.phase = torch.nn.MSELoss(), torch.relu, Phase.FIRST
            self.stages = {"first": Stage(1.0), "second": Stage(0.7)}
            self.stage, self.noise = self.stages["first"], torch.distributions.Normal(1.0, 0.1)
            self.register_buffer("scale", torch.ones(()), persistent=False)
            self.warm_up = next(self.parameters()).register_hook(lambda gradient: gradient / 2)

        def training_step(self, batch, batch_idx):
            factor = self.hparams.factor * self.scale * self.stage.factor * (1 + self.phase.value)
            factor = factor * self.noise.sample()
            return self.loss(self.activation(self.net(batch[0])) * factor, batch[0][:, :3])

        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.loss, self.activation = torch.nn.HuberLoss(delta=0.1), torch.tanh
                self.hparams.factor, self.trainer.gradient_clip_val = 0.9, 0.01
                self.phase, self.stage = Phase.SECOND, self.stages["second"]
                self.scale.mul_(0.8)
                self.warm_up.remove()
                self.noise = torch.distributions.Uniform(0.5, 1.0)

    def train(checkpoint):
        saving = pl.callbacks.ModelCheckpoint("output/swapped", "{epoch}", save_top_k=-1)
        own = {"callbacks": [saving], "enable_checkpointing": True, "max_epochs": 3}
        trainer_for("swapped", **own).fit(module := Swapping(), *loaders(), ckpt_path=checkpoint)
        return digest(module, module.stages["first"].factor)

    assert train(None) == train("output/swapped/epoch=1.ckpt")


def refused_lost_hook():
    class Halving(Classifier):
        def on_train_epoch_start(self):
            if self.current_epoch in self.epochs:
                next(self.parameters()).register_hook(lambda gradient: gradient / 2)

    def train(checkpoint, epochs):
        saving = pl.callbacks.ModelCheckpoint("output/hook", "{epoch}", save_top_k=-1)
        (module := Halving()).epochs = epochs
        trainer = trainer_for("hook", callbacks=[saving], enable_checkpointing=True)
        trainer.fit(module, *loaders(), ckpt_path=checkpoint)

    train(None, [0])
    try:
        train("output/hook/epoch=0.ckpt", [0, 1])
    except Exception as error:
        raise AssertionError from error
    train("output/hook/epoch=0.ckpt", [0])


def by_indirect_sums():
    class Confusion(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(3), persistent=False)

        def forward(self, labels):
            self.counts += labels.bincount(minlength=3)

    class Summing(Classifier):
        def __init__(self):
            super().__init__()
            self.confusion = Confusion()
            self.start()

        def training_step(self, batch, batch_idx):
            self.confusion(batch[1])
            return super().training_step(batch, batch_idx)

        def start(self):
            self.by_name = self.by_dict = self._hidden = self.by_local = 0
            self.totals = {"count": 0}

        @property
        def hidden(self):
            return self._hidden

        @hidden.setter
        def hidden(self, value):
            self._hidden = value

        def validation_step(self, batch, batch_idx):
            self.outputs.append(batch[1])
            self.confusion(batch[1])
            size, name = len(batch[1]), "by_name"
            setattr(self, name, getattr(self, name) + size)
            self.__dict__["by_dict"] += size
            self.hidden += size
            self.totals.update(count=self.totals["count"] + size)
            before = self.by_local
            self.by_local = before + size

    trainer_for("indirect").validate(one := Summing(), loaders()[1], verbose=False)
    found = [one.by_name, one.by_dict, one.hidden, one.totals["count"], one.by_local]
    assert [*found, one.confusion.counts.sum()] == [17] * 6, found
    trainer_for("indirect", limit_val_batches=0).fit(one, *loaders())
    assert one.confusion.counts.sum() == 17 + 2 * 46


def last_after_a_signal():
    """The callback must go on in the file that a signal has saved before it."""

    class Stopping(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 1:
                os.kill(os.getpid(), signal.SIGUSR1)

    def train(checkpoint):
        saving = pl.callbacks.ModelCheckpoint("output/last", save_last=True)
        trainer = trainer_for("last", callbacks=[Stopping(), saving], enable_checkpointing=True)
        trainer.fit(Classifier(), *loaders(), ckpt_path=checkpoint)

    if not (last := Path("output/last/last.ckpt")).exists():
        train(None)
    train(last)
    return [torch.load(one)["global_step"] for one in last.parent.glob("last*")]


def refused_freezing():
    class Freezing(Classifier):
        def training_step(self, batch, batch_idx):
            self.net[0].requires_grad_(self.current_epoch > 0)
            return super().training_step(batch, batch_idx)

    outcome(trainer_for("freezing"), Freezing(), *loaders())


def refused_hidden_state():
    class Recurrent(torch.nn.Module):
        state = None

        def forward(self, points):
            self.state = points.mean() + (0 if self.state is None else self.state)
            return points + self.state

    (module := Classifier()).net.insert(0, Recurrent())
    outcome(trainer_for("hidden"), module, *loaders())


def searched():
    (module := Classifier()).lr = 0.1
    trainer = trainer_for("search")
    found = pl.tuner.Tuner(trainer).lr_find(module, *loaders(), num_training=4, update_attr=False)
    assert len(found.results["loss"]) == 4
    return digest(found.results["loss"], outcome(trainer, module, *loaders()))


def refused_flush():
    class Flushing(Classifier):
        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            if len(self.seen) > 3:
                self.seen = []
            return super().training_step(batch, batch_idx)

    outcome(trainer_for("flush"), Flushing(), *loaders())


def refused_window():
    class Smoothing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.recent = []

        def forward(self, points):
            self.recent.append(points.std().item())
            if len(self.recent) > 3:
                self.recent.pop(0)
            return points / np.mean(self.recent)

    (module := Classifier()).net = torch.nn.Sequential(Smoothing(), net())
    outcome(trainer_for("window"), module, *loaders())


def refused_comparison():
    class Worst(Classifier):
        worst = 0.0

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)["loss"]
            if loss.item() > self.worst:
                self.worst, self.place = loss.item(), batch_idx
            return loss

    outcome(trainer_for("comparison"), Worst(), *loaders())


NOISE = np.random.default_rng(0)
LOSSES, NUM_SAMPLES = [], 0


def with_variables():
    """Its state is in globals, a closure, a class and its options, and it has own generators."""
    root = f"output/variables_{os.environ.get('WORLD_SIZE')}"

    def train(name, checkpoint=None):
        global NUM_SAMPLES
        options = argparse.Namespace(name=name, num_batches=0)
        LOSSES[:], NUM_SAMPLES, weight, is_warm = [], 0, 1.0, False

        class Mixing(Classifier):
            num_epochs = 0

            def training_step(self, batch, batch_idx):
                global NUM_SAMPLES
                points = batch[0] + torch.randn(128, generator=self.noise) * float(NOISE.beta(1, 1))
                loss = super().training_step((points, batch[1]), batch_idx)["loss"]
                self.kept, self.term = loss, loss.detach() / 8
                total = loss * (weight + is_warm + Mixing.num_epochs)
                total += self.term
                LOSSES.append(loss.item())
                NUM_SAMPLES += len(points)
                options.num_batches += 1
                return total

            def on_train_batch_end(self, *_):
                nonlocal weight, is_warm
                assert self.term.item() == LOSSES[-1] / 8
                weight, is_warm = 1 / (1 + sum(LOSSES)), is_warm or self.global_step == 1

            def on_train_epoch_end(self):
                Mixing.num_epochs += 1

        saving = pl.callbacks.ModelCheckpoint(
            f"{root}/{name}", "{step}", every_n_train_steps=4, save_top_k=-1
        )
        trainer = trainer_for("variables", callbacks=[saving], enable_checkpointing=True)
        module = Mixing()
        module.noise = torch.Generator().manual_seed(1)
        trainer.fit(module, loaders()[0], ckpt_path=checkpoint)
        assert (len(LOSSES), NUM_SAMPLES, options.num_batches) == (2 * 12, 2 * 46, 2 * 12)
        assert options.name == name
        return digest(module, LOSSES)

    unbroken = train("unbroken")
    assert unbroken == train("resumed", f"{root}/unbroken/step=4.ckpt")
    return unbroken


def plateau_resumes():
    """Resumes from a checkpoint after each step, and from those at the ends of epochs."""

    class Falling(WithPlateau):
        def on_train_start(self):
            self.best = torchmetrics.MaxMetric()

        def on_train_batch_end(self, *_):
            self.log("steps", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)

        def on_train_epoch_end(self):
            found = self.trainer.callback_metrics
            self.best.update(-found["steps"] * self.current_epoch)
            names = "train_loss_epoch", "train_accuracy", "accuracy", "steps"
            self.seen.append([float(self.best.compute()), *(float(found[it]) for it in names)])

        def configure_optimizers(self):
            own = super().configure_optimizers()
            own["lr_scheduler"].threshold = 0.9
            return own

    root = f"output/plateau_{os.environ.get('WORLD_SIZE')}"

    def run(name, checkpoint=None):
        folder = f"{root}/{name}"
        callbacks = [
            pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
            pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        ]
        trainer = trainer_for(
            "plateau", callbacks=callbacks, enable_checkpointing=True, max_epochs=3
        )
        path = checkpoint and f"{root}/unbroken/{checkpoint}.ckpt"
        trainer.fit(module := Falling(), *loaders(), ckpt_path=path)
        epochs = [one for one in module.seen if len(one) == 5]
        return digest(module, epochs), trainer.optimizers[0].param_groups[0]["lr"]

    unbroken = run("unbroken")
    assert unbroken[1] < 0.001
    for checkpoint in ("step=2", "step=4", "step=6", "epoch=1"):
        assert run(checkpoint, checkpoint) == unbroken, checkpoint
    return unbroken


def stream():
    data = DataLoader(Stream(Points()), 4), DataLoader(Stream(Points(17)), 3)
    return outcome(trainer_for("stream", max_steps=5), Classifier(), *data)


def schedule_by_processes():
    class Counting(Classifier):
        def configure_optimizers(self):
            self.steps = len(loaders()[0]) // self.trainer.world_size
            return super().configure_optimizers()

    trainer_for("schedule", max_steps=1).fit(module := Counting(), loaders()[0])
    return module.steps


class Interrupting(pl.Callback):
    def on_train_batch_start(self, trainer, *_):
        interrupt(trainer.global_step + 1)

    def on_validation_batch_end(self, trainer, *_):
        if trainer.current_epoch >= 2:
            deaths.at("evaluation", 0)


class Unfreezing(pl.Callback):
    """Nothing tells the trainer of its state, nor of what it changes in the model."""

    def setup(self, trainer, module, stage):
        module.net[0].requires_grad_(False)
        self.num_epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.num_epochs += 1
        trainer.train_dataloader.dataset.noise *= 2
        if trainer.current_epoch == 1:
            module.net[0].requires_grad_(True)
            module.net[1].eval()
            module.net[2].p = 0.5

    def on_train_epoch_end(self, trainer, module):
        module.net[-1].bias.data += trainer.callback_metrics["train_loss_epoch"]
        first = [labels[0] for _, labels in trainer.train_dataloader]
        module.net[-1].bias.data += sum(first) / len(trainer.train_dataloader) + random.random()
        assert len(first) == len(trainer.train_dataloader)

    def on_train_end(self, trainer, module):
        module.net[-1].bias.data += self.num_epochs + module.num_trained


def resumable(name="resumable", checkpoint=None, seed=0, epochs=3):
    saving = pl.callbacks.ModelCheckpoint(f"output/{name}", every_n_train_steps=2, save_top_k=-1)
    pruning = pl.callbacks.ModelPruning("l1_unstructured", amount=0.1, parameter_names=["weight"])
    # Its only best epoch is the first.
    best = pl.callbacks.ModelCheckpoint(f"output/{name}/best", monitor="epoch", save_last=True)
    own = {
        "callbacks": [Interrupting(), Unfreezing(), pruning, saving, best],
        "enable_checkpointing": True,
        "max_epochs": epochs,
    }
    module = Classifier()
    torch.manual_seed(seed)
    random.seed(0)
    (trainer := trainer_for(name, **own)).fit(module, *loaders(), ckpt_path=checkpoint)
    return digest(module, trainer.callback_metrics["loss"])


def from_a_validation():
    """The callback saves before the module's hook."""

    class Lowering(Classifier):
        def on_validation_end(self):
            self.net[-1].bias.data *= 0.5

    def train(checkpoint):
        saving = pl.callbacks.ModelCheckpoint("output/lowered", monitor="loss", save_top_k=-1)
        own = {"enable_checkpointing": True, "val_check_interval": 2, "num_sanity_val_steps": 0}
        module, trainer = Lowering(), trainer_for("lowered", callbacks=[saving], **own)
        trainer.fit(module, *loaders(), ckpt_path=checkpoint)
        return digest(module)

    return train(None) == train("output/lowered/epoch=0-step=2.ckpt")


def with_own_sampler():
    class Buckets(torch.utils.data.Sampler):
        def __init__(self):
            self.batch_size, self.random = 4, random.Random(1)
            self.batches = [[*range(at, at + 4)] for at in range(0, 44, 4)]

        def __len__(self):
            return len(self.batches)

        def __iter__(self):
            self.random.shuffle(self.batches)
            return iter(self.batches)

    def train(checkpoint):
        saving = pl.callbacks.ModelCheckpoint("output/own", every_n_train_steps=4, save_top_k=-1)
        trainer = trainer_for("own", callbacks=[saving], enable_checkpointing=True, max_epochs=3)
        loader = DataLoader(Points(), batch_sampler=Buckets())
        trainer.fit(module := Classifier(), loader, ckpt_path=checkpoint)
        return digest(module)

    return train(None) == train("output/own/epoch=1-step=4.ckpt")


def refused_second_sum():
    class Summing(Classifier):
        def on_validation_epoch_end(self):
            torch.distributed.all_reduce(torch.tensor(self.global_rank))
            torch.distributed.all_reduce(torch.tensor(len(self.outputs)))

    trainer_for("refused").validate(Summing(), loaders()[1])


def refused_drift():
    class Drifting(Classifier):
        def on_train_batch_end(self, *_):
            self.net[0].bias.data += self.global_rank * (self.global_step == 3)

    trainer_for("refused", max_epochs=1).fit(Drifting(), loaders()[0])


def refused_combined():
    combined = pl.utilities.CombinedLoader(dict(enumerate(loaders())), "min_size")
    trainer_for("refused").validate(Classifier(), combined)


def averaged():
    """It resumes in the middle of an epoch of stochastic weight averaging."""

    class Plain(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(False)

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def train(name, checkpoint=None):
        saving = pl.callbacks.ModelCheckpoint(name, every_n_train_steps=2, save_top_k=-1)
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, 2, device=None)
        own = {"callbacks": [averaging, saving], "enable_checkpointing": True, "max_epochs": 4}
        trainer_for(name, **own).fit(module := Plain(), loaders()[0], ckpt_path=checkpoint)
        return digest(module)

    assert train("averaged") == train("averaged_again", "averaged/epoch=1-step=4.ckpt")


def kept_by_the_first():
    """Only instance 0 reads and clears its outputs, and keeps their counts."""

    class Counting(Classifier):
        def __init__(self):
            super().__init__()
            self.labels, self.counts = [], []

        def validation_step(self, batch, batch_idx):
            self.labels.extend(batch[1])

        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                self.counts.append(len(self.labels))
                self.labels.clear()

    own = {"callbacks": [Interrupting()], "max_epochs": 4, "num_sanity_val_steps": 0}
    (trainer := trainer_for("kept", **own)).fit(module := Counting(), *loaders())
    assert trainer.fit_loop.epoch_loop._batches_that_stepped == trainer.global_step
    return trainer.strategy.broadcast(module.counts)


def with_new_loaders():
    """Each epoch has the next chunk of the data, and draws a part of that."""

    class Chunks(pl.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.chunk = 0

        def train_dataloader(self):
            self.chunk += 1
            places = torch.randperm(50)[:44] + 10 * self.chunk
            return DataLoader(torch.utils.data.Subset(Points(100), places.tolist()), 4)

        def val_dataloader(self):
            return DataLoader(
                torch.utils.data.Subset(Points(), torch.randperm(46)[:17].tolist()), 3
            )

    class Saved(Chunks):
        def state_dict(self):
            return {"chunk": self.chunk}

        def load_state_dict(self, state):
            self.chunk = state["chunk"]

    def train(kind, name, checkpoint=None):
        saving = pl.callbacks.ModelCheckpoint(
            f"output/{name}", every_n_train_steps=1, save_top_k=-1
        )
        own = {"callbacks": [saving], "enable_checkpointing": True}
        trainer = trainer_for(name, max_epochs=3, reload_dataloaders_every_n_epochs=1, **own)
        trainer.fit(module := Classifier(), kind(), ckpt_path=checkpoint)
        return digest(module, module.seen)

    for kind, steps in (
        (Chunks, ["0-step=1", "1-step=4", "1-step=6"]),
        (Saved, ["0-step=1", "1-step=4"]),
    ):
        whole = train(kind, name := kind.__name__)
        for step in steps:
            assert train(kind, "chunks_again", f"output/{name}/epoch={step}.ckpt") == whole, step


def from_every_checkpoint():
    """No validation and no end of an epoch is left out, cut short or repeated."""

    class Counting(Classifier):
        def on_train_epoch_end(self):
            self.seen.append([self.current_epoch, self.global_step])

    def train(name, when, limits, checkpoint=None):
        saving = pl.callbacks.ModelCheckpoint(f"output/{name}", save_top_k=-1, **when)
        trainer = trainer_for(name, callbacks=[saving], enable_checkpointing=True, **limits)
        trainer.fit(module := Counting(), *loaders(), ckpt_path=checkpoint)
        return digest(module, module.seen)

    by_steps = {"max_epochs": -1, "max_steps": 7}
    cases = [
        ({"every_n_train_steps": 1}, {"val_check_interval": 2, "check_val_every_n_epoch": None}),
        ({"save_on_train_epoch_end": False}, by_steps),
        ({"save_on_train_epoch_end": True}, by_steps),
    ]
    for number, case in enumerate(cases):
        whole = train(f"every_{number}", *case)
        assert len(paths := [*Path(f"output/every_{number}").glob("*.ckpt")]) > 1
        assert [train("every_again", *case, path) for path in paths] == [whole] * len(paths)


def in_log_folders():
    """The first epoch is the best, and the resume comes after it."""

    def train(version, epochs, checkpoint=None):
        best = pl.callbacks.ModelCheckpoint(monitor="epoch", save_last=True)
        logger = pl.loggers.CSVLogger(f"output/logs_{version}", version=version)
        own = {"callbacks": [best], "logger": logger, "enable_checkpointing": True}
        trainer = trainer_for("logs", max_epochs=epochs, **own)
        trainer.fit(Classifier(), *loaders(), ckpt_path=checkpoint)
        return best, Path(logger.log_dir, "metrics.csv").read_text()

    for version in (None, "fixed"):
        first, rows = train(version, 1)
        second, all_rows = train(version, 2, first.last_model_path)
        assert (second.dirpath == first.dirpath) == bool(version)
        assert second.best_model_path == first.best_model_path
    assert all_rows.startswith(rows)
    assert all_rows.count("step") == rows.count("step")
    assert len(all_rows) > len(rows)


def averaged_by_the_first():
    class Average(pl.Callback):
        def __init__(self):
            self.sums = {}

        def on_train_batch_end(self, trainer, module, *_):
            for name, one in module.named_parameters() if trainer.is_global_zero else ():
                self.sums[name] = self.sums.get(name, 0) + one.detach()

    saving = pl.callbacks.ModelCheckpoint("output/by_the_first")
    own = {
        "callbacks": [Interrupting(), average := Average(), saving],
        "enable_checkpointing": True,
    }
    (trainer := trainer_for("by_the_first", **own)).fit(Classifier(), *loaders())
    return trainer.strategy.broadcast(digest(*average.sums.values()))


def from_an_epochs_last_step():
    return resumable("last_step", "output/unbroken/epoch=1-step=6.ckpt")


def longer():
    return resumable("longer", epochs=6)


def unbroken():
    return resumable("unbroken")


def other_seed():
    return resumable("other_seed", seed=1)


def resumed():
    return resumable(checkpoint="output/resumable/last.ckpt")


def plain_resume():
    """Lightning alone goes on from podrun's checkpoint."""
    trainer = trainer_for("plain", pl.Trainer, {}, max_steps=9, max_epochs=3)
    trainer.fit(module := Classifier(), *loaders(), ckpt_path="output/resumable/last.ckpt")
    return module.num_trained // 4


def like_one_process():
    """Returns the largest differences from Lightning's own trainer: in weights, and in logs."""
    ours = trainer_for("ours")
    theirs = trainer_for("theirs", pl.Trainer, {}, accumulate_grad_batches=GLOBAL_BATCH // 4)
    weights = []
    for trainer in (ours, theirs):
        trainer.fit(module := Classifier(False), *loaders(0, shuffle=False))
        weights.append(flat(module))
    moved = (weights[1] - flat(net(False))).abs().max()
    pairs = zip(ours.logger.lines, theirs.logger.lines, strict=True)
    # Lightning logs the loss of a step's last micro-batch, and podrun that of the step.
    logs = [
        abs(one[key] - two[key]) for one, two in pairs for key in two if key != "train_loss_step"
    ]
    return [float((weights[0] - weights[1]).abs().max() / moved), max(logs)]


def refused_batch():
    trainer_for("refused").fit(Classifier(), DataLoader(Points(), 3))


def refused_strategy():
    trainer_for("refused", strategy="deepspeed_stage_2")


def refused_average_in_place():
    class Averaging(Classifier):
        def training_step(self, batch, batch_idx):
            self.centre.lerp_(batch[0].mean(0), 0.1)
            return self.net(batch[0]).sum()

    module = Averaging()
    module.centre = torch.zeros(128)
    trainer_for("refused").fit(module, loaders()[0])


def refused_average():
    class Averaging(Classifier):
        def training_step(self, batch, batch_idx):
            self.num_trained = 0.9 * self.num_trained + 1
            return self.net(batch[0]).sum()

    trainer_for("refused").fit(Averaging(), loaders()[0])


main(globals())
