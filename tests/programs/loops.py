"""Composes training loops at random, and runs each until it is killed, or to its end.

    loops.py FRAMEWORK DIRECTORY START SEED...

START numbers the starts of a job, and so chooses the kills; `whole` and `last` have none. It prints
one line of JSON for each loop.
"""

import itertools
import json
import os
import random
import signal
import sys
from collections import deque
from types import SimpleNamespace

import numpy as np

import podrun

EPOCHS, SAMPLES, BATCH = 4, 28, 6
STEPS = 17
CHOICES = {
    "outer": ["range", "while", "own", "top", "bottom", "zip", "endless", "next", "cycle"],
    "after_step": ["last", "last", "before_schedule", "before_update", "first"],
    "wrapper": ["none", "none", "progress", "ahead", "far_ahead", "list", "pair", "cut"],
    "data": ["shuffled", "by_epoch", "own_generator", "counting", "stream"],
    "every": [1, 2, 3, 5],
    "accumulate": [1, 1, 1, 2],
}
OPTIONS = {
    "passes": ["peek", "before", "head", "tail", "middle", "by_batch", "held_out", "unlisted"],
    "changes": ["decay", "schedule", "thaw", "group", "sum", "noise", "draw", "mode", "attribute"],
}


class Killed(BaseException):
    pass


def compose(seed, framework):
    draw = random.Random(seed)
    loop = {name: draw.choice(values) for name, values in CHOICES.items()}
    loop |= {name: [one for one in all if draw.random() < 0.25] for name, all in OPTIONS.items()}
    if framework == "jax" and loop["data"] != "stream":
        loop["data"] = "shuffled"
    # A cut counts the batches of a pass, so the loop must have epochs to count in.
    if loop["wrapper"] == "cut" and loop["outer"] not in ("range", "own"):
        loop["wrapper"] = "none"
    if loop["outer"] == "cycle":
        loop["wrapper"] = "none"
    return SimpleNamespace(**loop)


class Noisy:
    noise = 0.1

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        values = np.sin(np.arange(4) + index) + self.noise * np.random.randn(4)
        return values.astype("f4"), np.float32(index)


class Sampler:
    def __init__(self, kind):
        self.kind, self.epoch, self.calls = kind, 0, 0
        self.generator = np.random.default_rng(1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return SAMPLES

    def __iter__(self):
        self.calls += 1
        seed = {"by_epoch": self.epoch, "counting": self.calls}.get(self.kind)
        generator = self.generator if seed is None else np.random.default_rng(seed)
        return iter(generator.permutation(SAMPLES).tolist())


class OnTorch:
    def __init__(self, loop):
        import torch

        import podrun.torch

        self.torch, self.loop = torch, loop
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 6), torch.nn.Dropout(0.2), torch.nn.Linear(6, 1)
        self.model = model = torch.nn.Sequential(*layers)
        model.scale = 1.0
        model[0].requires_grad_(not {"thaw", "group"} & set(loop.changes))
        trained = model[2] if "group" in loop.changes else model
        self.optimizer = torch.optim.Adam(trained.parameters(), 0.05)
        self.replicas = podrun.torch.Replicas(model)
        self.state = {"model": model, "optimizer": self.optimizer}

    def loader(self, data, kind, **options):
        class Stream(self.torch.utils.data.IterableDataset):
            def __iter__(self):
                return (data[index] for index in np.random.permutation(SAMPLES))

        if kind == "shuffled":
            options["shuffle"] = True
        elif kind != "stream":
            options["sampler"] = Sampler(kind)
        source = Stream() if kind == "stream" else data
        if kind == "stream":
            source.data = data
        return podrun.torch.Loader(source, global_batch_size=BATCH, micro_batch_size=2, **options)

    @staticmethod
    def sums(model, batch):
        values, indices = batch
        loss = (model(values) * model.scale - 1).square().sum()
        return {"loss": loss, "samples": (indices + 1).log().sum()}, len(indices)

    def backward(self, batch):
        return self.replicas.backward(self.sums, batch)

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self, batches):
        return self.replicas.evaluate(self.sums, batches)["loss"]

    def scale_rate(self, factor):
        for group in self.optimizer.param_groups:
            group["lr"] *= factor

    def begin_epoch(self, epoch):
        changes, model = self.loop.changes, self.model
        if epoch == 1 and {"thaw", "group"} & set(changes):
            model[0].requires_grad_(True)
            if "group" in changes:
                self.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        if epoch == 1 and "mode" in changes:
            model[1].eval()
        if "attribute" in changes:
            model.scale *= 0.9

    def weights(self):
        return podrun.torch.weights_hash(self.model)


