"""Lets podrun ask this Python for its stacks, where it may not read them from outside, and watches
for the imports of mpi4py, JAX and Accelerate.

It takes itself off `sys.path`, and then runs any `sitecustomize` that it has hidden.
"""

import os
import sys

# To import typing would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any


def _answer_podrun() -> None:
    import faulthandler

    signal, _, path = os.environ["PODRUN_STACKS"].partition(":")
    faulthandler.register(int(signal), os.open(path, os.O_WRONLY | os.O_APPEND))


try:  # noqa: SIM105 - to import contextlib would slow every start
    _answer_podrun()
except (KeyError, OSError):
    pass


def _exit_at_once() -> None:
    try:
        sys.stdout.flush()
    finally:
        os._exit(1)


def _abort_after_exceptions() -> None:
    """Or mpi4py and JAX would wait at the exit for the other instances, which wait for this one."""
    usual = sys.excepthook

    def hook(
        kind: type[BaseException], error: BaseException, trace: "TracebackType | None"
    ) -> None:
        usual(kind, error, trace)
        if "mpi4py.MPI" in sys.modules and "OMPI_COMM_WORLD_SIZE" in os.environ:
            __import__("mpi4py.run").run.set_abort_status(1)
        jax = sys.modules.get("jax._src.distributed")
        if jax and jax.is_initialized() and not hasattr(sys, "ps1"):
            vars(jax)["shutdown"] = _exit_at_once

    sys.excepthook = hook


def _refuse_world_collectives(mpi: "Any") -> None:
    """Each instance is a world of one, where a sum over the job would be the instance's own."""

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(
            "MPI.COMM_WORLD holds only this instance, and not the job's others; give `podrun run "
            "--engine mpi` to make them ranks, or use MPI.COMM_SELF if they are to work alone"
        )

    words = ("bcast", "reduce", "gather", "scatter", "alltoall")
    calls = [name for name in dir(mpi.Intracomm) if any(word in name.lower() for word in words)]
    mpi.COMM_WORLD = type("World", (mpi.Intracomm,), dict.fromkeys(calls, refuse))(mpi.COMM_WORLD)


def _find_and_guard_mpi(name: str, path: "Any") -> "Any":
    """mpi4py has a finder of its own, which chooses among its builds."""
    others = [one for one in sys.meta_path if one is not _MpiWatch and hasattr(one, "find_spec")]
    spec: Any = next(filter(None, (one.find_spec(name, path) for one in others)), None)
    if spec:
        execute = spec.loader.exec_module

        def execute_and_guard(module: "Any") -> None:
            execute(module)
            _refuse_world_collectives(module)

        spec.loader.exec_module = execute_and_guard
    return spec


class _MpiWatch:
    """An import finder for `mpi4py.MPI` alone."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, *_: object, **__: object) -> "Any":
        is_rank = "OMPI_COMM_WORLD_SIZE" in os.environ and "PODRUN_MPI_FLAG" not in os.environ
        if name == "mpi4py.MPI" and is_rank:
            _abort_after_exceptions()
        elif name == "mpi4py.MPI":
            try:
                with open(os.environ["PODRUN_MPI_FLAG"], "ab") as flag:
                    flag.write(b"1")
            except (KeyError, OSError):
                return None
            return _find_and_guard_mpi(name, path)
        return None


def _tell_jax_the_interface() -> None:
    """Its Gloo would go by the host's name, which may resolve only to loopback."""
    import functools

    native, name = sys.modules.get("jaxlib._jax"), "make_gloo_tcp_collectives"
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if interface and hasattr(native, name):
        setattr(native, name, functools.partial(getattr(native, name), interface=interface))


class _JaxWatch:
    """Makes podrun the first launcher that `jax.distributed.initialize` asks for its numbers."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if not name.startswith("jax._src.clusters."):
            return
        base = getattr(sys.modules.get("jax._src.clusters.cluster"), "ClusterEnv", None)
        if base and not base._cluster_types:
            answers = {
                "is_env_present": lambda: "PODRUN_INSTANCE" in os.environ,
                "get_process_count": lambda: int(os.environ["PODRUN_NUM_INSTANCES"]),
                "get_process_id": lambda: int(os.environ["PODRUN_INSTANCE"]),
            }
            type("Podrun", (base,), {"name": "podrun", **answers})
            _abort_after_exceptions()
            _tell_jax_the_interface()


class _AccelerateWatch:
    """Without a GPU, each instance would train alone unless Accelerate is told to use the CPU."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        if name == "accelerate.state" and os.environ.get("PODRUN_DEVICES", "").startswith("cpu"):
            # PyTorch may know a kind of device that podrun does not.
            devices = getattr(sys.modules.get("torch"), "accelerator", None)
            if devices and not devices.is_available() and os.environ.get("WORLD_SIZE") != "1":
                os.environ.setdefault("ACCELERATE_USE_CPU", "true")


if "PODRUN_CACHE" in os.environ:
    __import__("podrun_whole_files")
if "PODRUN_PRELOAD" in os.environ:
    __import__(os.environ["PODRUN_PRELOAD"])
sys.meta_path[:0] = [_JaxWatch, _AccelerateWatch]
if "PODRUN_MPI_FLAG" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
    sys.meta_path.insert(0, _MpiWatch)

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if error.name != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
