"""The names of `popdist`. The getters work before `init`, under any launcher or none."""

import os
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import podrun
from podrun import _native

__all__ = [
    "checkNumIpusPerReplica",
    "execute_on_instances",
    "finalizeBackend",
    "getDeviceId",
    "getInstanceIndex",
    "getLocalInstanceIndex",
    "getNumInstances",
    "getNumIpusPerReplica",
    "getNumLocalReplicas",
    "getNumTotalReplicas",
    "getReplicaIndexOffset",
    "init",
    "initializeBackend",
    "isBackendInitialized",
    "isPopdistEnvSet",
    "isUniformReplicasPerInstance",
    "synchronize",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_INSTANCE, _INSTANCES, _ON_HOST = range(3)

_is_initialized = False
_subsets: dict[frozenset[int], podrun.Group | None] = {}


def _number(name: str, otherwise: int) -> int:
    return int(os.environ.get(name, otherwise))


def _place(name: str, part: int) -> int:
    """Other launchers set other variables, and give each instance one replica."""
    return int(os.environ.get(name) or _native.bare_place()[part])


def isPopdistEnvSet() -> bool:
    """Whether a launcher started this process."""
    return "POPDIST_NUM_TOTAL_REPLICAS" in os.environ or getNumInstances() > 1


def getInstanceIndex() -> int:
    """This instance's number."""
    return _place("PODRUN_INSTANCE", _INSTANCE)


def getNumInstances() -> int:
    """Instances in the job."""
    return _place("PODRUN_NUM_INSTANCES", _INSTANCES)


def getNumTotalReplicas() -> int:
    """Replicas in the job."""
    return _place("POPDIST_NUM_TOTAL_REPLICAS", _INSTANCES)


def getNumLocalReplicas() -> int:
    """Replicas of this instance."""
    return _number("POPDIST_NUM_LOCAL_REPLICAS", 1)


def getNumIpusPerReplica() -> int:
    """Devices of each replica."""
    return _number("POPDIST_NUM_IPUS_PER_REPLICA", 1)


def getReplicaIndexOffset() -> int:
    """The number of this instance's first replica."""
    return _place("POPDIST_REPLICA_INDEX_OFFSET", _INSTANCE)


def getLocalInstanceIndex() -> int:
    """This instance's number on its host."""
    return _place("POPDIST_LOCAL_INSTANCE_INDEX", _ON_HOST)


def isUniformReplicasPerInstance() -> bool:
    """Whether all instances have as many replicas."""
    return bool(_number("POPDIST_UNIFORM_REPLICAS_PER_INSTANCE", 1))


def checkNumIpusPerReplica(expected: int) -> bool:
    """Whether each replica has `expected` devices."""
    return getNumIpusPerReplica() == expected


def getDeviceId(ipusPerReplica: int = 0) -> int:
    """The number, on this host, of this instance's first device. 0 skips the check of the count."""
    if ipusPerReplica and not checkNumIpusPerReplica(ipusPerReplica):
        raise ValueError(
            f"the program needs {ipusPerReplica} devices per replica, and the job has "
            f"{getNumIpusPerReplica()}; run it with `--devices-per-replica {ipusPerReplica}`"
        )
    first = os.environ.get("PODRUN_DEVICES", "").partition(",")[0]
    return int(first.partition(":")[2] or getLocalInstanceIndex())


def init() -> None:
    """Joins the job."""
    global _is_initialized
    podrun.init()
    _is_initialized = True


def initializeBackend() -> None:
    """The same as `init`."""
    init()


def finalizeBackend() -> None:
    """Undoes `init`. There is nothing to free: an instance leaves the job when it exits."""
    global _is_initialized
    _is_initialized = False


def isBackendInitialized() -> bool:
    """Whether `init` has been called, and `finalizeBackend` not since."""
    return _is_initialized


def synchronize() -> None:
    """Returns once all instances have called it."""
    podrun.init().barrier()


def execute_on_instances(
    instances: Iterable[int],
    function: Callable[_Arguments, _Result],
    /,
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> _Result | None:
    """Calls `function` on `instances` only, and inside it, collectives span only them.

    The other instances get None at once.
    """
    job, chosen = podrun.init(), frozenset(instances)
    if chosen not in _subsets:
        _subsets[chosen] = _native.subset(job, chosen)
    subset = _subsets[chosen]
    if subset is None:
        return None
    before = _native.narrow(job, subset)
    try:
        return function(*args, **kwargs)
    finally:
        _native.narrow(job, before)
