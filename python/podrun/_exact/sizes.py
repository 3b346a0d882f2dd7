"""Works out the global batch, and the number of processes that the script is told of.

A script's batch is its batch size, times its accumulation, times its processes. So the global batch
fixes that number, and the layout does not.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import podrun
from podrun import _native
from podrun._checks import check_int
from podrun._exact.script_code import LIBRARIES

_RANKS = {"global_rank", "process_index"}


def _variable(name: str) -> int | None:
    return int(os.environ[name]) if os.environ.get(name) else None


def default_processes() -> int:
    first = _variable("PODRUN_SCRIPT_PROCESSES") or _native.first_instances()
    return first or podrun.init().num_instances


@dataclass(frozen=True)
class Sizes:
    micro_batch: int
    accumulation: int
    """The script's own."""
    global_batch: int

    @property
    def num_micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    def turns(self, num_micro_batches: int) -> int:
        """The batches that each of the script's processes would get of so many."""
        return -(-num_micro_batches * self.accumulation // self.num_micro_batches)

    @property
    def processes(self) -> int:
        processes, rest = divmod(self.num_micro_batches, self.accumulation)
        if rest:
            raise podrun.Error(
                "the script counts on its number of processes, and no whole number of them makes "
                f"a global batch of {self.global_batch}; give a multiple of its batch size times "
                f"its accumulation, {self.micro_batch * self.accumulation}"
            )
        return processes


class Request:
    """What the user has asked for, and what the script has been told so far."""

    def __init__(self, global_batch: int | None = None) -> None:
        self.global_batch = _variable("PODRUN_GLOBAL_BATCH_SIZE")
        self.micro_batch = _variable("PODRUN_MICRO_BATCH_SIZE")
        self.sizes: Sizes | None = None
        """Those of the training, once its loader is known."""
        self.is_split = False
        """Whether the script's batch size is that of all its processes, as by `split_batches`."""
        self._answers: dict[int, str] = {}
        self.ask_for(global_batch)

    def ask_for(self, global_batch: int | None) -> None:
        """Takes the argument of a class that the script has named."""
        if global_batch is None:
            return
        if (of_option := _variable("PODRUN_GLOBAL_BATCH_SIZE")) not in (None, global_batch):
            raise ValueError(
                f"the script gives global_batch_size={global_batch}, and the command "
                f"--global-batch-size {of_option}; drop one of them"
            )
        self.global_batch = check_int("global_batch_size", global_batch)

    def sizes_for(self, micro_batch: int | None, accumulation: int) -> Sizes | None:
        """Returns None if that takes a batch size, and none is known."""
        if self.global_batch is None:
            size = micro_batch or 1
            processes = 1 if self.is_split else default_processes()
            return Sizes(size, accumulation, size * accumulation * processes)
        if (known := micro_batch or self.micro_batch) is None:
            return None
        if self.micro_batch not in (None, known):
            raise podrun.Error(
                f"--micro-batch-size is {self.micro_batch}, but the script's batch size is "
                f"{known}; that option only says what the script will choose, so give that"
            )
        if self.global_batch % known:
            raise podrun.Error(
                f"the script's batch size of {known} does not divide the global batch of "
                f"{self.global_batch}; give a multiple of {known}, or change the batch size"
            )
        return Sizes(known, accumulation, self.global_batch)

    def settle(self, micro_batch: int | None, accumulation: int, saved: int | None = None) -> Sizes:
        """Fixes the sizes for a training. `saved` is the global batch of its checkpoint."""
        self.global_batch = self.global_batch or saved
        if (sizes := self.sizes_for(micro_batch, accumulation)) is None:
            raise podrun.Error(
                "the loader has a batch sampler, so podrun cannot tell how many of its batches "
                "make the global batch; give their usual size by --micro-batch-size"
            )
        if saved not in (None, sizes.global_batch):
            raise podrun.Error(
                f"the checkpoint has a global batch of {saved}, and its place in the data means "
                f"nothing with {sizes.global_batch}; give {saved}, or load only its weights"
            )
        for answer, site in self._answers.items():
            if answer != sizes.processes:
                raise podrun.Error(
                    f"{site} was told of {answer} processes, but a global batch of "
                    f"{sizes.global_batch} makes {sizes.processes}; run with --exact "
                    f"--global-batch-size {sizes.global_batch} --micro-batch-size "
                    f"{sizes.micro_batch}"
                )
        self._answers, self.sizes = {}, sizes
        return sizes

    def processes(self, real: int, caller: FrameType, guess: Callable[[], Sizes | None]) -> int:
        """Answers a question for the number of processes.

        The frameworks get `real`. So does a function that also asks for its rank, since that one
        shares out work.
        """
        if caller.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
            return real
        site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
        is_sharing = bool(_RANKS.intersection(caller.f_code.co_names))
        if is_sharing and self.sizes:
            return podrun.init().num_instances
        if (sizes := self.sizes or guess()) is None:
            if self._answers and not is_sharing:
                return next(iter(self._answers))
            raise podrun.Error(
                f"{site} asks for the number of processes, which follows from the global batch "
                "and the script's batch size, and podrun cannot tell that yet; give it by "
                "--micro-batch-size"
            )
        if is_sharing and sizes.processes != podrun.init().num_instances:
            raise podrun.Error(
                f"{site} asks for the number of processes and for its rank, as if to share out "
                "the data, which would follow the layout; give every instance all the data, since "
                "podrun shares it out"
            )
        if not self.sizes:
            self._answers.setdefault(sizes.processes, site)
        return sizes.processes
