"""The one loader: makes passes over a source, keeps the position, and tells the checkpoints."""

import atexit
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, Protocol

import podrun
from podrun import _native, _phases
from podrun._checks import check_int
from podrun._data.batch_reuse import BatchReuse
from podrun._data.position import Pass, Position
from podrun._data.source import Source
from podrun._debug import debug
from podrun._patches import cpython
from podrun._training import consistency, messages
from podrun._training.batch import Batch, is_evaluating

_serials = itertools.count()
_loaders: "weakref.WeakValueDictionary[int, BaseLoader]" = weakref.WeakValueDictionary()
_passes: weakref.WeakSet[Any] = weakref.WeakSet()


class Listener(Protocol):
    """An open `Checkpoints`. Any of these calls may save or restore, and so be collective."""

    @property
    def thread(self) -> int: ...
    def on_access(self, loader: "BaseLoader", is_epoch_read: bool = False) -> None: ...
    def lists(self, loader: "BaseLoader") -> bool: ...
    @property
    def step(self) -> int: ...
    def on_open(self, latest_step: int) -> None: ...
    def before_pass(self, loader: "BaseLoader") -> None: ...
    def on_pass(self, loader: "BaseLoader", begun: Pass, is_for_loop: bool) -> None: ...
    def on_batch(self, loader: "BaseLoader") -> None: ...
    def after_pass(self, loader: "BaseLoader", ended: Pass) -> None: ...
    def on_training(self, loader: "BaseLoader", of_pass: Pass, batch: Batch) -> None: ...


listeners: list[Listener] = []


@atexit.register
def _close_passes() -> None:
    """Closing a pass reads tensors, and PyTorch aborts if that happens while Python shuts down."""
    for batches in [*_passes]:
        if not batches.gi_running:
            batches.close()


def next_serial() -> int:
    """Loaders are numbered in the order in which they are made."""
    return next(_serials)


def seeds() -> dict[tuple[int, str], int]:
    return {(at, str(one._settings)): one._seed for at, one in _loaders.items()}


def set_seeds(given: Mapping[tuple[int, str], int]) -> None:
    for at, loader in _loaders.items():
        loader._set_seed(given.get((at, str(loader._settings)), loader._seed))


