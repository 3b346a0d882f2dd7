"""Ties a framework's training to the job: its process group, its steps, and its stop."""

import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
import torch.distributed as dist

import podrun
import podrun.torch
from podrun import _exchange, _native, _phases, _recovery
from podrun._exact.first_instance import own_copy_of_weights
from podrun._saving.signals import StopSignals
from podrun._training import consistency
from podrun.torch import _devices

has_begun = False
"""Whether an adapter has begun to train. Until then `--exact` refuses any optimizer's step."""
_numbers = itertools.count()


def join() -> podrun.Job:
    """Joins the job, with podrun's back end for the collectives that a script makes itself."""
    job = podrun.torch.init()
    if not dist.is_initialized():
        # The others have left their store long before a replacement comes.
        is_alone = job.num_instances == 1 or _recovery.state.purpose == "join"
        store = dist.HashStore() if is_alone else None  # type: ignore[attr-defined]
        dist.init_process_group(
            "podrun", store=store, rank=job.instance, world_size=job.num_instances
        )
    return job


def own_gpu() -> torch.device | None:
    return next(iter(_devices.own_gpus()), None)


def take_hold() -> None:
    if (job := podrun.init()).instance == 0:
        _native.report_exact(job)


def check_outlasts_pod(folder: str | os.PathLike[str] | None) -> None:
    """Refuses a folder for checkpoints that would vanish on Kubernetes. A URL passes."""
    if folder is not None and "://" not in os.fspath(folder):
        _native.check_outlasts_pod(os.fspath(folder))


class Training(_recovery.Saver):
    """One run of a framework's training loop. While it is open, signals ask for a save."""

    # A script's endless generator may close only after Python has cleared this module.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, save_before_step: Callable[[], None]) -> None:
        """After a death in a step, that call goes back to `between_steps`."""
        self._job, self._number = _native.members(), next(_numbers)
        self._signals, self._steps_made, self._stop_signal = StopSignals(podrun.init()), 0, 0
        self._depth = self._step = 0
        self._own_copy: str | None = None
        self._save_before_step, self._has_stepped = save_before_step, False
        self.newest_checkpoint = _native.saved_path(self._number)
        """The one that this training saved last before a restart."""
        self.handed_over: Any = None
        """What a replacement has been told beside that."""
        if _recovery.state.purpose == "join":
            self.newest_checkpoint, self.handed_over = _recovery.take_over(
                lambda group, root: _exchange.broadcast(group, ("", None), root)
            )

    def __enter__(self) -> Self:
        global has_begun
        has_begun = True
        self._depth += 1
        self._signals.catch()
        _native.set_can_stop(self._job, True)
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not (self._depth or self._is_finalizing()):
            _native.set_can_stop(self._job, False)
            self._signals.restore()
            if sys.exception() is None:
                _recovery.end_if_short(self)
            _recovery.disarm(self)

    @property
    def must_stop(self) -> bool:
        return bool(self._stop_signal) or _recovery.state.purpose == "save"

    def cannot_save(self) -> str | None:
        return self._own_copy and f"each instance has its own {self._own_copy}; update it on all"

    def compare(self, callbacks: Mapping[str, object], model: torch.nn.Module) -> None:
        """Call it before `after_step`, with the script's own callbacks."""
        # A replacement has made fewer steps than the others.
        count = self._step + 1 if _recovery.state.number else self._steps_made + 1
        is_due = consistency.is_due(count)
        may_have_survivors = podrun.init().num_instances > 1 and not _recovery.state.is_sharded
        if is_due and callbacks and may_have_survivors:
            self._own_copy = own_copy_of_weights(callbacks, model) or self._own_copy

    def on_regroup(self) -> None:
        self._has_stepped = False

    def save_before_step(self) -> None:
        self._save_before_step()

    def begin_step(self) -> None:
        """Call it once the step's batch has been read."""
        if _recovery.state.pending:
            _recovery.arm(self)
            _recovery.meet()

    def between_steps(self, save: Callable[[], str], is_over: bool, more: object = None) -> None:
        """Stops, or gives the replacements a checkpoint and `more`, if either is due."""
        if is_over and _recovery.is_short():
            save()
            _recovery.end(self._step, _recovery.ENDED_SHORT)
        if _recovery.is_short() and not self.must_stop and _recovery.is_hand_over_due():
            told = os.path.abspath(save()), more
            if _recovery.is_short():
                _recovery.hand_over(lambda group, root: _exchange.broadcast(group, told, root))
        if self.must_stop:
            save()
            self._stop()

    def resume_at(self, step: int) -> None:
        self._step = step
        _native.set_step(self._job, step, self._steps_made)

    def after_step(self, step: int, wishes: Sequence[bool] = ()) -> list[bool]:
        """Agrees on `must_stop`. Returns which of `wishes` any instance has."""
        _phases.enter(_phases.OTHER)
        self._steps_made += 1
        self.resume_at(step)
        own = [max(self._stop_signal, _native.stop_request(self._job)), *wishes]
        votes = _recovery.repeat(lambda: self._job.all_reduce(np.array(own), "max"))
        self._stop_signal, *agreed = votes.tolist()
        _recovery.arm(self)
        if not self._has_stepped:
            self._has_stepped = True
            _native.report_first_step(self._job, step)
        return [*map(bool, agreed)]

    def rule_out_resizes(self) -> None:
        """For a framework whose scripts load their checkpoints themselves."""
        if self._job.instance == 0:
            _native.report_cannot_resume(self._job)

    def note_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Call it once that is whole."""
        if self._job.instance == 0:
            text = os.fspath(path)
            absolute = text if "://" in text else os.path.abspath(text)
            _native.report_saved_path(self._job, self._number, absolute)

    def _stop(self) -> NoReturn:
        if _recovery.state.purpose == "save":
            _recovery.repeat(self._job.barrier)
            _recovery.end(self._step)
        _native.set_stopped_by(self._job, self._stop_signal)
        # The agent must find every instance marked, whichever exits first.
        self._job.barrier()
        raise SystemExit(128 + self._stop_signal)
