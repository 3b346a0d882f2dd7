"""Trains in many ways, and prints one hash of weights, buffers and optimizer state for each.

Usage: scenarios.py [--replicas R] [--over-gloo] [NAME...]

`DEVICE` in the environment says where the models are.
"""

import argparse
import hashlib
import json
import os
import random
from contextlib import nullcontext

import nccl_stand_in
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, IterableDataset, WeightedRandomSampler

import podrun.torch
from podrun.torch import Loader, Replicas

# 12 micro-batches, which 3 replicas cannot split along the tree. The last batch is short, and so
# is its last micro-batch.
SIZES = {"global_batch_size": 48, "micro_batch_size": 4}
NUM_SAMPLES = 2 * 48 + 27
VOCABULARY = 23
SCENARIOS = {}
DEVICE = os.environ.get("DEVICE", "cpu")


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Images(Dataset):
    def __init__(self):
        self.images = torch.randn(NUM_SAMPLES, 3, 8, 8)
        self.labels = torch.randint(5, (NUM_SAMPLES,))

    def __len__(self):
        return NUM_SAMPLES

    def __getitem__(self, index):
        """Augments with each of the three global generators."""
        image = self.images[index] + 0.1 * torch.randn(3, 8, 8)
        image = image.flip(2) if random.random() < 0.5 else image
        return image * np.random.uniform(0.8, 1.2), self.labels[index]


class Shard(IterableDataset):
    def __init__(self, images, indices):
        self.images, self.indices = images, list(indices)

    def __iter__(self):
        for index in random.sample(self.indices, len(self.indices)):
            yield self.images[index]


def conv_net():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout2d(0.1)),
        *(nn.Conv2d(8, 8, 3, stride=2), nn.BatchNorm2d(8, momentum=None), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(72, 5)),
    )


def image_loss(model, micro_batch):
    images, labels = micro_batch
    return F.cross_entropy(model(images), labels, reduction="sum"), len(labels)


