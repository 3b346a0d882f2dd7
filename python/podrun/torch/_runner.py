"""Runs an instance's micro-batches: its replicas at once, on a thread each, or else in turn.

Both ways give the same bits.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeAlias

import torch

import podrun
from podrun import _native
from podrun._training import generators, notes
from podrun._training.batch import Batch, MicroBatch
from podrun.torch import _obstacles, _randomness, _thread_generators
from podrun.torch._model import Replica, Survey
from podrun.torch._modes import Modes
from podrun.torch._obstacles import Findings
from podrun.torch._setup import pin_compilation

Work: TypeAlias = Callable[[Replica, int, MicroBatch | None], None]
"""Does one micro-batch, given by number. It is None if a stream had nothing left for it."""
_Queue: TypeAlias = list[tuple[int, MicroBatch | None]]
_THREADS_HINT = (
    "podrun: this ran beside another replica's thread; "
    "if they may share state, try Replicas(model, concurrent=False)"
)


class Runner:
    def __init__(self, job: podrun.Job, devices: list[torch.device], is_concurrent: bool) -> None:
        self._job, self._devices = job, devices
        self._is_concurrent = is_concurrent and len(devices) > 1
        self._findings: dict[object, Findings] = {}
        """For each function that has had its trial."""
        self._pool = ThreadPoolExecutor(
            len(devices), "replica", torch.set_num_threads, (job.threads_per_replica,)
        )

    def run(self, survey: Survey, function: object, batch: Batch, work: Work) -> None:
        pin_compilation()
        shares = _native.Schedule(self._job, batch._num_micro_batches).shares()
        own = batch._for_one_use()
        queues = [[(index, own.get(index)) for index in share] for share in shares]
        key = (_identity(function), survey.original.model.training)
        obstacle = _obstacles.in_plain_sight(survey, function, self._devices)
        buffers = _obstacles.buffer_versions(survey)
        with _randomness.preserved(self._devices), Modes().on(self._devices[0]):
            if key not in self._findings:
                self._trial(key, survey, queues, work, self._is_concurrent and not obstacle)
            findings = self._findings.get(key, Findings())
            obstacle = findings.mark_outsiders() or obstacle or findings.obstacle
            if self._is_concurrent and not obstacle and any(queues[1:]):
                if found := self._at_once(survey, queues, work):
                    findings.obstacle = found
                    notes.warn(f"{found}, so one step's result depends on the threads' timing")
            else:
                if self._is_concurrent and obstacle:
                    notes.note(f"an instance's replicas run in turn, because {obstacle}")
                for index, micro_batch in (task for queue in queues for task in queue):
                    _alone(work, index, micro_batch, survey.original)
                    findings.restore_outsiders()
        if found := _obstacles.changed_state(buffers, _obstacles.buffer_versions(survey)):
            findings.obstacle = found

    def _trial(
        self, key: object, survey: Survey, queues: list[_Queue], work: Work, may_copy: bool
    ) -> None:
        """Takes one micro-batch out of the queues, if there is any."""
        for queue in queues:
            if queue and (micro_batch := queue[0][1]):
                run = functools.partial(_alone, work, *queue.pop(0))
                self._findings[key] = _obstacles.trial(survey, micro_batch.seed, run, may_copy)
                return

    def _at_once(self, survey: Survey, queues: list[_Queue], work: Work) -> str | None:
        _thread_generators.install()
        modes, has_failed = Modes(), threading.Event()

        def serve(replica: Replica, queue: _Queue) -> None:
            try:
                for index, micro_batch in queue:
                    if has_failed.is_set():
                        return
                    seed = micro_batch.seed if micro_batch else 0
                    _randomness.seed_device(replica.device, seed)
                    with modes.on(replica.device), _thread_generators.own_generator(seed):
                        work(replica, index, micro_batch)
            except BaseException as error:
                has_failed.set()
                if isinstance(error, RuntimeError):
                    error.add_note(_THREADS_HINT)
                raise

        before, of_torch = generators.states(), torch.default_generator.get_state()
        others = zip(self._devices[1:], queues[1:], strict=True)
        copies = [(survey.copy(device), queue) for device, queue in others if queue]
        futures = [self._pool.submit(serve, *copy) for copy in copies]
        try:
            serve(survey.original, queues[0])
            for future in futures:
                future.result()
        finally:
            has_failed.set()
            wait(futures)
        if not torch.equal(of_torch, torch.default_generator.get_state()):
            return "the function draws from `torch.default_generator` itself"
        return _obstacles.shared_draws(before)


def _alone(work: Work, index: int, micro_batch: MicroBatch | None, replica: Replica) -> None:
    if micro_batch:
        _randomness.seed_all(micro_batch.seed)
        _randomness.seed_device(replica.device, micro_batch.seed)
    work(replica, index, micro_batch)


def _identity(function: Any) -> object:
    """The same for a lambda or a partial that is made anew in each step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))
