"""Runs an instance's micro-batches: its replicas and their stages at once, or else in turn.

Both ways give the same bits.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

import podrun
from podrun._debug import debug
from podrun._patches import torch as patches
from podrun._training import generators, messages
from podrun._training.batch import Batch, MicroBatch, inside_micro_batch
from podrun._training.loss_sums import LossOutput
from podrun.torch import _kernels, _randomness, _thread_safety
from podrun.torch._devices import is_gpu
from podrun.torch._guard import StateGuard
from podrun.torch._model import ModelInfo, Replica
from podrun.torch._modes import ThreadModes
from podrun.torch._pipeline import Pipeline, PipelineThread
from podrun.torch._thread_safety import ProbeResult, probe_run

_Queue: TypeAlias = list[tuple[int, MicroBatch | None]]
"""A replica's micro-batches by number. One is None if a stream had nothing left for it."""
_THREADS_HINT = (
    "podrun: this ran beside another micro-batch's thread; "
    "if they may share state, try Replicas(model, concurrent=False)"
)


@dataclass(frozen=True)
class Task:
    replica: Replica
    micro_batch: MicroBatch
    replay: Callable[[], AbstractContextManager[None]]
    """Inside it, the modes and the generators are as they were when the task began."""


class Work(NamedTuple):
    compute: Callable[[Task], Any]
    submit: Callable[[int, Any], None] = lambda index, result: None
    """Gets each replica's results in order, and None for a micro-batch that is empty."""


class Runner:
    def __init__(
        self,
        job: podrun.Job,
        devices: list[list[torch.device]],
        pipeline: Pipeline,
        may_be_concurrent: bool,
    ) -> None:
        self._job, self._pipeline = job, pipeline
        self._devices = [own[: pipeline.depth] for own in devices]
        self._all_devices = [device for own in self._devices for device in own]
        self._is_concurrent = may_be_concurrent and len(self._all_devices) > 1
        if self._is_concurrent:
            patches.profile_all_threads()
        self.suits_hooks = pipeline.depth == 1 and not patches.gradient_hooks.missing
        """A pipeline's micro-batches overlap, and their gradients must be submitted in order."""
        self._probe_results: dict[object, ProbeResult] = {}
        """The result for each function that has had its probe run."""
        self._pool = ThreadPoolExecutor(
            len(self._all_devices), "replica", torch.set_num_threads, (job.threads_per_replica,)
        )

    def run(
        self,
        info: ModelInfo,
        function: object,
        batch: Batch,
        own: dict[int, MicroBatch],
        work: Work,
        guard: StateGuard,
    ) -> str | None:
        """Returns the cause if threads have raced. The function then runs in turn from now on."""
        patches.compile_static_shapes()
        shares = batch._shares(self._job)
        queues = [[(index, own.get(index)) for index in share] for share in shares]
        key = (identity(function), info.original.model.training)
        serial_reason = _thread_safety.check_model(info, of_user(function), self._all_devices)
        with generators.lock, _randomness.preserved(self._all_devices):
            if key not in self._probe_results:
                may_copy = self._is_concurrent and not (serial_reason or guard.serial_reason)
                self._probe_run(key, info, queues, work, guard, may_copy)
            probe = self._probe_results.get(key, ProbeResult())
            reason = probe.save_external_statistics() or serial_reason
            if self._is_concurrent and _kernels.nondeterministic and is_gpu(self._all_devices[0]):
                reason = (
                    "one's attention needs a strict mode, which would refuse another's operation"
                )
            serial_reason = reason or probe.serial_reason or guard.serial_reason
            is_cut = self._pipeline.depth > 1
            if self._is_concurrent and not serial_reason and any(queues if is_cut else queues[1:]):
                debug("%r: the replicas run on threads", batch)
                probe.serial_reason = self._run_on_threads(info, queues, work)
                return probe.serial_reason
            if self._is_concurrent and serial_reason:
                parts = "replicas and stages" if is_cut else "replicas"
                messages.note(f"an instance's {parts} run in turn, because {serial_reason}")
            debug("%r: the replicas run in turn: %s", batch, serial_reason or "no threads needed")
            for index, micro_batch in (task for queue in queues for task in queue):
                with guard.around(micro_batch):
                    run_serially(work, index, micro_batch, info.original)
                    probe.restore_external_statistics()
        return None

    def _probe_run(
        self,
        key: object,
        info: ModelInfo,
        queues: list[_Queue],
        work: Work,
        guard: StateGuard,
        may_copy: bool,
    ) -> None:
        """Takes the first micro-batch, if any, out of the queues, and runs it as the probe."""
        for queue in queues:
            if queue and (micro_batch := queue[0][1]):
                run = functools.partial(run_serially, work, *queue.pop(0))
                with guard.around(micro_batch):
                    probe = probe_run(info, micro_batch.seed, run, may_copy, guard.watched)
                self._probe_results[key] = probe
                return

    def _run_on_threads(self, info: ModelInfo, queues: list[_Queue], work: Work) -> str | None:
        patches.install_thread_generators()
        modes, has_failed = ThreadModes(), threading.Event()
        before, of_torch = generators.states(), torch.default_generator.get_state()
        workers = []
        for devices, queue in zip(self._devices, queues, strict=True):
            share = _ReplicaQueue(queue, work, modes, has_failed)
            threads = self._pipeline.threads(info, devices, len(queue), is_first=queue is queues[0])
            workers += [functools.partial(share.serve, thread) for thread in threads]
        # Ctrl-C can interrupt the main thread anywhere, so it must hold no pipeline device.
        own = workers[:1] if self._pipeline.depth == 1 else []
        futures: list[Future[None]] = []
        try:
            futures.extend(self._pool.submit(serve) for serve in workers[len(own) :])
            for serve in own:
                serve()
            for future in futures:
                future.result()
        finally:
            has_failed.set()
            wait(futures)
        if not torch.equal(of_torch, torch.default_generator.get_state()):
            return "the function draws from `torch.default_generator` itself"
        return _thread_safety.check_shared_generators(before)


