"""Goes on after a peer's death: with the survivors, to a save or until its replacement has joined.

podrun's own collective calls lie in *units*, which can be repeated by whoever is left. The units
are numbered, so the launcher can tell which survivors stand at the same one.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias, TypeVar

from podrun import _exchange, _native
from podrun._debug import debug

if TYPE_CHECKING:
    from podrun._training.batch import Batch

_T = TypeVar("_T")
Purpose: TypeAlias = Literal["whole", "train", "await", "save", "join"]
"""What the present group is for. "join" is that of a replacement, which is alone until then."""
ENDED_SHORT = "the training ended before the replacement had joined"
SHARDED = "the dead instance held a part of the sharded state"
OWN_CALLS = (
    "the program or its framework makes collective calls of its own, which need all instances"
)


class Saver:
    """A loop whose state podrun can save."""

    def cannot_save(self) -> str | None:
        """Why the survivors lack a part of the state."""
        return None

    def on_regroup(self) -> None:
        pass

    def after_training(self) -> None:
        """Runs after each training unit."""

    def save_before_step(self) -> None:
        """Saves and ends, if the open step has changed nothing so far. A collective call."""


class _State:
    purpose: Purpose = "join" if _native.is_replacement() else "whole"
    number = 0
    """Counts the groups that this process has been in."""
    veteran = 0
    """The first member that is no replacement, and so holds what no checkpoint does."""
    saver: Saver | None = None
    thread = position = num_barriers = 0
    is_in_unit = is_spoiled = False
    is_sharded = False
    """Whether podrun has sharded a model, of which no survivor has the whole."""
    obstacle: str | None = None
    pending: _native.Job | None = None
    """The whole group, from the hand-over until all meet in it."""


state = _State()
on_loss: list[Callable[[], None]] = []
"""These run after a failed call, before the next group is asked for."""
on_move: list[Callable[[], None]] = []
"""These run once the instance is in a new group."""


def is_short() -> bool:
    """Whether the survivors train on, and have not handed their state over yet."""
    return state.purpose in ("train", "await") and state.pending is None


def forbid_in_place(why: str) -> None:
    state.obstacle = state.obstacle or why


def arm(saver: Saver) -> None:
    """From now on the survivors of a death go on. Call it where all instances are between steps."""
    if state.saver not in (None, saver):
        forbid_in_place("the program has several loops that save")
    elif state.saver is None and not state.is_sharded and _native.init().num_instances > 1:
        state.saver, state.thread = saver, threading.get_ident()
        state.num_barriers = _native.own_calls()[0]
        _native.report_can_regroup(_native.members(), True)


def disarm(saver: Saver) -> None:
    if state.saver is saver:
        state.saver = None
        forbid_in_place("a replacement would have to repeat an earlier training")
        # After an exception, the launcher must still let the others save.
        if sys.exception() is None:
            _native.report_can_regroup(_native.members(), False)


def repeat(unit: Callable[[], _T], before_again: Callable[[], None] = lambda: None) -> _T:
    """Runs `unit`, and again in a new group for as long as it loses a peer."""
    if not _is_armed():
        return unit()
    state.position += 1
    while True:
        state.is_in_unit = True
        try:
            return unit()
        except _native.PeerLostError as error:
            _regroup(error)
        finally:
            state.is_in_unit = False
        before_again()


def on_batch(batch: "Batch", unit: Callable[[], _T], is_training: bool = False) -> _T:
    """`repeat`, for a unit that works on this instance's share of `batch`."""
    uses = batch._uses

    def fitted() -> _T:
        batch._uses = uses
        batch._fit()
        return unit()

    result = repeat(fitted, _save_before_step if is_training else lambda: None)
    if is_training and state.saver:
        state.saver.after_training()
    return result


class once:
    """A block that trains and cannot be repeated. After a loss in it, survivors can only save."""

    def __init__(self, why: str) -> None:
        self._why = why
        forbid_in_place(why)

    def __enter__(self) -> None:
        self._is_unit = _is_armed()
        state.position += self._is_unit
        state.is_in_unit |= self._is_unit

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if not (self._is_unit and state.saver):
            return
        state.is_in_unit = False
        if isinstance(error, _native.PeerLostError):
            _regroup(error)
            _save_before_step()
            end(f"the open step may have changed the state, and {self._why}")
        elif error is None:
            state.saver.after_training()


