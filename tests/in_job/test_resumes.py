"""A crash and a resume give the unbroken run, in loops of many shapes. Two instances."""

import copy
import functools
import io
import itertools
import os
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from tqdm import tqdm

import podrun.torch

job = podrun.init()


class Crash(Exception):
    pass


class Run:
    """Five steps make an epoch."""

    def __init__(self, directory, crash_at=None, data=None, **options):
        torch.manual_seed(0)
        self.directory, self.crash_at = directory, crash_at
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Linear(4, 1))
        self.data = torch.randn(40, 4) if data is None else data
        self.loader = self.new_loader(**options)
        self.replicas = podrun.torch.Replicas(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.state = {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}

    def new_loader(self, **options):
        options = {"shuffle": "sampler" not in options} | options
        return podrun.torch.Loader(self.data, global_batch_size=8, micro_batch_size=4, **options)

    def opened(self, every=2):
        self.checkpoints = podrun.Checkpoints(self.directory, self.state, every=every)
        return self.checkpoints

    def train(self, batch):
        self.optimizer.zero_grad()
        loss = self.replicas.backward(loss_sum, batch)
        self.optimizer.step()
        return loss

    def step(self, batch):
        loss = self.train(batch)
        self.checkpoints.after_step()
        self.may_crash()
        return loss

    def may_crash(self):
        if self.checkpoints.step == self.crash_at:
            raise Crash


def loss_sum(model, inputs):
    return (model(inputs) - 1).square().sum(), len(inputs)


@pytest.fixture
def directory(tmp_path):
    return job.broadcast_object(tmp_path)


@pytest.fixture
def compare(directory):
    """Returns the steps from which the resumes went on."""

    def results(program, name, crash_at=None):
        run = Run(directory / name, crash_at)
        return program(run), run.checkpoints.step, podrun.torch.weights_hash(run.model)

    def check(program, *crashes, again_after=None):
        whole, resumed_from = results(program, "whole"), []
        for step in crashes:
            with pytest.raises(Crash):
                results(program, str(step), step)
            if again_after is not None:
                with pytest.raises(Crash):
                    results(program, str(step), step + again_after)
            job.barrier()
            resumed_from.append(podrun.Checkpoints.steps(directory / str(step))[-1])
            assert results(program, str(step)) == whole
        return resumed_from

    return check


def test_a_break_at_the_top_skips_no_batch(directory):
    def train(name, last):
        run = Run(directory / name)
        with run.opened() as checkpoints:
            for batch in run.loader:
                if checkpoints.step >= last:
                    break
                run.step(batch)
        return podrun.torch.weights_hash(run.model)

    assert train("parts", 2) != train("whole", 4) == train("parts", 4)


def test_an_evaluation_on_the_training_data_is_no_epoch(compare):
    def program(run):
        with run.opened():
            for _ in range(run.loader.epoch, 4):
                for batch in run.loader:
                    run.step(batch)
                run.replicas.evaluate(loss_sum, run.loader)
        assert run.checkpoints.step == 20

    assert compare(program, 12, 13) == [12, 12]


def test_no_epoch_is_empty_after_a_resume(compare):
    def program(run):
        with run.opened(every=len(run.loader)):
            for _ in range(run.loader.epoch, 3):
                losses = [run.step(batch) for batch in run.loader]
                assert losses
        return losses[-1]

    # A crash between two epochs costs one step.
    assert compare(program, 10, 12) == [9, 10]


@pytest.mark.parametrize("place", ["top", "bottom"])
def test_a_thawed_layer_and_its_group_stay(place, compare):
    def program(run):
        def thaw():
            body.requires_grad_(True)
            run.optimizer.add_param_group({"params": body.parameters(), "lr": 0.01})

        body = run.model[0].requires_grad_(False)
        run.state["optimizer"] = run.optimizer = torch.optim.Adam(run.model[2].parameters())
        with run.opened():
            for epoch in range(run.loader.epoch, 3):
                if (place, epoch) == ("top", 1):
                    thaw()
                for batch in run.loader:
                    run.step(batch)
                if (place, epoch) == ("bottom", 0):
                    thaw()
        assert body.weight.requires_grad

    compare(program, 3, 7, 13)


def test_a_change_before_the_loop_is_the_users_wish(directory):
    def rate_after(last, rate):
        run = Run(directory)
        with run.opened():
            run.optimizer.param_groups[0]["lr"] = rate
            for _ in range(run.loader.epoch, 3):
                for batch in run.loader:
                    run.step(batch)
                    if run.checkpoints.step == last:
                        return run.optimizer.param_groups[0]["lr"]

    assert [rate_after(2, 0.1), rate_after(7, 0.5), rate_after(9, 0.25)] == [0.1, 0.5, 0.25]


def test_a_loader_that_is_not_listed_goes_on_too(compare):
    def program(run):
        del run.state["loader"]
        with run.opened():
            for _ in range(run.loader.epoch, 3):
                for batch in run.loader:
                    run.step(batch)

    compare(program, 7)


def test_a_loop_may_make_a_loader_for_each_epoch(compare):
    def program(run):
        run.state = {"model": run.model, "optimizer": run.optimizer, "own": (own := {"epoch": 0})}
        with run.opened():
            for epoch in range(own["epoch"], 3):
                own["epoch"] = epoch
                for batch in run.new_loader():
                    run.step(batch)

    compare(program, 7, 11)


def test_several_steps_on_each_batch(compare):
    def program(run):
        with run.opened():
            for batch in run.loader:
                for _ in range(3):
                    run.step(batch)

    assert compare(program, 5, 10) == [3, 9]


def test_one_batch_over_and_over(compare):
    def program(run):
        with run.opened() as checkpoints:
            batch = next(iter(run.loader))
            while checkpoints.step < 8:
                run.step(batch)

    assert compare(program, 5) == [4]


@pytest.mark.parametrize("wrap", [iter, functools.partial(tqdm, file=io.StringIO())])
def test_enumerate_goes_on_with_the_index_in_the_epoch(wrap, compare):
    def program(run):
        with run.opened(every=1):
            for _ in range(run.loader.epoch, 2):
                for index, batch in enumerate(wrap(run.loader), start=1):
                    run.replicas.backward(loss_sum, batch)
                    run.optimizer.param_groups[0]["lr"] = 0.1 / index
                    if index % 2 == 0 or index == len(run.loader):
                        run.optimizer.step()
                        run.optimizer.zero_grad()
                    run.checkpoints.after_step()
                    run.may_crash()

    compare(program, 3, 6, 8)


def test_a_count_that_the_program_has_moved_on_itself_is_left_alone(compare):
    def program(run):
        with run.opened() as checkpoints:
            for step, batch in enumerate(run.loader, checkpoints.step):
                assert step == checkpoints.step
                run.step(batch)

    compare(program, 3)


@pytest.mark.parametrize("leader", [0, 1])
def test_two_loaders_in_turn(leader, compare):
    def program(run):
        loaders = run.loader, run.state.setdefault("second", run.new_loader())
        with run.opened(every=1):
            for _ in range(loaders[leader].epoch, 3):
                for loader in loaders:
                    for batch in loader:
                        run.step(batch)
                    run.optimizer.param_groups[0]["lr"] /= 2

    compare(program, 6, 7, 12, 18, again_after=1)


def test_numbers_that_are_drawn_once_and_for_each_epoch(compare):
    def program(run):
        with run.opened():
            fixed = torch.rand(()).item()
            for _ in range(run.loader.epoch, 3):
                rate = fixed * torch.rand(()).item()
                for batch in run.loader:
                    run.optimizer.param_groups[0]["lr"] = rate * torch.rand(()).item()
                    run.step(batch)

    compare(program, 3, 7, 11)


def test_an_own_count_that_goes_up_at_the_start_of_each_epoch(compare):
    def program(run):
        earlier = Run(None)
        earlier.train(next(left_open := iter(earlier.loader)))
        run.state["own"] = own = {"epoch": 0}
        with run.opened():
            while own["epoch"] < 3:
                own["epoch"] += 1
                if own["epoch"] == 3:
                    # The garbage collector may end an earlier training's pass at any time.
                    left_open.close()
                for batch in run.loader:
                    run.step(batch)

    compare(program, 3, 11, 13)


def test_a_finished_run_that_is_started_again_keeps_its_weights(directory):
    def train():
        run = Run(directory)
        with run.opened():
            for last in (1, 2):
                run.model[2].reset_parameters()
                for _ in range(run.loader.epoch, last):
                    for batch in run.loader:
                        run.step(batch)
        return podrun.torch.weights_hash(run.model)

    assert train() == train() == train()


def test_a_half_done_step_is_not_saved(compare):
    def program(run):
        with run.opened() as checkpoints:
            try:
                for batch in run.loader:
                    run.optimizer.zero_grad()
                    run.replicas.backward(loss_sum, batch)
                    run.may_crash()
                    run.optimizer.step()
                    checkpoints.after_step()
            finally:
                checkpoints.save()

    assert compare(program, 3) == [2]


def test_a_save_of_the_best_model_leaves_the_run_alone(compare):
    def program(run):
        kept = copy.deepcopy(run.model)
        with run.opened(), podrun.Checkpoints(f"{run.directory}-best", {"model": kept}) as best:
            for epoch in range(run.loader.epoch, 3):
                run.optimizer.param_groups[0]["lr"] /= 2
                for batch in run.loader:
                    run.step(batch)
                if epoch == 0:
                    kept.load_state_dict(run.model.state_dict())
                    best.save()
        return podrun.torch.weights_hash(kept)

    compare(program, 13)


def test_a_save_before_the_loop_and_after_each_epoch(compare):
    def program(run):
        with run.opened(every=7) as checkpoints:
            checkpoints.save()
            for _ in range(run.loader.epoch, 3):
                run.optimizer.param_groups[0]["lr"] /= 2
                for batch in run.loader:
                    run.step(batch)
                checkpoints.save()
                run.optimizer.param_groups[0]["lr"] /= 3

    assert compare(program, 2, 6, 8, again_after=0) == [0, 5, 7]


def test_a_save_at_the_start_of_each_epoch(compare):
    def program(run):
        with run.opened(every=100) as checkpoints:
            for epoch in range(run.loader.epoch, 3):
                run.optimizer.param_groups[0]["lr"] /= 2
                if epoch:
                    checkpoints.save()
                for batch in run.loader:
                    run.step(batch)

    assert compare(program, 7, again_after=0) == [5]


@pytest.mark.parametrize("below", ["schedule", "save", "crash"])
def test_a_signal_in_an_epochs_last_step_waits_for_the_code_below_the_loop(below, directory):
    def train(name, stop_at=None):
        run = Run(directory / name)
        run.state["schedule"] = schedule = torch.optim.lr_scheduler.StepLR(run.optimizer, 1)
        with run.opened(every=100) as checkpoints:
            for _ in range(run.loader.epoch, 2):
                for batch in run.loader:
                    if checkpoints.step + 1 == stop_at:
                        os.kill(os.getpid(), signal.SIGUSR1)
                    run.step(batch)
                if below == "save":
                    checkpoints.save()
                if below == "crash" and stop_at:
                    raise SystemExit(1)
                schedule.step()
        return podrun.torch.weights_hash(run.model)

    with pytest.raises(SystemExit):
        train("parts", 5)
    assert podrun.Checkpoints.steps(directory / "parts") == [5]
    # After the crash, this process is still asked to stop.
    with suppress(SystemExit), podrun.Checkpoints(directory / "other", {}):
        pass
    assert train("parts") == train("whole")


def test_a_sampler_is_told_the_epoch(directory):
    class ByEpoch(list):
        def set_epoch(self, epoch):
            self.append(epoch)

    sampler = ByEpoch([0])
    loader = Run(directory, sampler=sampler).loader
    for _ in range(3):
        list(loader)
    assert sampler == [0, 0, 1, 2]


def test_the_modules_own_attributes_and_buffers_come_back(directory):
    def model():
        made = nn.Linear(1, 1)
        made.register_buffer("queue", torch.zeros(0))
        made.register_buffer("count", torch.zeros(1), persistent=False)
        made.temperature, made.rate = 1.0, np.random.rand()
        return made

    saved, resumed = model(), model()
    with podrun.Checkpoints(directory, {"model": saved}):
        saved.queue, saved.temperature = torch.ones(3), 0.5
        saved.count += 2
    rate = resumed.rate
    podrun.Checkpoints(directory, {"model": resumed}).close()
    assert (resumed.queue.tolist(), resumed.count.item()) == ([1, 1, 1], 2)
    assert (resumed.temperature, resumed.rate) == (0.5, rate)


def test_a_new_optimizer_must_be_in_the_state(directory, compare):
    def program(run, is_listed=True):
        with run.opened():
            for epoch in range(run.loader.epoch, 3):
                if epoch >= 1 and not isinstance(run.optimizer, torch.optim.SGD):
                    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.01, momentum=0.9)
                    if is_listed:
                        run.state["optimizer"] = run.optimizer
                for batch in run.loader:
                    run.step(batch)

    compare(program, 7, 13)
    with pytest.raises(podrun.CheckpointError, match="a new SGD has taken the place of 'optim"):
        program(Run(directory / "unlisted"), is_listed=False)