class OnJax:
    functions = None

    def __init__(self, loop):
        import jax.numpy as jnp

        import podrun.jax

        def sums(weights, batch, key):
            values, indices = batch
            loss = jnp.square(values @ weights - 1).sum()
            return {"loss": loss, "samples": jnp.log(indices + 1).sum()}, len(indices)

        # Made once, or each loop would compile them.
        OnJax.functions = OnJax.functions or (
            podrun.jax.value_and_grad(sums),
            podrun.jax.mean(sums),
        )
        self.held = {"weights": jnp.ones(4), "gradient": jnp.zeros(4), "rate": 0.05}
        self.state = {"held": self.held}

    def loader(self, data, kind, **options):
        class Stream:
            def __iter__(self):
                order = np.random.permutation(SAMPLES)
                for start in range(0, SAMPLES, BATCH):
                    samples = [data[index] for index in order[start : start + BATCH]]
                    yield tuple(map(np.stack, zip(*samples, strict=True)))

        if kind == "stream":
            stream = Stream()
            stream.data = data
            return podrun.jax.Loader(stream, micro_batch_size=2, **options)
        sizes = {"global_batch_size": BATCH, "micro_batch_size": 2}
        return podrun.jax.Loader(data, shuffle=True, **sizes, **options)

    def backward(self, batch):
        means, gradient = self.functions[0](self.held["weights"], batch)
        self.held["gradient"] += gradient
        return means

    def update(self):
        self.held["weights"] -= self.held["rate"] * self.held["gradient"]
        self.held["gradient"] *= 0

    def evaluate(self, batches):
        return float(self.functions[1](self.held["weights"], batches)["loss"])

    def scale_rate(self, factor):
        self.held["rate"] *= factor

    def begin_epoch(self, epoch):
        pass

    def weights(self):
        return np.asarray(self.held["weights"]).tobytes().hex()


def ahead(batches, depth):
    queue = deque()
    for batch in batches:
        queue.append(batch)
        if len(queue) > depth:
            yield queue.popleft()
    yield from queue