def optional(check: Callable[[], None]) -> None:
    """Runs a collective `check`. A loss in it shows again in the next unit."""
    with suppress(*[_native.PeerLostError] * _is_armed()):
        check()


def end(outcome: int | str, obstacle: str | None = None) -> NoReturn:
    """Ends a survivor. `outcome` is the step that is saved, or why there is none."""
    if obstacle:
        _native.report_obstacle(_native.members(), obstacle)
    _native.report_last_save(_native.members(), outcome)
    state.saver = None
    raise SystemExit(1)


def end_if_short(saver: Saver, saved_step: int | None = None) -> None:
    """The rest of the program may need all instances, so a restart runs it."""
    if state.saver is saver and state.purpose != "whole":
        end(ENDED_SHORT if saved_step is None else saved_step, ENDED_SHORT)


def is_hand_over_due() -> bool:
    """Call it between steps, while the group is short. A collective call."""
    members = _native.members()
    is_ready = state.purpose == "await" or _native.are_replacements_ready(members)
    return (
        is_short() and repeat(lambda: any(_exchange.all_gather(members, is_ready))) and is_short()
    )


def hand_over(send: Callable[[_native.Group, int], object]) -> None:
    """Waits for the replacements. One instance calls `send`, with their group and its root."""
    state.position += 1
    answer = _native.ask_to_admit(state.position)
    if answer and answer[1] != "whole":
        _move_to(*answer)
    elif answer:
        state.pending = answer[0]
        optional(lambda: _transfer(answer[0], send))


def take_over(receive: Callable[[_native.Group, int], _T]) -> _T:
    """A replacement's side of `hand_over`. `receive` gets the group, and its root."""
    if not (answer := _native.ask_to_join()):
        raise SystemExit(1)
    state.pending = whole = answer[0]
    root, group = _donor(whole)
    assert group
    return receive(group, root)


def meet(own: Any = None, agree: Callable[[list[Any]], None] = lambda found: None) -> None:
    """Call it as a step begins. After a hand-over, all instances go on together from here.

    `agree` gets each instance's `own`.
    """
    if whole := state.pending:
        _move_to(whole, "whole")
        state.is_in_unit = True
        with suppress(_native.PeerLostError):
            positions, found = zip(*_exchange.all_gather(whole, (state.position, own)), strict=True)
            state.veteran = [bool(one) for one in positions].index(True)
            agree([*found])
            # Until here, a replacement would count as one that has fallen behind.
            state.position = max(positions)
        state.is_in_unit = False


def _transfer(whole: _native.Job, send: Callable[[_native.Group, int], object]) -> None:
    root, group = _donor(whole)
    if group:
        send(group, root)


def _donor(whole: _native.Job) -> tuple[int, _native.Group | None]:
    are_new = _exchange.all_gather(whole, state.purpose == "join")
    root, new = are_new.index(False), [at for at, is_new in enumerate(are_new) if is_new]
    return root, _native.subset(whole, [root, *new])


def _is_armed() -> bool:
    return bool(state.saver) and not state.is_in_unit and state.thread == threading.get_ident()


def _save_before_step() -> None:
    if state.purpose == "save" and state.saver:
        state.saver.save_before_step()


def _regroup(error: _native.PeerLostError) -> None:
    assert state.saver
    debug("unit %d has failed: %s", state.position, error)
    if pending := state.pending:
        _native.leave(pending)
    for call in on_loss:
        call()
    why = "a transfer between GPUs was cut off" if state.is_spoiled else state.saver.cannot_save()
    position = 0 if state.is_spoiled else state.position
    if not (answer := _native.ask_to_recover(position, str(error), why or _obstacle())):
        raise error
    if why:
        end(why)
    _move_to(*answer)


def _move_to(group: _native.Job, purpose: Any) -> None:
    _native.move_to(group)
    state.purpose, state.pending, state.veteran = purpose, None, 0
    state.number += 1
    for call in on_move:
        call()
    if state.saver:
        state.saver.on_regroup()


def _obstacle() -> str | None:
    barriers, others = _native.own_calls()
    if others or barriers > state.num_barriers:
        return OWN_CALLS
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized() and "podrun._exact.training" not in sys.modules:
        return "the program has a process group of its own, which needs all instances"
    if not _native.is_first_program(_native.members()):
        return "a replacement would have to run the script's earlier programs again"
    return state.obstacle