def test_an_optimizers_state_dict_in_its_place_is_an_error(directory):
    run = Run(directory)
    run.state["optimizer"] = run.optimizer.state_dict()
    with pytest.raises(podrun.CheckpointError, match="put the optimizer itself"), run.opened():
        run.step(next(iter(run.loader)))


def test_a_resume_on_another_split_warns(directory, capfd):
    for indices, is_warned in [([0, 1], False), ([0, 1], False), ([1, 2], True)]:
        with Run(directory, data=torch.utils.data.Subset(range(3), indices)).opened():
            pass
        is_said = "checksum of the data was" in capfd.readouterr().err
        assert is_said == (is_warned and job.instance == 0)


def test_a_loop_that_starts_at_the_wrong_epoch_is_an_error(directory):
    def train(run):
        with run.opened():
            for epoch in range(3):
                run.loader.set_epoch(epoch)
                for batch in run.loader:
                    run.step(batch)

    with pytest.raises(Crash):
        train(Run(directory, crash_at=7))
    with pytest.raises(podrun.CheckpointError, match="trains on step 0 of epoch 0 again"):
        train(Run(directory))


def test_a_loop_that_counts_its_epochs_from_0_is_an_error(directory):
    def train(run):
        with run.opened():
            for _ in range(3):
                for batch in run.loader:
                    run.step(batch)

    with pytest.raises(Crash):
        train(Run(directory, crash_at=7))
    with pytest.raises(podrun.CheckpointError, match=r"resumes.py:\d+ would make all its epochs"):
        train(Run(directory))


def test_a_cut_that_was_counted_from_the_resume_is_an_error(directory):
    def train(run):
        with run.opened():
            for _ in range(run.loader.epoch, 3):
                for batch in itertools.islice(run.loader, 3):
                    run.step(batch)

    with pytest.raises(Crash):
        train(Run(directory, crash_at=2))
    with pytest.raises(podrun.CheckpointError, match="ends each epoch after 3 batches"):
        train(Run(directory))
