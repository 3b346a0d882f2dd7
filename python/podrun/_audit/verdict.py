"""Says who is to blame for results that differ. Pure."""

from typing import NamedTuple


class Result(NamedTuple):
    """One computation of a micro-batch."""

    digest: int
    gpus: frozenset[int]
    """Where it was computed, by place among the GPUs that the instance sees."""


class Fault(NamedTuple):
    instance: int
    gpus: frozenset[int]


def fault_in(results: list[list[Result]]) -> Fault | None:
    """Returns the one instance without which all results are equal. Each has several."""
    seen = [{one.digest for one in own} for own in results]
    faults = []
    for right in {digest for own in seen if len(own) == 1 for digest in own}:
        odd = [instance for instance, own in enumerate(seen) if own != {right}]
        if len(odd) == 1:
            wrong = [one.gpus for one in results[odd[0]] if one.digest != right]
            faults.append(Fault(odd[0], frozenset().union(*wrong)))
    # Two instances that each repeat their own result accuse each other.
    return faults[0] if len(faults) == 1 else None


def without_fault(subject: str, results: list[list[Result]]) -> str:
    """Returns the cause and the fix, where no one instance is to blame."""
    if len(results) == 1:
        return (
            f"{subject} gave other bits when it was computed again, so the program does not repeat "
            "or the device is faulty; only a second instance can tell which"
        )
    if any(len({one.digest for one in own}) > 1 for own in results):
        return not_repeating(subject)
    if len(results) == 2:
        return (
            f"both instances repeat their own result for {subject}, and these differ, so one's "
            "device is wrong every time or the program depends on the instance; --audit needs "
            "three instances to tell which"
        )
    return (
        f"the program does not repeat: the result for {subject} depends on the instance; compute "
        "it only from the model and the micro-batch, on devices of one kind, or drop --audit"
    )


def not_repeating(subject: str) -> str:
    return (
        f"the program does not repeat: {subject} gave other bits on several instances when it was "
        "computed again; draw only from the global random generators and use deterministic "
        "kernels, which `podrun verify` checks, or drop --audit"
    )