class Run:
    def __init__(self, loop, framework, kill):
        random.seed(0)
        np.random.seed(0)
        self.loop, self.killer, self.seen = loop, kill, []
        self.trainer = trainer = {"torch": OnTorch, "jax": OnJax}[framework](loop)
        self.data = Noisy()
        self.loader = trainer.loader(self.data, loop.data)
        self.partner = trainer.loader(Noisy(), "shuffled", seed=1)
        self.held_out = trainer.loader(Noisy(), "shuffled", seed=2)
        self.own = {"epoch": 0, "sum": 0.0, "sums": [], "updates": 0}
        self.state = trainer.state | {"loader": self.loader, "own": self.own}
        if loop.wrapper == "pair":
            self.state["partner"] = self.partner
        if "held_out" in loop.passes:
            self.state["held_out"] = self.held_out

    def kill(self):
        # A cut is learned from the first epoch. A resume within that has a test of its own.
        if self.loop.wrapper != "cut" or self.own["updates"] > 6:
            self.killer()

    def wrapped(self):
        loader = self.loader
        return {
            "none": lambda: loader,
            "progress": lambda: (batch for batch in loader),
            "ahead": lambda: ahead(loader, 1),
            "far_ahead": lambda: ahead(loader, 3),
            "list": lambda: list(loader),
            "pair": lambda: zip(loader, self.partner, strict=True),
            "cut": lambda: itertools.islice(loader, 3),
        }[self.loop.wrapper]()

    def evaluate(self, loader):
        if "by_batch" in self.loop.passes:
            loss = sum(self.trainer.evaluate([batch]) for batch in loader)
        else:
            loss = self.trainer.evaluate(loader)
        self.kill()
        return loss

    def head(self, epoch):
        loop, trainer = self.loop, self.trainer
        trainer.begin_epoch(epoch)
        if "decay" in loop.changes:
            trainer.scale_rate(0.8)
        if "sum" in loop.changes:
            self.own["sum"] = 0.0
        if "noise" in loop.changes:
            self.data.noise *= 1.5
        if "draw" in loop.changes:
            trainer.scale_rate(random.uniform(0.9, 1.1))
        if "head" in loop.passes:
            self.evaluate(self.loader)
        self.kill()

    def tail(self):
        loop = self.loop
        self.kill()
        self.own["sums"].append(self.own["sum"])
        if "tail" in loop.passes:
            self.evaluate(self.loader)
        if {"held_out", "unlisted"} & set(loop.passes):
            self.trainer.scale_rate(1 - self.evaluate(self.held_out) % 0.1)
        if "schedule" in loop.changes:
            self.trainer.scale_rate(0.9)
        self.kill()

    def step(self, batch):
        loop, trainer, checkpoints = self.loop, self.trainer, self.checkpoints

        def count_at(place):
            if loop.after_step == place:
                checkpoints.after_step()
            self.kill()

        count_at("first")
        samples = 0.0
        for one in batch if isinstance(batch, tuple) else [batch]:
            means = trainer.backward(one)
            self.own["sum"] += float(means["loss"])
            samples += float(means["samples"])
        self.own["updates"] += 1
        self.seen.append([self.own["updates"], samples])
        count_at("before_update")
        if self.own["updates"] % loop.accumulate == 0:
            trainer.update()
        count_at("before_schedule")
        trainer.scale_rate(random.uniform(0.98, 1) if "draw" in loop.changes else 0.99)
        if "middle" in loop.passes and self.own["updates"] % 4 == 0:
            self.evaluate(self.loader)
        count_at("last")

    def train(self, directory):
        if "peek" in self.loop.passes:
            next(iter(self.loader))
        with podrun.Checkpoints(directory, self.state, every=self.loop.every) as self.checkpoints:
            if "before" in self.loop.passes:
                self.evaluate(self.loader)
            getattr(self, f"by_{self.loop.outer}")()

    def epoch(self, epoch):
        self.head(epoch)
        for batch in self.wrapped():
            self.step(batch)
        self.tail()

    def by_range(self):
        for epoch in range(self.loader.epoch, EPOCHS):
            self.epoch(epoch)

    def by_while(self):
        while self.loader.epoch < EPOCHS:
            self.epoch(self.loader.epoch)

    def by_own(self):
        for epoch in range(self.own["epoch"], EPOCHS):
            self.loader.set_epoch(epoch)
            self.epoch(epoch)
            self.own["epoch"] = epoch + 1

    def by_top(self):
        for epoch in itertools.count(self.loader.epoch):
            self.head(epoch)
            for batch in self.wrapped():
                if self.checkpoints.step >= STEPS:
                    return
                self.step(batch)
            self.tail()

    def by_bottom(self):
        while self.checkpoints.step < STEPS:
            for batch in self.wrapped():
                self.step(batch)
                if self.checkpoints.step == STEPS:
                    break

    def by_zip(self):
        while self.checkpoints.step < STEPS:
            for batch, _ in zip(self.wrapped(), range(self.checkpoints.step, STEPS), strict=False):
                self.step(batch)

    def by_endless(self):
        endless = (batch for _ in itertools.count() for batch in self.wrapped())
        for batch in itertools.islice(endless, STEPS - self.checkpoints.step):
            self.step(batch)

    def by_cycle(self):
        for _, batch in zip(range(self.checkpoints.step, STEPS), itertools.cycle(self.loader)):
            self.step(batch)

    def by_next(self):
        batches = iter(self.wrapped())
        for step in range(self.checkpoints.step, STEPS):
            self.trainer.scale_rate(1 + (step % 3 - 1) / 10)
            if (batch := next(batches, None)) is None:
                batches = iter(self.wrapped())
                batch = next(batches)
            self.step(batch)


def killer(seed, start):
    """Ends the run at a random one of the places that call it: by a crash, or by a signal."""
    draw, calls = random.Random(f"{seed} {start}"), itertools.count()
    last, is_signal = draw.randrange(45), draw.random() < 0.3

    def kill():
        if start.isdigit() and next(calls) == last:
            if not is_signal:
                raise Killed
            os.kill(os.getpid(), signal.SIGUSR1)

    return kill


def main(framework, directory, start, *seeds):
    job = podrun.init()
    for seed in map(int, seeds):
        loop = compose(seed, framework)
        run, end = Run(loop, framework, killer(seed, start)), None
        try:
            run.train(f"{directory}/{seed}")
            end = [run.trainer.weights(), run.checkpoints.step, run.own]
        except (Killed, SystemExit):
            pass
        except podrun.CheckpointError as error:
            end = str(error)
        if job.instance == 0:
            print(json.dumps({"seed": seed, "loop": vars(loop), "seen": run.seen, "end": end}))
    # The last loop may have been stopped by a signal, which would be taken for the job's end.
    podrun.Checkpoints(f"{directory}/none", {}).close()


if __name__ == "__main__":
    main(*sys.argv[1:])