class BaseLoader:
    _has_history = False
    """Whether `state_dict` has a stream's history."""

    def __init__(
        self,
        job: podrun.Job,
        seed: int,
        new_source: Callable[[int], Source],
        settings: Mapping[str, object] | None = None,
    ) -> None:
        """With no `settings`, the loop is podrun's own, and listeners are not told of it."""
        self._job, self._new_source, self._serial = job, new_source, next_serial()
        self._seed, self._source = seed, new_source(seed)
        self._position = Position()
        self._origins: dict[int, Any] = {}
        """By epoch, the `SourcePass.origin` of each pass that a resume repeats."""
        self._reuse = BatchReuse()
        self._is_epoch_read = False
        """Whether the program reads or sets the epoch, and so has a loop over epochs."""
        self._has_listeners = settings is not None
        self._settings = {"data": self._source.summary, **(settings or {})}
        _loaders[self._serial] = self
        if self._has_listeners:
            text = messages.format_settings(self._settings, seed=seed)
            consistency.check_equal(job, "a loader's settings", text)

    @property
    def epoch(self) -> int:
        """The epoch that is unfinished, or else the next. After a resume, start the loop here."""
        self._is_epoch_read = True
        for listener in self._listeners():
            listener.on_access(self, is_epoch_read=True)
        return self._position.next[0]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next iteration. Otherwise they count up from 0."""
        self._is_epoch_read = True
        for listener in self._listeners():
            listener.on_access(self)
        start = self._position.start
        self._position.go_to(start if epoch == start[0] else (check_int("epoch", epoch, 0), 0))

    def state_dict(self) -> dict[str, Any]:
        """The position in the data. It holds for any layout."""
        epoch, step = self._position.next
        step -= self._reuse.is_one_batch_only and step > 0
        state: dict[str, Any] = {"seed": self._seed, "epoch": epoch, "step": step}
        if self._has_history:
            passes = self._position.unfinished()
            unfinished = [(one.source_pass, done) for one, done in passes if one.source_pass]
            state["history"] = self._source.history(unfinished)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iteration the rest of that epoch. A stream is read up to there again."""
        self._restore(state, {})

    def __len__(self) -> int:
        """Steps in an epoch."""
        if (steps := self._source.steps_per_epoch()) is None:
            raise TypeError("the length of this stream or batch sampler is not known")
        return steps

    def __iter__(self) -> Iterator[Batch]:
        self_reference: list[Any] = []
        batches = self._pass(self_reference)
        self_reference.append(weakref.ref(batches))
        _passes.add(batches)
        return batches

    def _listeners(self) -> list[Listener]:
        """Leaves out those of other threads: a prefetch is at no known point of the loop."""
        thread = threading.get_ident()
        return [one for one in listeners if self._has_listeners and one.thread == thread]

    def _extras(self) -> dict[str, Any]:
        """What a checkpoint keeps beside `state_dict`."""
        position = self._position
        origins = dict(self._origins)
        for one, _ in position.unfinished():
            if one.source_pass and one.source_pass.origin is not None:
                origins[one.epoch] = one.source_pass.origin
        return {
            "is_trained": position.is_trained,
            "cut": position.epoch_limit,
            "unsure": position.resumed_steps(),
            "repeats": self._reuse.state(),
            "origins": origins,
            "source": self._source.state(),
        }

    def _restore(self, state: Mapping[str, Any], extras: Mapping[str, Any]) -> None:
        awaits_first_step, self._position = self._position.awaits_first_step, Position()
        self._position.go_to((state["epoch"], state["step"]))
        debug("loader %d is restored to epoch %d, step %d", self._serial, *self._position.start)
        self._position.awaits_first_step = awaits_first_step
        self._position.is_trained = extras.get("is_trained", False)
        self._position.epoch_limit = extras.get("cut")
        self._position.unchecked_steps = extras.get("unsure")
        self._origins = dict(extras.get("origins", {}))
        self._reuse = BatchReuse(*extras.get("repeats", ()))
        self._set_seed(state["seed"])
        self._source.restore(extras.get("source", {}))
        if state.get("history"):
            self._source.replay(state["history"], self._position.start)

    def _set_seed(self, seed: int) -> None:
        if seed != self._seed:
            self._seed, self._source = seed, self._new_source(seed)

    def _pass(self, self_reference: list[Any]) -> Generator[Batch, None, None]:
        site, is_for_loop, frames = cpython.caller()
        is_evaluation = is_evaluating.get()
        for listener in self._listeners():
            listener.on_access(self)
            if not is_evaluation:
                listener.before_pass(self)
        position = self._position
        begun = position.begin(site, is_evaluation)
        debug("loader %d starts epoch %d at step %d", self._serial, begun.epoch, begun.first_step)
        for listener in self._listeners() * (not is_evaluation):
            listener.on_pass(self, begun, is_for_loop)
        if begun.first_step and self._has_listeners:
            begun.is_cycled = cpython.is_cycled(self_reference[0]())
            # Without a loop over epochs, a wrapper and its `enumerate` may span many epochs.
            within = frames if self._is_epoch_read else []
            cpython.continue_counts(self_reference[0](), within, begun.first_step)
            del within
        # The frames refer to this generator, which must close as soon as the loop drops it.
        del frames
        try:
            yield from self._deliver(position, begun)
            begun.is_exhausted = True
        finally:
            position.end(begun)
            debug("loader %d leaves its pass, at epoch %d, step %d", self._serial, *position.next)
            begun.ahead = None
            for listener in self._listeners() * (begun is position.current):
                listener.after_pass(self, begun)

    def _deliver(self, position: Position, begun: Pass) -> Iterator[Batch]:
        start, thread = time.perf_counter_ns(), threading.current_thread()
        is_timed = thread is threading.main_thread() and not is_evaluating.get()

        def enter(phase: int) -> None:
            if is_timed:
                _phases.enter(phase)

        enter(_phases.DATA)
        with closing(self._read(position, begun)) as batches:
            for batch in batches:
                _native.count_loading(self._job, time.perf_counter_ns() - start)
                enter(_phases.OTHER)
                if thread is threading.main_thread():
                    batch._run_check()
                if begun is position.current and not is_evaluating.get():
                    self._reuse.on_next_batch()
                    for listener in self._listeners():
                        listener.on_batch(self)
                position.deliver(begun, batch._step)
                if self._has_listeners:
                    batch._on_use = functools.partial(self._use, begun)
                yield batch
                start = time.perf_counter_ns()
                enter(_phases.DATA)
        enter(_phases.OTHER)
        if not (begun.delivered or begun.first_step):
            self._on_empty_pass()

    def _on_empty_pass(self) -> None:
        pass

    def _read(self, position: Position, begun: Pass) -> Generator[Batch, None, None]:
        is_resumed = not begun.is_evaluated and begun.epoch in self._origins
        origin = self._origins[begun.epoch] if is_resumed else None
        if position.counts_every_pass:
            self._origins.pop(begun.epoch, None)
        begun.source_pass = self._source.read(begun.epoch, begun.first_step, origin)
        # A loop that stops after N batches does not know of those before the resume.
        end = position.epoch_limit if begun.first_step and not begun.is_cycled else None
        ahead, behind = (self._reuse.ahead, self._reuse.behind) if begun.is_cycled else (0, 0)
        with closing(begun.source_pass.batches) as batches:
            while batch := begun.ahead or next(batches, None):
                begun.ahead = None
                if end and batch._step >= end:
                    return
                batch._uses = ahead
                yield batch
        if begun.is_cycled:
            # `itertools.cycle` caches what it reads, so it needs the start of the epoch too.
            again = self._source.read(begun.epoch, 0, begun.source_pass.origin)
            with closing(again.batches) as batches:
                for batch in itertools.islice(batches, begun.first_step):
                    batch._uses = behind
                    yield batch

    def _use(self, of_pass: Pass, batch: Batch, is_training: bool) -> None:
        if not is_training:
            of_pass.is_evaluated = True
            return
        for listener in listeners:
            listener.on_training(self, of_pass, batch)
        self._reuse.train(of_pass, batch)
        self._train(of_pass, batch._step)

    def _train(self, of_pass: Pass, step: int) -> None:
        self._position.train(of_pass, step)
        self._origins = {at: one for at, one in self._origins.items() if at > of_pass.epoch}

    def _is_at_end(self) -> bool:
        """Whether the batch last trained on is its epoch's last. It may read one more to see."""
        current, epoch_limit = self._position.current, self._position.epoch_limit
        if current is None or current.is_cycled or self._reuse.num_rewinds:
            return False
        if current.trained == epoch_limit or current.delivered > current.trained or current.ahead:
            return current.trained == epoch_limit
        if current.is_closed or current.source_pass is None:
            return current.is_exhausted
        if (length := self._length_of(current)) is not None:
            return current.trained >= length
        if not self._position.reads_ahead:
            current.ahead = next(current.source_pass.batches, None)
        return current.ahead is None and not self._position.reads_ahead

    def _is_known_at_end(self) -> bool:
        current = self._position.current
        return current is not None and current.trained == self._length_of(current)

    def _is_next_the_last(self) -> bool:
        current = self._position.current
        if current is None:
            return False
        return current.trained + 1 == (self._position.epoch_limit or self._length_of(current))

    def _length_of(self, begun: Pass) -> int | None:
        own = begun.source_pass.num_steps if begun.source_pass else None
        return own or self._source.steps_per_epoch()
