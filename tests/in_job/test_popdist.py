"""PopDist's calls: alone, or on 3 instances with 4 replicas of 2 devices."""

import importlib
import os

import numpy as np
import pytest

import podrun
import podrun.horovod as hvd
import popdist

IS_LAUNCHED = "PODRUN_INSTANCE" in os.environ
ME, N = int(os.environ.get("PODRUN_INSTANCE", 0)), 3 if IS_LAUNCHED else 1


@pytest.mark.parametrize("module", [popdist, popdist.popdist_core])
def test_the_getters_work_before_init(module):
    launched = {
        "isPopdistEnvSet": (False, True),
        "getInstanceIndex": (0, ME),
        "getLocalInstanceIndex": (0, ME),
        "getNumInstances": (1, 3),
        "getNumTotalReplicas": (1, 4),
        "getNumLocalReplicas": (1, [2, 1, 1][ME]),
        "getReplicaIndexOffset": (0, [0, 2, 3][ME]),
        "getNumIpusPerReplica": (1, 2),
        "getDeviceId": (0, [0, 4, 6][ME]),
        "isUniformReplicasPerInstance": (True, False),
        "isBackendInitialized": (False, False),
    }
    for name, values in launched.items():
        assert repr(getattr(module, name)()) == repr(values[IS_LAUNCHED]), name
    assert module.checkNumIpusPerReplica(2) is IS_LAUNCHED
    with pytest.raises(ValueError, match="--devices-per-replica 8"):
        module.getDeviceId(8)


@pytest.mark.parametrize("start", [popdist.init, popdist.initializeBackend])
def test_the_back_end_starts_and_ends(start):
    start()
    assert popdist.isBackendInitialized()
    popdist.synchronize()
    popdist.finalizeBackend()
    assert not popdist.isBackendInitialized()


def test_horovod_knows_its_place():
    hvd.init()
    assert (hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size()) == (ME, N, ME, N)


def test_collectives_inside_execute_on_instances_span_the_subset():
    def work(value, *, function):
        popdist.synchronize()
        return function(hvd.allreduce(value)), podrun.init().all_gather_object(ME)

    chosen = {0, N - 1}
    for _ in range(2):
        result = popdist.execute_on_instances(chosen, work, np.array(2.0**ME), function=float)
        expected = (sum(2**one for one in chosen) / len(chosen), sorted(chosen))
        assert result == (expected if ME in chosen else None)
    assert hvd.allreduce(np.ones(1), op=hvd.Sum) == N


def test_the_whole_job_is_back_after_an_exception():
    if ME == 0:
        with pytest.raises(ZeroDivisionError):
            popdist.execute_on_instances({0}, lambda: 1 / 0)
    assert podrun.init().all_gather_object(ME) == list(range(N))
    with pytest.raises(ValueError, match="instance 9 is no member"):
        popdist.execute_on_instances({0, 9}, print)


@pytest.mark.parametrize(
    "name",
    [
        "tensorflow.set_ipu_config",
        "poptorch.Options",
        "popart.configureSessionOptions",
        "popart.getDevice",
    ],
)
def test_the_ipu_helpers_name_what_to_use(name):
    module, helper = name.split(".")
    with pytest.raises(NotImplementedError, match=rf"{name} configures an IPU.* podrun\.\w"):
        getattr(importlib.import_module(f"popdist.{module}"), helper)(None, ipus_per_replica=1)
