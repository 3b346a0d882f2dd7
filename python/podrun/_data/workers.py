"""Where samples are loaded: in this process, or in workers that outlive a signal to the job."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from podrun._training import generators


class Workers:
    """None: all is loaded in this process. PyTorch's loader has real ones."""

    count = 0

    def load(self, loadable: Any, requests: Iterable[Any]) -> Generator[Any, None, None]:
        """`loadable[request]` for each request, in order."""
        return (loadable[request] for request in requests)

    def load_one(self, loadable: Any, request: Any) -> Any:
        """Apart from any pass."""
        with self.keeping_generators():
            return loadable[request]

    def restart(self) -> None:
        """Workers that stay between passes have an old copy of the data set."""

    @contextmanager
    def keeping_generators(self) -> Iterator[None]:
        if self.count:
            yield
        else:
            with generators.lock, generators.preserved():
                yield


def obey_only_the_parent() -> None:
    """A scheduler signals all of a job's processes, and the last step still needs its batch."""
    parent = os.getppid()
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def watch() -> None:
        while os.getppid() == parent:
            sent = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if sent and sent.si_pid == owner:
                break
        os._exit(0)

    # With a fork server, the process that owns this one is not its parent.
    owner = getattr(multiprocessing.parent_process(), "pid", parent)
    threading.Thread(target=watch, name="signals", daemon=True).start()
