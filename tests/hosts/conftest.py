import contextlib
import os
import warnings

import pytest
from cluster import Cluster, NoRights
from kubernetes import PROGRAMS, Kubernetes
from slurm import Slurm


def _start(stack, *arguments, **options):
    try:
        return stack.enter_context(Cluster(*arguments, **options))
    except NoRights as error:
        _not_tested(f"jobs on several hosts, because {error}")


def _not_tested(what):
    message = f"NOT TESTED: {what}"
    if os.environ.get("CI"):
        pytest.fail(message)
    warnings.warn(message, stacklevel=1)
    pytest.skip(message)


@pytest.fixture(scope="module")
def cluster():
    """Three nodes and a login host, for all tests of a file."""
    with contextlib.ExitStack() as stack:
        yield _start(stack, 3)


@pytest.fixture
def make_cluster():
    """Takes the arguments of Cluster. For tests that need other hosts, or that damage them."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: _start(stack, *arguments, **options)


@pytest.fixture(scope="module")
def slurm():
    """Like `cluster`, with Slurm and a shared home."""
    with contextlib.ExitStack() as stack:
        cluster = _start(stack, 3, shared_home=True)
        with Slurm(cluster):
            yield cluster


@pytest.fixture(scope="module")
def control_plane():
    if not PROGRAMS.exists():
        _not_tested(
            "jobs on Kubernetes, which scripts/setup installs only with micromamba or conda"
        )
    with contextlib.ExitStack() as stack, Kubernetes(_start(stack, 1)) as started:
        yield started
