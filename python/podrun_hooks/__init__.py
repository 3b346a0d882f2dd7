"""Runs in every Python of a job, with or without podrun, and patches frameworks at their import.

The `podrun` binary embeds this folder. This file is compiled at every start, so it stays short and
imports next to nothing (not even `typing`). A patch is loaded only once its framework is.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These map a module's name to the `file.function` here that runs before, or after, its import.
_before = {"mpi4py.MPI": "mpi4py.report_import"}
_after = {
    "accelerate.state": "accelerate.use_cpu",
    "jax._src.clusters.cluster": "jax.join_job",
    "mpi4py.MPI": "mpi4py.guard_world",
    "torch.distributed.distributed_c10d": "torch.await_gloo_at_exit",
}
if "PODRUN_DEBUGGER" in os.environ:
    _after["pdb"] = "debugger.share_terminal"
if "PODRUN_CACHE" in os.environ:
    _after["jax._src.lru_cache"] = "jax.write_cache_atomically"
    _after["torch._inductor.cpp_builder"] = "torch.write_cache_atomically"
if "PODRUN_VERIFY_DIR" in os.environ:
    _after["keras.src.callbacks.callback_list"] = "verify.keras.record_fit"
    _after["optax"] = "verify.jax.record_optax"
    _after["podrun.jax._means"] = "verify.jax.record_podrun"
    _after["torch"] = "verify.torch.record_optimizers"
if "PODRUN_EXACT" in os.environ:
    _after["accelerate.accelerator"] = "exact.adapt_accelerator"
    _after["accelerate.state"] = "exact.join_before_accelerate"
    _after["lightning.pytorch.trainer.trainer"] = "exact.adapt_lightning"
    _after["pytorch_lightning.trainer.trainer"] = "exact.adapt_lightning"
    _after["torch.nn.parallel.distributed"] = "exact.refuse_ddp"
    _after["torch.optim.optimizer"] = "exact.refuse_other_training"
    _after["transformers.trainer"] = "exact.adapt_transformers"
    _after["transformers.training_args"] = "exact.answer_world_size"
_finding = set()  # type: set[str]


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "Any":
        if name not in _after or name in _finding:
            return None
        from importlib.util import find_spec

        # All the other finders are asked, since mpi4py has its own, which chooses among its builds.
        _finding.add(name)
        try:
            spec = find_spec(name)  # type: Any
        finally:
            _finding.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            _patch(_before.pop(name, None), name)
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                _patch(_after.pop(module.__name__, None), module.__name__, module)

            spec.loader.exec_module = exec_module
        return spec


def _patch(patch: "str | None", name: str, *arguments: object) -> None:
    """Runs `patch` for the module `name`. A failure is a warning, and never breaks the import."""
    from importlib import import_module

    try:
        if patch:
            file, _, function = patch.rpartition(".")
            getattr(import_module(f"{__name__}.{file}"), function)(*arguments)
            import_module(f"{__name__}.debug").debug("ran %s for %s", patch, name)
    except Exception as error:
        package = name.partition(".")[0]
        versions = (sys.modules.get(package), sys.modules.get(f"{package}.version"))
        version = next(filter(None, (getattr(one, "__version__", "") for one in versions)), "")
        sys.stderr.write(
            f"podrun: warning: {package} {version} runs without podrun's patch {patch} "
            f"({error!r}); upgrade podrun, or install a version that it supports\n"
        )


def install() -> None:
    """Adds the import hook, and dumps the stacks on the agent's signal, for a stall report."""
    import faulthandler

    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    try:
        signal, _, path = os.environ["PODRUN_STACKS"].partition(":")
        faulthandler.register(int(signal), os.open(path, os.O_WRONLY | os.O_APPEND))
    except (KeyError, OSError):
        pass