class Transformer(nn.Module):
    """With tied, frozen, unused and sometimes used parameters."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 16)
        self.positions = nn.Parameter(torch.randn(12, 16), requires_grad=False)
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(16, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.unused, self.rare = nn.Linear(2, 2), nn.Linear(16, 16)

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.embedding(tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.layers(hidden, mask, is_causal=True)
        return self.head(self.rare(hidden) if tokens[0, 0] < 3 else hidden)


def sentences(**options):
    data = [torch.randint(1, VOCABULARY, (random.randint(3, 12),)) for _ in range(NUM_SAMPLES)]
    return Loader(data, **SIZES, shuffle=True, collate_fn=pad, **options)


def pad(rows):
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)


def token_loss(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    loss = F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=0, reduction="sum")
    return loss, (targets != 0).sum()


def by_function(replicas, model, loss, batch, scaler):
    return replicas.backward(loss, batch, scaler=scaler)


def train(
    model, loader, loss, *, autocast=None, scaler=None, between=None, step=by_function, **options
):
    replicas = Replicas(model.to(DEVICE), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    scaler = scaler or torch.GradScaler(DEVICE, enabled=False)
    seen = []
    for epoch in range(2):
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, autocast) if autocast else nullcontext():
                seen.append(step(replicas, model, loss, batch, scaler))
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            # The program's own draws do not depend on the layout either.
            seen += [torch.rand((), device=DEVICE).item(), random.random(), np.random.rand()]
        model.eval()
        seen.append(replicas.evaluate(loss, loader))
        if between:
            between(epoch)
    state = [part for of_one in optimizer.state.values() for part in of_one.values()]
    assert state
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    digest = hashlib.sha256(repr((seen, scaler.state_dict())).encode())
    for tensor in (*model.state_dict().values(), *state):
        digest.update(tensor.flatten().view(torch.uint8).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


@scenario
def images_in_workers():
    return train(conv_net(), Loader(Images(), **SIZES, shuffle=True, num_workers=2), image_loss)


@scenario
def images():
    return train(conv_net(), Loader(Images(), **SIZES, shuffle=True), image_loss)


@scenario
def images_in_persistent_workers():
    model = conv_net()
    loader = Loader(Images(), **SIZES, shuffle=True, num_workers=1, persistent_workers=True)
    return train(model, loader, image_loss)


@scenario
def images_in_turn():
    return train(conv_net(), Loader(Images(), **SIZES, shuffle=True), image_loss, concurrent=False)


@scenario
def another_seed():
    return train(conv_net(), Loader(Images(), **SIZES, shuffle=True, seed=2), image_loss)


@scenario
def plain_accumulation():
    loader = Loader(Images(), **SIZES, shuffle=True)
    return train(conv_net(), loader, image_loss, accumulation="plain")


@scenario
def transformer():
    return train(Transformer(), sentences(), token_loss)


@scenario
def unfreezing():
    model = Transformer()
    return train(model, sentences(), token_loss, between=lambda _: model.requires_grad_())


@scenario
def checkpointed_transformer():
    def loss(model, tokens):
        return checkpoint(token_loss, model, tokens, use_reentrant=False)

    return train(Transformer(), sentences(), loss)


@scenario
def autocast():
    return train(Transformer(), sentences(), token_loss, autocast=torch.bfloat16)


@scenario
def grad_scaler():
    """The scale starts too high, so that steps are skipped."""
    scaler = torch.GradScaler(DEVICE, init_scale=2.0**14)
    result = train(
        conv_net(), Loader(Images(), **SIZES), image_loss, autocast=torch.half, scaler=scaler
    )
    assert scaler.get_scale() < 2.0**14
    return result


@scenario
def doubles_and_channels_last():
    model = conv_net().double().to(memory_format=torch.channels_last)
    loader = Loader(Images(), **SIZES, drop_last=True)
    return train(model, loader, lambda model, data: image_loss(model, (data[0].double(), data[1])))


@scenario
def recurrent():
    model = nn.ModuleList([nn.Embedding(VOCABULARY, 8), nn.LSTM(8, VOCABULARY, 2, dropout=0.2)])

    def loss(model, tokens):
        return token_loss(lambda inputs: model[1](model[0](inputs))[0], tokens)

    return train(model, sentences(), loss)


@scenario
def fewer_micro_batches_than_replicas():
    loader = Loader(Images(), global_batch_size=60, micro_batch_size=30)
    return train(conv_net(), loader, image_loss)


@scenario
def weighted_sampler():
    sampler = WeightedRandomSampler(torch.rand(NUM_SAMPLES), 100)
    return train(conv_net(), Loader(Images(), **SIZES, sampler=sampler), image_loss)


@scenario
def every_kind_of_draw():
    def loss(model, micro_batch):
        half = torch.full((4,), 0.5, device=DEVICE)
        draws = [
            *(torch.rand(4), torch.randn(4), torch.randint(9, (4,)), torch.randperm(4)),
            *(torch.rand_like(half), torch.normal(half, half), torch.normal(0.0, 1.0, (4,))),
            *(half.bernoulli(), half.multinomial(4), torch.poisson(half), F.gumbel_softmax(half)),
            *(F.rrelu(-half, training=True), F.alpha_dropout(half, training=True)),
            torch.distributions.Beta(half, half).sample(),
            torch.distributions.Binomial(5, half).sample(),
            torch.distributions.Gamma(half, half).sample(),
            torch.rand(4, generator=torch.Generator().manual_seed(3)),
        ]
        total, count = image_loss(model, micro_batch)
        return total * torch.cat([one.cpu() for one in draws]).mean(), count

    return train(conv_net(), Loader(Images(), **SIZES), loss)


@scenario
def mixup_by_numpy():
    def loss(model, micro_batch):
        images, labels = micro_batch
        return image_loss(model, (images.lerp(images.flip(0), np.random.beta(1, 4)), labels))

    return train(conv_net(), Loader(Images(), **SIZES), loss)


@scenario
def model_from_the_closure():
    model = conv_net()
    return train(model, Loader(Images(), **SIZES), lambda _, data: image_loss(model, data))


@scenario
def gan_with_batch_norm_and_spectral_norm():
    """Each half runs inside the other's function, on the same batch."""
    generator = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    last = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
    critic = nn.Sequential(conv_net(), nn.utils.spectral_norm(nn.Linear(5, 5)), last).to(DEVICE)
    of_critic, optimizer = Replicas(critic), torch.optim.SGD(critic.parameters(), 0.01)
    loader = Loader(Images(), **SIZES)

    def loss(generator, critic, micro_batch):
        return image_loss(critic, (generator(torch.randn_like(micro_batch[0])), micro_batch[1]))

    def train_critic(_):
        generator.train()
        for batch in loader:
            of_critic.backward(lambda critic, data: loss(generator, critic, data), batch)
            optimizer.step()

    return train(
        generator, loader, lambda model, data: loss(model, critic, data), between=train_critic
    )


@scenario
def losses_collected_in_a_list():
    class Layer(nn.Linear):
        def forward(self, inputs):
            self.extras.append(super().forward(inputs).square().sum())
            return inputs

    def loss(model, micro_batch):
        total, count = image_loss(model, micro_batch)
        return total + model.extras.pop(), count

    model = conv_net().append(Layer(5, 1))
    model.extras = model[-1].extras = []
    return train(model, Loader(Images(), **SIZES), loss)


