"""Makes the processes that `podrun run` starts work as one.

    job = podrun.init()
    job.all_reduce(array)

`podrun.torch` trains PyTorch models. Nothing here imports a framework.
"""

from podrun._arguments import ArgumentParser
from podrun._log import Log
from podrun._native import (
    CheckpointError,
    Error,
    Group,
    Job,
    MismatchError,
    PeerLostError,
    __version__,
    init,
)
from podrun._saving.checkpoints import Checkpoints

__all__ = [
    "ArgumentParser",
    "CheckpointError",
    "Checkpoints",
    "Error",
    "Group",
    "Job",
    "Log",
    "MismatchError",
    "PeerLostError",
    "__version__",
    "init",
]
