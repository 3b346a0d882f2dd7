from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar, final, type_check_only

from numpy.typing import DTypeLike, NDArray
from typing_extensions import Buffer, disjoint_base

from podrun._values.encoding import Stored

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "DataOrder",
    "Error",
    "GradientSums",
    "Group",
    "Job",
    "Messenger",
    "Metrics",
    "MismatchError",
    "PeerLostError",
    "Saved",
    "Schedule",
    "Transfer",
    "__version__",
    "allows_threads",
    "bare_place",
    "before_collective",
    "check_may_call",
    "check_outside_micro_batch",
    "count_loading",
    "count_step",
    "first_instances",
    "init",
    "local_place",
    "mlperf_line",
    "narrow",
    "num_calls",
    "program_identity",
    "readers",
    "reduce_scatter",
    "replica_memory",
    "report_at",
    "report_exact",
    "report_memory_advice",
    "report_not_repeatable",
    "report_saved_path",
    "report_sharded",
    "report_software",
    "request_stop",
    "saved_path",
    "seed",
    "set_can_stop",
    "set_has_backlog",
    "set_in_micro_batch",
    "set_is_exiting",
    "set_sharded_among",
    "set_step",
    "set_stopped_by",
    "stop_request",
    "subset",
    "with_timeout",
]
__version__: str

@type_check_only
class _Tensor(Protocol):
    def __dlpack__(self) -> object: ...

_Array: TypeAlias = Buffer | _Tensor
_ArrayT = TypeVar("_ArrayT", bound=_Array)
_T = TypeVar("_T")

class Error(RuntimeError):
    """The job cannot be joined, or cannot go on."""

class MismatchError(Error):
    """The instances made different calls."""

class PeerLostError(Error):
    """An instance that a call needs has ended."""

class CheckpointError(Error):
    """A checkpoint cannot be saved or loaded."""

@disjoint_base
class Group:
    """Instances that make collective calls together: the same calls, in the same order."""

    @property
    def members(self) -> list[int]:
        """The members' instance numbers, in ascending order."""
    def barrier(self) -> None:
        """Returns once every member has called it."""
    def all_reduce(
        self, array: _ArrayT, op: Literal["sum", "mean", "min", "max"] = "sum"
    ) -> _ArrayT:
        """Combines all members' arrays in place, and returns `array`."""
    def broadcast(self, array: _ArrayT, root: int = 0) -> _ArrayT:
        """Fills `array` with that of instance `root`, and returns it."""
    def all_gather(self, array: _ArrayT) -> _ArrayT:
        """Returns a new array, whose first axis runs over the members' arrays."""
    def broadcast_object(self, value: _T, root: int = 0) -> _T:
        """Returns the `value` of instance `root`, which travels pickled."""
    def all_gather_object(self, value: _T) -> list[_T]:
        """Returns a list of the members' values, which travel pickled."""
    def shared_zeros(
        self, shape: int | Sequence[int], dtype: DTypeLike | None = None
    ) -> NDArray[Any]:
        """Returns zeros in shared memory, where `all_reduce` needs no copy. All members call it."""
    def subgroup(self, instances: Iterable[int]) -> Group | None:
        """Makes a group of `instances`. All members call this; those who are left out get None."""

@final
class Job(Group):
    """This instance's handle on its job, and the `Group` of all instances."""

    @property
    def instance(self) -> int:
        """This process's number."""
    @property
    def num_instances(self) -> int:
        """Processes in the job."""
    @property
    def num_replicas(self) -> int:
        """Copies of the model in the job."""
    @property
    def replicas(self) -> range:
        """The replicas that this instance runs."""
    @property
    def devices_per_replica(self) -> int:
        """GPUs, or shares of the cores, that each replica has."""
    @property
    def threads_per_replica(self) -> int:
        """Compute threads of each replica: 1, unless the user chose."""
    def report(self, **metrics: float) -> None:
        """Adds named numbers to the job's record. Those of instance 0 are kept."""

def init(num_replicas: int | None = None) -> Job:
    """Joins the job that `podrun run`, `mpirun`, `srun` or `torchrun` started. Later calls return
    the same job.

    Without a launcher the job is one instance. Unless `podrun run` has set it, `num_replicas` is
    the number of replicas in the job (by default, one for each instance).
    """

# The rest is for podrun's own adapters.