class _ReplicaQueue:
    """One replica's micro-batches. Its threads take them in order, and submit them in order."""

    def __init__(self, queue: _Queue, work: Work, modes: ThreadModes, has_failed: threading.Event):
        self._work, self._modes, self._has_failed = work, modes, has_failed
        self._waiting = deque(queue)
        self._changed = threading.Condition()
        self._next_index = queue[0][0] if queue else 0

    def serve(self, thread: PipelineThread) -> None:
        try:
            with thread.cut():
                while submitted := self._take():
                    self._submit(submitted[0], self._compute(thread, submitted[1]))
        except BaseException as error:
            self._has_failed.set()
            with self._changed:
                self._changed.notify_all()
            if isinstance(error, RuntimeError):
                error.add_note(_THREADS_HINT)
            raise

    def _take(self) -> tuple[int, MicroBatch | None] | None:
        with self._changed:
            has_more = self._waiting and not self._has_failed.is_set()
            return self._waiting.popleft() if has_more else None

    def _compute(self, thread: PipelineThread, micro_batch: MicroBatch | None) -> Any:
        if micro_batch is None:
            return None

        @contextmanager
        def replay() -> Iterator[None]:
            with (
                self._modes.on(thread.replica.device),
                patches.thread_generator(micro_batch.seed),
                thread.running(micro_batch.index, micro_batch.seed),
            ):
                yield

        with replay(), inside_micro_batch():
            return self._work.compute(Task(thread.replica, micro_batch, replay))

    def _submit(self, index: int, result: Any) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._next_index == index or self._has_failed.is_set())
        if not self._has_failed.is_set():
            self._work.submit(index, result)
        with self._changed:
            self._next_index = index + 1
            self._changed.notify_all()


def run_serially(work: Work, index: int, micro_batch: MicroBatch | None, replica: Replica) -> None:
    if micro_batch is None:
        return work.submit(index, None)
    modes = ThreadModes()

    @contextmanager
    def replay() -> Iterator[None]:
        with (
            _randomness.preserved([replica.device]),
            entered(micro_batch.seed, replica.device, modes),
        ):
            yield

    with entered(micro_batch.seed, replica.device, modes):
        result = work.compute(Task(replica, micro_batch, replay))
    work.submit(index, result)


@contextmanager
def entered(seed: int, device: torch.device, modes: ThreadModes | None = None) -> Iterator[None]:
    """Wraps a micro-batch that runs while no other does. It keys the global generators."""
    _randomness.seed_all(seed)
    _randomness.seed_device(device, seed)
    with (modes or ThreadModes()).on(device), inside_micro_batch():
        yield


@dataclass(frozen=True)
class Adapted:
    """A function of the user's that returns no sums, with the adapter that calls it."""

    adapter: Callable[[Callable[..., Any], torch.nn.Module, Any], LossOutput]
    function: Callable[..., Any]

    def __call__(self, model: torch.nn.Module, data: Any) -> LossOutput:
        return self.adapter(self.function, model, data)


def of_user(function: object) -> object:
    return function.function if isinstance(function, Adapted) else function


def identity(function: Any) -> object:
    """Returns a key that stays the same for a lambda or a partial that each step makes anew."""
    if isinstance(function, Adapted):
        return function.adapter, identity(function.function)
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))
