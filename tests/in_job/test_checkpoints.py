"""What a checkpoint can hold, and what it refuses. Two instances."""

import itertools
import math
import os
import random
import signal
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import date, timedelta
from enum import IntEnum
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import podrun.torch

job = podrun.init()


@pytest.fixture
def directory(tmp_path):
    return job.broadcast_object(tmp_path)


def test_values_come_back_as_they_were(directory):
    values = {
        "plain": [None, True, 1, -0.0, 0.1, 1e300, "é", 2**100, math.inf, b"\0", Path("a")],
        "collections": ((1, (2,)), {3}, frozenset({4}), Counter("aab"), {}, {1: 2, (3,): 4}),
        "$looks like a tag": {"$tuple": [1]},
        "scalar": np.float32(0.1),
        "arrays": [np.ones((2, 3), dtype).T for dtype in ("?", "i1", "f2", "c16")]
        + [np.ones((0, 2))],
        "a.b": torch.ones(2, 3, dtype=torch.bfloat16).T,
        "a": {"b": torch.tensor(1j), "c": torch.empty(0, 3), "d": torch.tensor([True])},
    }
    array, tensor = np.arange(3.0), torch.nn.Parameter(torch.ones(2))
    with podrun.Checkpoints(directory, {"own": values, "array": array, "tensor": tensor}):
        pass
    loaded = {"own": {}, "array": np.zeros(3), "tensor": torch.nn.Parameter(torch.zeros(2))}
    podrun.Checkpoints(directory, loaded).close()
    assert repr(loaded) == repr({"own": values, "array": array, "tensor": tensor})


class Phase(IntEnum):
    WARM = 1


Best = namedtuple("Best", "loss epoch")


@dataclass
class Progress:
    best: Best
    phase: Phase


def test_ordinary_objects_keep_their_types(directory):
    values = {
        "recent": deque([1.0], maxlen=3),
        "progress": Progress(Best(0.5, 2), Phase.WARM),
        "lists": defaultdict(list, a=[1]),
        "ordered": OrderedDict(b=1, a=2),
        "options": Namespace(rate=Fraction(1, 3), day=date(2020, 1, 2), steps=range(3)),
        "config": OmegaConf.create({"rate": 0.1, "same": "${rate}"}),
        "graph": torch.eye(2).to_sparse(),
        "scale": torch.nn.Parameter(torch.ones(())),
        "kinds": [torch.float16, torch.device("cpu")],
    }
    with podrun.Checkpoints(directory, {"own": values}):
        pass
    podrun.Checkpoints(directory, {"own": (loaded := {})}).close()
    assert repr(loaded) == repr(values)
    assert [*map(type, loaded.values())] == [*map(type, values.values())]


@pytest.mark.parametrize("is_part", [True, False])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (
            lambda seed: torch.Generator().manual_seed(seed),
            lambda one: torch.rand(1, generator=one),
        ),
        (random.Random, random.Random.random),
        (np.random.RandomState, np.random.RandomState.rand),
    ],
)
def test_a_generator_goes_on_in_place(make, draw, is_part, directory):
    saved, resumed = make(1), make(2)
    for one in (saved, resumed):
        with podrun.Checkpoints(directory, {"draws": one if is_part else {"draws": one}}):
            pass
    assert draw(saved) == draw(resumed) != draw(make(2))


def test_a_list_a_dataclass_and_a_config_are_parts(directory):
    def state(number):
        config = OmegaConf.create({"rate": number})
        OmegaConf.set_readonly(config, True)
        progress = Progress(Best(number, 2), Phase.WARM)
        return {"losses": [0.5] * number, "progress": progress, "config": config}

    with podrun.Checkpoints(directory, state(1)):
        pass
    podrun.Checkpoints(directory, resumed := state(2)).close()
    assert resumed == state(1)


def test_load_state_dict_still_has_the_present_state_to_compare_with(directory):
    class Flags:
        def __init__(self, seed):
            self.flags, self.seen = {"seed": seed}, None

        def state_dict(self):
            return self.flags

        def load_state_dict(self, saved):
            self.seen = saved["seed"], self.flags["seed"]

    for flags in (Flags(1), Flags(2)):
        with podrun.Checkpoints(directory, {"flags": flags}):
            pass
    assert flags.seen == (1, 2)


def test_the_present_state_is_untouched_also_where_instances_saved_their_own(directory):
    class Cursor:
        def __init__(self, offset):
            self.state, self.seen = {"file": {"offset": offset}}, None

        def state_dict(self):
            return self.state

        def load_state_dict(self, saved):
            self.seen = saved["file"]["offset"], self.state["file"]["offset"]

    for cursor in (Cursor(10 + job.instance), Cursor(0)):
        with podrun.Checkpoints(directory, {"cursor": cursor}):
            pass
    assert cursor.seen == (10 + job.instance, 0)


def test_the_tensors_in_a_dictionary_are_filled(directory):
    saved, resumed = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    job.broadcast(saved.weight.detach())
    for model in (saved, resumed):
        with podrun.Checkpoints(directory, {"adapter": {"weight": model.weight}}):
            pass
    assert torch.equal(saved.weight, resumed.weight)


def test_a_copy_that_took_the_place_of_the_weights_does_not_fill_them(directory):
    def run(change):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1, bias=False)
        own = {"best": model.state_dict()}
        with podrun.Checkpoints(directory, {"model": model, "own": own}), torch.no_grad():
            if change:
                own["best"] = {"weight": torch.ones(1, 1)}
                model.weight.fill_(2)
        return model.weight.item(), own["best"]["weight"].item()

    assert run(True) == run(False) == run(False) == (2, 1)


