"""The audit of one step, under any framework.

    audit = Audit(job, batch)
    with steps.begin(...) as step:
        submit = audit.watch(step.submit, micro_batches)
        ...  # compute and submit the micro-batches
        step.finish()
        if not audit.passes(compute):
            ...  # drop the sums, and make the step again with the same `audit`

In a step that audits nothing, none of this makes a call or touches a gradient.
"""

import functools
import pickle
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import podrun
from podrun import _background, _exchange, _native
from podrun._audit import choice, ending, verdict
from podrun._audit.verdict import Fault, Result
from podrun._debug import debug
from podrun._training import consistency, process
from podrun._training.batch import Batch, MicroBatch
from podrun._training.reducer import Values
from podrun._values import checksums

Submit: TypeAlias = Callable[[int, Values | None], None]
Compute: TypeAlias = Callable[[MicroBatch], object]
"""Computes a micro-batch, submits it as the step does, and leaves no other trace."""

# The back end's users take their tags from 0 up, and sharding takes -1.
_TAG = -2
# After a difference, each instance computes so many of the disputed micro-batches so many times.
_NUM_DISPUTES, _NUM_TRIES = 3, 2


class Audit:
    """Make it once the batch's micro-batches are seeded. A framework may override how it hashes."""

    def __init__(self, job: podrun.Job, batch: Batch, is_training: bool = True) -> None:
        self._job, self._batch = job, batch
        self._choice = choice.Choice(frozenset())
        self._hashes: dict[int, dict[int, tuple[Any, Iterable[int]]]] = {}
        """By micro-batch and entry, what `_hash` and `_gpus` have returned."""
        self._pickles: dict[int, bytes] = {}
        self._is_computing_again = False
        self._suspicion: tuple[Fault, str] | None = None
        if is_training and (share := choice.fraction()):
            _report_use(job)
            self._choice = choice.choose(job, batch, 1 if ending.has_finding else share)

    @property
    def is_on(self) -> bool:
        return bool(self._choice.places)

    def watch(self, submit: Submit, micro_batches: Iterable[MicroBatch]) -> Submit:
        """Returns what to submit to. Call it before the program can change its data in place."""
        if not self.is_on:
            return submit
        own = enumerate(sorted(micro_batches, key=lambda one: one.index))
        chosen = [one for place, one in own if place in self._choice.places]
        self._hashes = {one.index: {} for one in chosen}
        try:
            self._pickles = {one.index: self._pickled(one) for one in chosen}
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(
                f"--audit must send a micro-batch to another instance, and cannot ({error}); make "
                "it of what can be pickled, or drop the option"
            ) from error

        def watched(index: int, values: Values | None) -> None:
            if (hashes := self._hashes.get(index)) is not None:
                for entry, value in (values or {}).items():
                    if value is not None:
                        hashes[entry] = self._hash(value), self._gpus(value)
            if not self._is_computing_again:
                submit(index, values)

        return watched

    def passes(self, compute: Compute) -> bool:
        """Returns whether the finished step's sums may be used. If not, it must be made again."""
        if not self.is_on:
            return True
        job = self._job
        firsts = {index: self._result(index) for index in self._pickles}
        seconds = dict(self._compute_again(compute, one) for one in self._exchange())
        debug("%r: the audit has computed micro-batches %s again", self._batch, [*seconds])
        of_all = _exchange.all_gather(job, (firsts, seconds))
        again = {index: digest for _, own in of_all for index, (digest, _) in own.items()}
        disputes = [
            (owner, min(differing))
            for owner, (own, _) in enumerate(of_all)
            if (
                differing := [index for index, (digest, _) in own.items() if digest != again[index]]
            )
        ]
        if not disputes:
            if self._suspicion:
                ending.wrong_once(job, *self._suspicion)
            return True
        earlier = [*firsts.items(), *seconds.items()]
        found = [self._examine(compute, *one, earlier) for one in disputes[:_NUM_DISPUTES]]
        fault, subject = self._suspicion or found[0]
        # Two devices do not fail in one step, but a program that does not repeat accuses any.
        if any(other.instance != fault.instance for other, _ in found):
            ending.unexplained(job, verdict.not_repeating(subject))
        if self._suspicion:
            ending.wrong_again(job, fault, subject)
        # The suspect takes part in the repeated step, so all of that is audited.
        self._suspicion, self._choice = (fault, subject), choice.choose(job, self._batch, 1)
        return False

    def _examine(
        self, compute: Compute, owner: int, index: int, earlier: list[tuple[int, Result]]
    ) -> tuple[Fault, str]:
        """All instances compute a disputed micro-batch. Returns who erred, and in what."""
        job, batch = self._job, self._batch
        pickled = _exchange.broadcast(job, self._pickles.get(index, b""), owner)
        own = [*earlier, *(self._compute_again(compute, pickled) for _ in range(_NUM_TRIES))]
        of_all = _exchange.all_gather(job, [one for at, one in own if at == index])
        results = [[*map(Result._make, some)] for some in of_all]
        subject = f"micro-batch {index} of step {batch._step} of epoch {batch._epoch}"
        if (fault := verdict.fault_in(results)) is None:
            ending.unexplained(job, verdict.without_fault(subject, results))
        # The survivors of a death are numbered anew, and the launcher knows their first numbers.
        numbers = _exchange.all_gather(job, podrun.init().instance)
        return fault._replace(instance=numbers[fault.instance]), subject

    def _hash(self, value: Any) -> Any:
        """Returns a number, or an array that a device may not have filled yet."""
        return checksums.whole(value)

    def _gpus(self, value: Any) -> Iterable[int]:
        return process.local_gpus()

    def _pickled(self, micro_batch: MicroBatch) -> bytes:
        return pickle.dumps(micro_batch, pickle.HIGHEST_PROTOCOL)

    def _result(self, index: int) -> Result:
        entries = sorted(self._hashes.pop(index).items())
        numbers = [(at, one if type(one) is int else one.tolist()) for at, (one, _) in entries]
        gpus = frozenset(gpu for _, (_, own) in entries for gpu in own)
        return Result(consistency.digest(numbers), gpus)

    def _compute_again(self, compute: Compute, pickled: bytes) -> tuple[int, Result]:
        micro_batch: MicroBatch = pickle.loads(pickled)
        self._hashes[micro_batch.index], self._is_computing_again = {}, True
        try:
            compute(micro_batch)
        finally:
            self._is_computing_again = False
        return micro_batch.index, self._result(micro_batch.index)

    def _exchange(self) -> list[Any]:
        """Sends the chosen micro-batches on, and returns those that this instance must compute."""
        job, distance, own = self._job, self._choice.distance, [*self._pickles.values()]
        if not distance:
            return own
        receiver, sender = ((job.instance + at) % job.num_instances for at in (distance, -distance))
        lens = _exchange.all_gather(job, [*map(len, own)])[sender]
        received, messenger = [bytearray(size) for size in lens], _background.messenger()
        transfers = [messenger.receive(job, one, sender, _TAG) for one in received]
        transfers += [messenger.send(job, bytearray(one), receiver, _TAG) for one in own]
        for transfer in transfers:
            transfer.wait(None)
        return received


@functools.cache
def _report_use(job: podrun.Job) -> None:
    if job.instance == 0:
        _native.report_audit(job)
