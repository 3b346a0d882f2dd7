"""`--audit` under `Replicas.backward`. A finding is noted here, and does not end the job."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import podrun.torch
from podrun._audit import ending
from podrun._training.batch import MicroBatch
from podrun.torch import Loader, Replicas, _audit

sys.path.insert(0, str(Path(__file__).parent.parent / "programs"))
import nccl_stand_in
import scenarios

job = podrun.torch.init()


class Flip(torch.autograd.Function):
    """Flips a bit in the backward pass, on instance 1, once `FLIP` is set."""

    @staticmethod
    def forward(_, outputs):
        return outputs.clone()

    @staticmethod
    def backward(_, gradient):
        gradient = gradient.clone()
        # podrun would undo a change to a variable of Python's.
        if job.instance == 1 and os.environ.pop("FLIP", None):
            gradient.view(torch.int32)[0, 0] ^= 1 << 22
        return gradient


def train(flipped_step):
    """The function has state, collects results, and changes its micro-batch in place."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(scenarios.wide_net(), scenarios.Centred()), []
    data = torch.utils.data.TensorDataset(torch.randn(72, 3, 8, 8), torch.randint(5, (72,)))
    replicas, optimizer = Replicas(model), torch.optim.SGD(model.parameters(), 0.1)

    def loss(model, micro_batch):
        seen.append(len(micro_batch[0].mul_(2)))
        return scenarios.image_loss(lambda images: Flip.apply(model(images)), micro_batch)

    for step, batch in enumerate(Loader(data, global_batch_size=24, micro_batch_size=4)):
        if step == flipped_step:
            os.environ["FLIP"] = "1"
        optimizer.zero_grad()
        replicas.backward(loss, batch)
        optimizer.step()
    os.environ.pop("FLIP", None)
    return podrun.torch.weights_hash(model), seen


@pytest.mark.parametrize("is_on_gpus", [False, True])
def test_a_flipped_bit_never_reaches_the_weights(is_on_gpus, monkeypatch):
    if is_on_gpus:
        nccl_stand_in.install(job, monkeypatch)
    unbroken, faults = train(None), []
    assert train(1) != unbroken
    monkeypatch.setenv("PODRUN_AUDIT", "1")
    monkeypatch.setattr(ending, "wrong_once", lambda _, fault, subject: faults.append(fault))
    assert (train(None), faults) == (unbroken, [])
    assert train(1) == unbroken
    assert faults == [(1, {0} if is_on_gpus else set())]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_hash_on_a_device_sees_each_bit_and_the_order(dtype, monkeypatch):
    monkeypatch.setattr(_audit, "_CHUNK_LEN", 3)
    values = torch.arange(1, 5, dtype=dtype)
    changed = [values, values[[1, 0, 2, 3]]]
    for bit in range(8 * values.nbytes):
        changed.append(copy := values.clone())
        copy.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    hashes = {tuple(_audit.hash_on_device(one).tolist()) for one in changed}
    _audit._factors.cache_clear()
    assert len(hashes) == len(changed)


def test_a_micro_batch_travels_with_its_strides_and_without_its_base():
    base = torch.randn(1000, 6)
    view = base[1:3, ::2]
    data = {"inputs": view, "labels": view, "others": [base[:0], base[0, 0], base[0] > 0]}
    pickled = _audit.TensorAudit._pickled(None, MicroBatch(0, 0, data))
    copy = pickle.loads(pickled).data
    torch.testing.assert_close(copy, data, rtol=0, atol=0, check_stride=True)
    assert copy["inputs"] is copy["labels"]
    assert copy["inputs"].data_ptr() % 64 == view.data_ptr() % 64
    assert len(pickled) < base.nbytes / 10


def test_what_cannot_be_audited_is_refused(monkeypatch):
    monkeypatch.setenv("PODRUN_AUDIT", "1")
    sizes = {"global_batch_size": 6, "micro_batch_size": 1}
    batch = next(iter(Loader(range(6), **sizes, collate_fn=lambda _: (one for one in ()))))
    replicas = Replicas(nn.Linear(1, 1))
    with pytest.raises(podrun.Error, match="--audit cannot make a loop of your own compute"):
        replicas.micro_batches(batch)
    with pytest.raises(TypeError, match="--audit must send a micro-batch to another instance"):
        replicas.backward(lambda model, _: (model.bias.sum(), 1), batch)