class Centred(nn.Module):
    """Subtracts a moving average."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))

    def forward(self, outputs):
        centred = outputs - self.centre
        self.centre.lerp_(outputs.detach().mean(0), 0.1)
        return centred


@scenario
def state_and_a_temperature_outside_the_model():
    centred, temperature = Centred().to(DEVICE), nn.Parameter(torch.ones((), device=DEVICE))
    optimizer = torch.optim.SGD([temperature], 0.01)

    def loss(model, micro_batch):
        return image_loss(lambda images: centred(model(images)) * temperature, micro_batch)

    loader = Loader(Images(), **SIZES)
    return train(conv_net(), loader, loss, between=lambda _: optimizer.step())


@scenario
def state_that_changes_late_and_seldom():
    model = conv_net()
    model.scale, model.is_late = torch.ones(5, device=DEVICE), False

    def loss(model, micro_batch):
        scale = model.scale
        if model.is_late and model.training and micro_batch[1][0] == 0:
            model.scale = scale * (1 + micro_batch[0].mean())
        return image_loss(lambda images: model(images) * scale, micro_batch)

    loader = Loader(Images(), **SIZES)
    return train(model, loader, loss, between=lambda _: setattr(model, "is_late", True))


def wide_net():
    """Its large gradients are submitted during the backward pass, and span several buckets."""
    return nn.Sequential(conv_net(), nn.Linear(5, 200), nn.Linear(200, 200), nn.Linear(200, 5))


@scenario
def bfloat16_weights():
    def loss(model, micro_batch):
        return image_loss(model, (micro_batch[0].bfloat16(), micro_batch[1]))

    return train(wide_net().bfloat16(), Loader(Images(), **SIZES), loss)


def in_own_loop(replicas, model, loss, batch, scaler, **options):
    step = replicas.micro_batches(batch, **options)
    for micro_batch in step:
        total, count = loss(model, micro_batch)
        scaler.scale(total / count).backward()
        step.log(loss=total / count)
    return step.means


@scenario
def own_loop():
    return train(wide_net(), Loader(Images(), **SIZES, shuffle=True), image_loss, step=in_own_loop)


@scenario
def own_loop_on_batches_of_tokens():
    class ByBudget:
        def __iter__(self):
            indices = []
            for index in random.sample(range(NUM_SAMPLES), NUM_SAMPLES):
                if sum(len(data[one]) for one in (*indices, index)) > 30:
                    yield indices
                    indices = []
                indices.append(index)
            yield indices

    def step(*arguments):
        return in_own_loop(*arguments, count=lambda tokens: (tokens[:, 1:] != 0).sum())

    data = sentences().dataset
    loader = Loader(data, batch_sampler=ByBudget(), micro_batches_per_step=11, collate_fn=pad)
    return train(Transformer(), loader, token_loss, step=step)


@scenario
def contrastive():
    def embed(model, micro_batch):
        return model(micro_batch[0]), model(micro_batch[0].flip(2))

    def batch_loss(model, outputs):
        logits = F.dropout(outputs[0], 0.1) @ outputs[1].T * model.temperature
        return F.cross_entropy(logits, torch.arange(len(logits), device=DEVICE))

    def step(replicas, model, _, batch, scaler):
        loss = replicas.backward(embed, batch, batch_loss=batch_loss, scaler=scaler)
        return loss, [one.tolist() for one in replicas.predict(embed, batch)]

    model = conv_net()
    model.temperature = nn.Parameter(torch.ones(()))
    return train(model, Loader(Images(), **SIZES, shuffle=True), image_loss, step=step)


@scenario
def stream():
    return train(conv_net(), Loader(Shard(Images(), range(NUM_SAMPLES)), **SIZES), image_loss)


def uneven_shards(**options):
    data, edges = Images(), [0, 10, 50, 57, 100, NUM_SAMPLES]
    shards = [Shard(data, range(*edges[shard : shard + 2])) for shard in range(5)]
    return train(conv_net(), Loader(shards, **SIZES, **options), image_loss)


@scenario
def shards():
    return uneven_shards()


@scenario
def shards_in_workers():
    return uneven_shards(num_workers=2)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--replicas", type=int)
    parser.add_argument("--over-gloo", action="store_true")
    parser.add_argument("names", nargs="*", default=list(SCENARIOS))
    options = parser.parse_args()
    job = podrun.torch.init(options.replicas)
    if options.over_gloo:
        nccl_stand_in.install(job)
    if "PODRUN_SHARD" in os.environ:
        # These models' layers would be too small to be sharded.
        podrun.torch._gradient_hooks._MIN_LEN = 20
    hashes = {}
    for name in options.names:
        torch.manual_seed(1)
        random.seed(1)
        np.random.seed(1)
        hashes[name] = SCENARIOS[name]()
    assert job.all_gather_object(hashes) == [hashes] * job.num_instances
    if job.instance == 0:
        print(json.dumps(hashes))


if __name__ == "__main__":
    main()