def subset(
    parent: Group, instances: Iterable[int], timeout: timedelta | None = None
) -> Group | None: ...
def narrow(group: Group, to: Group) -> Group: ...
def with_timeout(group: Group, timeout: timedelta) -> Group: ...
def reduce_scatter(
    group: Group, array: _Array, op: Literal["sum", "mean", "min", "max"]
) -> None: ...
def allows_threads(group: Group) -> bool: ...
def set_has_backlog(has_backlog: bool) -> None: ...
def set_is_exiting(is_exiting: bool) -> None: ...
def before_collective(members: int) -> None: ...
def set_sharded_among(instances: int) -> None: ...
def report_sharded(job: Job) -> None: ...
def report_memory_advice(job: Job, advice: str) -> None: ...
def check_may_call() -> None: ...
def local_place(job: Job) -> tuple[int, int]: ...
def bare_place() -> tuple[int, int, int]: ...
def report_at(job: Job, step: int, metrics: list[tuple[str, float]]) -> None: ...
def replica_memory(job: Job) -> int: ...
def mlperf_line(job: Job, key: str, details: str) -> str | None: ...
def count_step(job: Job) -> None: ...
def count_loading(job: Job, nanos: int) -> None: ...
def report_not_repeatable(job: Job, reason: str) -> None: ...
def report_software(job: Job, name: str, version: str) -> None: ...
def request_stop(job: Job, signal: int) -> bool: ...
def stop_request(job: Job) -> int: ...
def set_can_stop(job: Job, can_stop: bool) -> None: ...
def set_stopped_by(job: Job, signal: int) -> None: ...
def set_step(job: Job, step: int, steps_made: int) -> None: ...
def first_instances() -> int: ...
def program_identity(job: Job) -> tuple[str, bool]: ...
def saved_path(training: int) -> str | None: ...
def report_saved_path(job: Job, training: int, path: str) -> None: ...
def report_exact(job: Job) -> None: ...
def num_calls() -> int: ...
def set_in_micro_batch(is_inside: bool) -> bool: ...
def check_outside_micro_batch() -> None: ...
def seed(
    seed: int, purpose: Literal["sampling", "computing", "loading"], position: Sequence[int]
) -> int: ...
def readers(num_shards: int, num_micro_batches: int) -> list[tuple[range, range]]: ...

@final
class Messenger:
    def __new__(cls, job: Job) -> Self: ...
    def send(self, group: Group, array: _Array, to: int, tag: int) -> Transfer: ...
    def receive(self, group: Group, array: _Array, sender: int | None, tag: int) -> Transfer: ...
    def close(self, grace: timedelta) -> None: ...

@final
class Transfer:
    def is_over(self) -> bool: ...
    def wait(self, limit: timedelta | None) -> int | None: ...

@final
class Saved:
    @property
    def text(self) -> str: ...
    def read_own(self, name: str, offset: int, out: _Array) -> None: ...
    def read(self, name: str, offset: int, out: _Array) -> None: ...

@final
class Checkpoints:
    @staticmethod
    def open(
        job: Job,
        directory: str,
        start_from: str | None,
        every: tuple[int, int] | timedelta,
        keep: int,
        is_on_all_instances: bool,
        settings: dict[str, str],
    ) -> tuple[Checkpoints, Saved | None]: ...
    @staticmethod
    def steps(job: Job, directory: str) -> list[int]: ...
    @staticmethod
    def load(job: Job, directory: str, step: int | None) -> tuple[int, Saved] | None: ...
    def step(self) -> int: ...
    def count_step(self) -> bool: ...
    def is_due_next(self) -> bool: ...
    def is_stopping(self) -> bool: ...
    def write(
        self, snapshot: Callable[[], tuple[str, list[Stored]]], is_sharded: bool, is_temporary: bool
    ) -> None: ...
    def save(self, snapshot: Callable[[], tuple[str, list[Stored]]], is_sharded: bool) -> None: ...
    def close(self) -> None: ...

@final
class DataOrder:
    def __new__(
        cls, num_samples: int, global_size: int, micro_size: int, seed: int | None
    ) -> Self: ...
    @property
    def steps_per_epoch(self) -> int: ...
    def size(self, step: int) -> tuple[int, int]: ...
    def samples(self, epoch: int, step: int, micro_batch: int) -> list[int]: ...

@final
class Metrics:
    def __new__(cls, len: int) -> Self: ...
    def add(self, values: Sequence[float]) -> None: ...
    @staticmethod
    def totals(
        group: Group, all: Sequence[Metrics], counts: Sequence[int] = ...
    ) -> tuple[list[list[float]], list[int]]: ...

@final
class Schedule:
    def __new__(cls, job: Job, num_micro_batches: int, is_exact: bool = True) -> Self: ...
    @property
    def num_micro_batches(self) -> int: ...
    def shares(self) -> list[range]: ...
    def additions(self) -> list[list[tuple[int, int]]]: ...
    def parts(self) -> list[tuple[int, int]]: ...
    def merges_in_order(self) -> list[int]: ...
    def cost_note(self) -> str | None: ...

@final
class GradientSums:
    def __new__(
        cls,
        job: Job,
        lens: Sequence[int],
        longest: Schedule,
        is_double: bool,
        usual_slots: int | None = None,
    ) -> Self: ...
    def begin(self, num_micro_batches: int) -> None: ...
    def contribute(
        self, micro_batch: int, gradients: Sequence[tuple[int, _Array | None]]
    ) -> None: ...
    def finish(self) -> None: ...
    def divide(self, parameter: int, divisor: float, output: _Array) -> None: ...
    def end(self) -> None: ...