def test_each_instance_gets_its_own_values_back(directory):
    def state():
        return {"own": {"count": 0, "alike": 1}, "residual": np.zeros(100_000)}

    saved, resumed = state(), state()
    with podrun.Checkpoints(directory, saved):
        saved["own"]["count"] = saved["residual"][77] = job.instance + 1
        saved["own"][f"only of {job.instance}"] = True
    podrun.Checkpoints(directory, resumed).close()
    assert resumed["own"] == saved["own"]
    assert np.array_equal(resumed["residual"], saved["residual"])


def test_a_dictionary_loses_a_deleted_entry_and_a_generator_goes_on(directory):
    def state():
        return {"counts": Counter(a=5, gone=1), "generator": np.random.default_rng()}

    first, second = state(), state()
    first["generator"] = np.random.default_rng(1)
    with podrun.Checkpoints(directory, first):
        del first["counts"]["gone"]
    podrun.Checkpoints(directory, second).close()
    assert second["counts"] == {"a": 5}
    assert second["generator"].random() == first["generator"].random()


def test_after_a_break_the_rest_of_the_epoch_is_still_to_come(directory):
    def steps(most):
        loader = podrun.torch.Loader(range(10), global_batch_size=2, micro_batch_size=1)
        with podrun.Checkpoints(directory, {"loader": loader}):
            return [repr(batch) for batch in itertools.islice(loader, most)]

    assert steps(2) + steps(9) == [f"<Batch: step {n} of epoch 0>" for n in range(5)]


def test_a_save_is_a_copy_and_training_goes_on_beside_it(directory):
    weights = np.zeros(1 << 22)
    checkpoints = podrun.Checkpoints(directory, {"weights": weights}, every=2, keep=2)
    for step in range(1, 8):
        weights[:] = step
        checkpoints.after_step()
    checkpoints.close()
    job.barrier()
    assert sorted(path.name[-1] for path in directory.glob("step-*")) == ["4", "6"]
    resumed = podrun.Checkpoints(directory, {"weights": weights})
    resumed.close()
    assert (resumed.step, set(weights)) == (6, {6})


def test_every_instance_can_write_and_a_time_can_set_the_pace(directory):
    checkpoints = podrun.Checkpoints(directory, {}, every=timedelta(0), all_instances=True)
    checkpoints.after_step()
    checkpoints.close()
    assert (directory / f"rank{job.instance}/step-000000001/manifest.json").is_file()


def test_a_signal_to_one_stops_all_and_then_the_handlers_are_back(directory):
    def train():
        with podrun.Checkpoints(directory, {}) as checkpoints:
            for step in range(1, 9):
                if (step, job.instance) == (3, 1):
                    os.kill(os.getpid(), signal.SIGUSR1)
                checkpoints.after_step()

    with pytest.raises(SystemExit, match="138"):
        train()
    assert [path.name for path in directory.glob("step-*")] == ["step-000000003"]
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"own": {"lock": threading.Lock()}}, {}, "cannot save own.lock, which is a lock"),
        ({"own": {"text": np.array(["a"])}}, {}, "its elements are str"),
        ({"own": {"shape": torch.empty(2, device="meta")}}, {}, "a tensor on the meta device"),
        ({"epoch": 3}, {}, "put your own values in a dictionary"),
        ({}, {"every": 0}, "whole numbers from 1"),
        ({}, {"keep": 1.5}, "whole numbers from 1"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_the_start(state, options, message, directory):
    with pytest.raises((TypeError, ValueError), match=message):
        podrun.Checkpoints(directory, state, **options)


def test_a_directory_that_does_not_fit_is_an_error_on_all(directory):
    with podrun.Checkpoints(directory, {"array": np.ones(2)}):
        pass
    for path, state, message in [
        (directory, {"other": {}}, "has no 'other'"),
        (directory, {"array": np.ones(3)}, r"is float64 \[2\], not float64 \[3\]"),
        (directory, {"array": np.ones(2, "i1")}, "not int8"),
        (directory / ".podrun-directory", {}, "cannot keep checkpoints in"),
    ]:
        with pytest.raises(podrun.CheckpointError, match=message):
            podrun.Checkpoints(path, state)


def saved_run(directory, steps, **options):
    own = {"step": 0}
    with podrun.Checkpoints(directory, {"own": own, "more": {}}, **options) as checkpoints:
        while own["step"] < steps:
            own["step"] += 1
            checkpoints.after_step()
    return own


def test_a_fraction_spreads_the_saves_evenly(directory):
    saved_run(directory, 20, every=Fraction(10, 3), keep=None)
    assert podrun.Checkpoints.steps(directory) == [4, 7, 10, 14, 17, 20]
    with pytest.raises(ValueError, match="from 1"):
        saved_run(directory, 1, every=Fraction(0))


def test_any_saved_step_can_be_loaded_in_part(directory):
    assert podrun.Checkpoints.steps(directory / "absent") == []
    assert podrun.Checkpoints.load(directory, {}) is None
    assert not (directory / "absent").exists()
    saved_run(directory, 3, every=1)
    own = {}
    assert (podrun.Checkpoints.load(directory, {"own": own}, 2), own) == (2, {"step": 2})
    assert (podrun.Checkpoints.load(directory, {"own": own}), own) == (3, {"step": 3})
    assert podrun.Checkpoints.load(directory, {"own": own}, 7) is None


def test_a_run_starts_from_another_until_it_has_checkpoints_of_its_own(directory):
    first, second = directory / "first", directory / "second"
    saved_run(first, 3, every=3)
    assert saved_run(second, 0, start_from=first) == {"step": 3}
    saved_run(second, 5, start_from=first)
    assert saved_run(second, 0, start_from=first) == {"step": 5}
    assert podrun.Checkpoints.steps(first) == [3]
