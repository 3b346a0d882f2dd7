"""What a call of the back end "podrun" returns: PyTorch's `Work`, with its names and arguments."""

import concurrent.futures
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

import podrun
from podrun import _native
from podrun._patches import torch as patches


class CollectiveWork(dist.Work):
    """Without an `outcome`, the call is complete."""

    def __init__(
        self, outputs: list[Tensor], outcome: concurrent.futures.Future[None] | None = None
    ) -> None:
        super().__init__()
        self._outputs, self._outcome = outputs, outcome

    def is_completed(self) -> bool:
        return self._outcome is None or self._outcome.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._outcome is not None:
            try:
                self._outcome.result(timeout.total_seconds() if timeout else None)
            except TimeoutError:
                raise _not_complete(timeout) from None
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        end = torch.futures.Future[None]()
        if self._outcome is None:
            end.set_result(None)
        else:
            self._outcome.add_done_callback(lambda _: end.set_result(None))
            # DDP waits in C++, which is deaf to Ctrl-C and drops an error's type. So we wait first.
            patches.after_this_backward_pass(self.wait)
        # Only an error that a callback raises reaches C++; that of `set_exception` does not.
        return end.then(lambda _: self.result())


class TransferWork(dist.Work):
    """A send or a receive. If that fills a `copy`, it is copied to `tensor` at the end."""

    def __init__(
        self,
        transfer: _native.Transfer,
        members: list[int],
        tensor: Tensor,
        copy: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._transfer, self._members, self._tensor, self._copy = transfer, members, tensor, copy

    def is_completed(self) -> bool:
        if not self._transfer.is_over():
            return False
        self._deliver()
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._peer(timeout)
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._tensor]

    def _source_rank(self) -> int:
        return self._members.index(self._peer(None))

    source_rank = _source_rank

    def _peer(self, timeout: timedelta | None) -> int:
        peer = self._transfer.wait(timeout or None)
        if peer is None:
            raise _not_complete(timeout)
        self._deliver()
        return peer

    def _deliver(self) -> None:
        if self._copy is not None:
            with torch.inference_mode():
                self._tensor.copy_(self._copy)
            self._copy = None


def _not_complete(timeout: timedelta | None) -> podrun.Error:
    return podrun.Error(
        f"the call is not complete after {timeout}; it goes on, so wait again, or for longer"
    )
