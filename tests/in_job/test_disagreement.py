"""Two instances that differ: each gets the error, and before any step."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import podrun.torch
from podrun._training import messages
from podrun.torch import Loader, Replicas

ME = podrun.init().instance
SIZES = {"global_batch_size": 8, "micro_batch_size": 2}


def tied(is_tied):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0 if is_tied else 1].weight
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 3 + ME), r"weight \(float32, shape \[3, 2\].* instance 1 has .*\[4, 2\]"),
        (nn.Linear(2, 2, bias=ME == 0), "instance 0 has bias"),
        (nn.Linear(2, 2).requires_grad_(ME == 0), "frozen"),
        (nn.Linear(2, 2, dtype=[torch.half, torch.bfloat16][ME]), "bfloat16"),
        (nn.Sequential([nn.ReLU, nn.GELU][ME]()), r"model.0 \(ReLU\) where .* \(GELU\)"),
        (tied(ME), "tied to 0.weight"),
    ],
    ids=range(6),
)
def test_models_that_differ(model, message):
    with pytest.raises(podrun.MismatchError, match=f"the models differ: .*{message}"):
        Replicas(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": ME}, "seed=0.*seed=1"),
        ({"dataset": range(9 + ME)}, "9 samples.*10 samples"),
        ({"micro_batch_size": 2 + 2 * ME}, "micro_batch_size=2.*micro_batch_size=4"),
    ],
)
def test_loaders_that_differ(options, message):
    with pytest.raises(podrun.MismatchError, match=message):
        Loader(**{"dataset": range(9), **SIZES} | options)


@pytest.mark.parametrize(
    "options",
    [
        SIZES | {"sampler": range(ME, 8, 2)},
        SIZES | {"sampler": [f"{ME}"], "dataset": {"0": 0, "1": 1}},
        {"batch_sampler": [[ME], [ME + 2]], "micro_batches_per_step": 2},
    ],
    ids=range(3),
)
def test_a_sampler_that_is_split_by_rank(options):
    with pytest.raises(podrun.MismatchError, match="as if split by rank"):
        list(Loader(**{"dataset": range(8)} | options))


def test_samplers_may_differ_in_their_order():
    (batch,) = Loader(range(8), **SIZES, sampler=np.roll(range(8), ME))
    assert batch.num_samples == 8


def test_versions_that_differ_get_a_warning(capfd, monkeypatch):
    monkeypatch.setattr(torch, "__version__", f"9.{ME}")
    Replicas(nn.Linear(1, 1))
    assert ("the instances have PyTorch 9.0 and 9.1" in capfd.readouterr().err) == (ME == 0)


def test_a_random_split_that_differs():
    part, _ = torch.utils.data.random_split(
        range(99), [0.5, 0.5], torch.Generator().manual_seed(ME)
    )
    with pytest.raises(podrun.MismatchError, match=r"differ in their data.*torch\.manual_seed"):
        Loader(part, **SIZES)


def test_tensors_that_differ_in_one_late_row():
    labels = torch.zeros(999)
    labels[777] = ME
    with pytest.raises(podrun.MismatchError, match="differ in their data"):
        Loader(TensorDataset(torch.ones(999), labels), **SIZES)


class Rows:
    def __init__(self, label, noise=lambda: 0.0):
        self.label, self.noise = label, noise

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return {"input": index + self.noise(), "label": self.label(index)}


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("noise", [np.random.rand, np.random.default_rng(ME).random])
def test_labels_that_are_numbered_differently(noise, num_workers):
    workers = {"num_workers": 1, "multiprocessing_context": "fork"} if num_workers else {}
    loader = Loader(Rows(lambda index: index % 3 * ME, noise), **SIZES, **workers)
    with pytest.raises(podrun.MismatchError, match=r"different values in micro_batch\['label'\]"):
        next(iter(loader))


def test_a_generator_of_the_data_sets_own_is_only_not_repeatable(capfd):
    for noise, is_warned in [(np.random.rand, False), (np.random.default_rng(ME).random, True)]:
        replicas = Replicas(nn.Linear(1, 1))
        capfd.readouterr()
        messages._printed.clear()
        replicas.evaluate(
            lambda _, rows: (rows["input"].sum(), 2), Loader(Rows(int, noise), **SIZES)
        )
        assert ("generator of its own" in capfd.readouterr().err) == (is_warned and ME == 0)


def test_shards_that_differ():
    class Shard(IterableDataset):
        def __iter__(self):
            return iter(range(ME, 64))

    with pytest.raises(podrun.MismatchError, match="different samples"):
        next(iter(Loader([Shard(), Shard()], **SIZES)))


@pytest.mark.parametrize("lengths", [[100, 100, 100, 4], [100, 100, 100, 0], [50] * 5, [51] * 3])
def test_drop_last_leaves_out_less_than_one_batch_of_the_shards(lengths):
    class Shard(IterableDataset):
        def __init__(self, length):
            self.length = length

        def __iter__(self):
            return iter(torch.zeros(self.length))

    loader = Loader([*map(Shard, lengths)], **SIZES, drop_last=True)
    assert [batch.num_samples for batch in loader] == [8] * (sum(lengths) // 8)


def test_an_average_that_only_one_instance_keeps_up():
    model, batch = nn.Linear(1, 1), next(iter(Loader(torch.ones(8, 1), **SIZES)))
    replicas = Replicas(model)
    if ME == 0:
        model.load_state_dict(nn.Linear(1, 1).state_dict())
    with pytest.raises(podrun.MismatchError, match="the weights of instance 1 differ"):
        replicas.evaluate(lambda model, x: (model(x).sum(), 2), batch)


def test_weights_that_are_loaded_on_one_instance_only():
    model, batch = nn.Linear(1, 1), next(iter(Loader(torch.ones(8, 1), **SIZES)))
    replicas = Replicas(model)
    for _ in range(5):
        replicas.backward(lambda model, x: (model(x).sum(), 2), batch)
    if ME == 0:
        model.load_state_dict(nn.Linear(1, 1).state_dict())
    with pytest.raises(podrun.MismatchError, match="the weights of instance 1 differ"):
        replicas.backward(lambda model, x: (model(x).sum(), 2), batch)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(ME, 64, 2))


def test_a_stream_that_is_sharded_in_secret():
    with pytest.raises(podrun.MismatchError, match="own `Loader` sharded_by_instance=True"):
        next(iter(Loader(Stream(), **SIZES)))


def test_a_stream_that_is_sharded_openly_gets_a_note(capfd):
    Loader(Stream(), **SIZES, sharded_by_instance=True)
    assert ("the result depends on the layout" in capfd.readouterr().err) == (ME == 0)


def test_instances_in_different_epochs():
    model, loader = nn.Linear(1, 1), Loader(torch.ones(8, 1), **SIZES)
    loader.set_epoch(ME)
    with pytest.raises(podrun.MismatchError, match=r"epoch 0.*epoch 1"):
        Replicas(model).backward(lambda model, x: (model(x).sum(), 2), next(iter(loader)))
    assert model.weight.grad is None
