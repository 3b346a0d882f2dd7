"""Takes a resumed run from the opening of its checkpoint to its first step.

On the way, the program runs the code above its inner loop again: it resets a sum, lowers a rate, or
draws a number. The checkpoint holds the effects of that already, so they are undone.
"""

from typing import Any

import podrun
from podrun import _exchange
from podrun._data.loader import BaseLoader
from podrun._data.position import Pass
from podrun._debug import debug
from podrun._saving import outer_loop
from podrun._saving.parts import Fingerprints
from podrun._saving.state import State
from podrun._training import messages
from podrun._training.batch import Batch
from podrun._values.attributes import differences
from podrun._values.decoding import Decoder
from podrun._values.encoding import fingerprint

NAME = "podrun.loop"


class Resume:
    def __init__(self, job: podrun.Job, state: State, decoder: Decoder, is_own: bool) -> None:
        """Unless `is_own`, the checkpoint may be of another program."""
        self._job, self._state, self._decoder, self._is_own = job, state, decoder, is_own
        self.record: dict[str, Any] = decoder.decode(decoder.tree.get(NAME, {}))
        self.is_in_epoch: bool = self.record.get("is_in_epoch", False)
        """Whether the start of the epoch had run before the save."""
        state.unlisted.is_restored = is_own and bool(self.record)
        self._waiting = state.restore(decoder, may_wait=self.is_in_epoch)
        debug("resuming from a save at the point %r of the loop", self.record.get("point"))
        self._fingerprints: Fingerprints = {}
        self._rewound: set[str] = set()
        self._is_in_loop = self._has_had_pass = False
        self.is_step_read = False
        self._passes: list[Pass] = []

    @property
    def is_unfinished(self) -> bool:
        return self.is_in_epoch or bool(self._waiting)

    def begin(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        # Rewind only if a later call is sure to put the saved values back before they are needed.
        if self.record.get("asks_for_epoch"):
            self._rewind(self.record["first_inputs"])
        elif self.is_in_epoch and self.record["point"] != "end":
            self._rewind(self.record["first_inputs"] | self.record["inputs"])

    def begin_loop(self) -> None:
        """Runs when the program reads `loader.epoch`. Its deliberate changes until here stay."""
        if self.record and not self._is_in_loop:
            self._is_in_loop = True
            self._undo(set(self.record["before_loop"]), is_at_loop=False)
            self._rewind(self.record["inputs"] if self.is_in_epoch else {})

    def before_pass(self, loader: BaseLoader) -> None:
        """A program that counts the epochs itself may come back to the one that had just ended."""
        position, ended = loader._position, self.record.get("ended")
        if ended and position.resumed_at == (ended[0] + 1, 0) and position.start == (ended[0], 0):
            position.go_to((ended[0], ended[1]))

    def on_pass(self, loader: BaseLoader, begun: Pass, is_for_loop: bool) -> None:
        self._passes.append(begun)
        resumed_at = loader._position.resumed_at
        is_resumed_pass = resumed_at == (begun.epoch, begun.first_step)
        if is_for_loop and loader._position.is_trained and is_resumed_pass:
            self._check_outer_loop(begun.epoch)
        if loader._position.is_trained and resumed_at and begun.epoch > resumed_at[0]:
            # The rest of the saved epoch had nothing to train on, and what has run since is new.
            self.is_in_epoch = False
        if loader._position.is_trained or resumed_at is None:
            self._has_had_pass = True
            # Only a `for` statement is known to be above all the code of a step.
            if self.is_in_epoch and (is_for_loop or self.record["point"] != "end"):
                self._undo_start_of_epoch()

    def on_training(self, loader: BaseLoader, of_pass: Pass, batch: Batch) -> None:
        point = self.record.get("point")
        resumed_at = loader._position.resumed_at or (of_pass.epoch, 0)
        is_undo_due = self.is_in_epoch and point != "end" and not self._has_had_pass
        if is_undo_due or (point == "use" and of_pass.epoch == resumed_at[0]):
            self._undo_start_of_epoch()
        if self.record and self._is_own:
            self._check_place(loader, of_pass, batch)
        if missing := sorted(self._waiting - {part.name for part in self._state.listed()}):
            raise podrun.CheckpointError(
                f"the saved run had added {missing[0]!r} to its state, and this run has not; "
                "add it before the checkpoint is opened, or in every epoch that is to have it"
            )

    def end_without_step(self) -> None:
        """Undoes what a finished run changed between its loops when it was started again."""
        if self._is_in_loop and self.record["point"] == "end":
            self._undo(set(self.record["ever_changed"]), is_at_loop=False)

    def finish(self) -> None:
        self._state.restore_again(self._decoder, self._rewound, self._waiting)
        self._state.unlisted.forget_trained()

    def _rewind(self, inputs: dict[str, Any]) -> None:
        """Sets `inputs`, so that the code which runs again draws and counts as it did before."""
        self._rewound = set(inputs)
        for part in self._state.parts():
            part.set_inputs(inputs)

    def _check_rewound(self, now: Fingerprints) -> None:
        at_start, inputs = self.record["at_start"], self.record["inputs"]
        present = self._state.inputs()
        for label in sorted(self._rewound & present.keys() & inputs.keys()):
            is_unused = fingerprint(present[label]) == fingerprint(inputs[label])
            differs = not is_unused and at_start.get(label, now.get(label)) != now.get(label)
            if type(inputs[label]) is int:
                if is_unused and not self._is_in_loop:
                    raise podrun.CheckpointError(
                        f"the saved run raised {label} at the start of each epoch, and this run "
                        "has not; start the loop at `loader.epoch`"
                    )
            elif differs and self._job.instance == 0:
                messages.not_repeatable(
                    "the program draws random numbers both above and below its inner loop or its "
                    "step, so those above differ after this resume; keep what it draws in the state"
                )

    def _undo_start_of_epoch(self) -> None:
        changed = self.record["changed"]
        if changed is None:
            self._undo(None, is_at_loop=True)
        else:
            before = () if self._is_in_loop else self.record["before_loop"]
            self._undo({*changed, *self.record["after_step"], *before}, is_at_loop=True)

    def _undo(self, expected: set[str] | None, is_at_loop: bool) -> None:
        """Restores what changed again. `expected` is what the saved run changed here, if known."""
        state, now = self._state, self._state.fingerprints()
        at_start = self.record["at_start"] if is_at_loop else {}
        if is_at_loop and self.record["changed"] is not None:
            self._check_rewound(now)
        own = differences(self._fingerprints, now)
        if expected is not None:
            own = {one for one in own if one in expected or at_start.get(one, -1) == now.get(one)}
        automatic = {part.name for part in state.parts() if part.is_automatic}
        labels = set().union(*_exchange.all_gather(self._job, own))
        rewound, self._rewound = self._rewound, set()
        names = self._waiting & {part.name for part in state.listed()} if is_at_loop else set()
        debug("restoring again, after code that ran twice: %s", sorted(labels | rewound | names))
        state.restore_again(self._decoder, labels | automatic | rewound, names)
        self._waiting -= names
        self._fingerprints = state.fingerprints()
        if shown := sorted(labels - automatic - names - rewound):
            messages.note(
                f"the program changed {', '.join(shown[:4])} again on its way to the first step, "
                "so the saved value was put back; to change it for good, do so before the loop"
            )

    def _check_outer_loop(self, epoch: int) -> None:
        is_asked = self.is_step_read or any(one._is_epoch_read for one in self._state.loaders())
        if is_asked or not (epoch and self._is_own and self.record.get("point", "end") != "end"):
            return
        counts = (one for one in self._state.inputs().values() if type(one) is int)
        has_own_count = any(one in (epoch, epoch + 1) for one in counts)
        if not has_own_count and (place := outer_loop.fixed_count()):
            raise podrun.CheckpointError(
                f"the checkpoint goes on in epoch {epoch}, and the loop at {place} would make all "
                "its epochs once more; start it at `loader.epoch`"
            )

    def _check_place(self, loader: BaseLoader, of_pass: Pass, batch: Batch) -> None:
        saved, found = loader._position.resumed_at, (of_pass.epoch, batch._step)
        # The program may have kept batches from before, and picks among them itself.
        is_kept = of_pass.is_closed and of_pass not in self._passes
        if saved is None or is_kept or of_pass.is_cycled or loader._reuse.num_rewinds:
            return
        places = "step {1} of epoch {0}".format
        if found < saved:
            raise podrun.CheckpointError(
                f"the checkpoint goes on at {places(*saved)}, and the program trains on "
                f"{places(*found)} again; start the loop at `loader.epoch`, and iterate the "
                "loader only once the checkpoints are open"
            )
        is_skipped_twice = saved[1] and found == (saved[0], 2 * saved[1])
        if is_skipped_twice and loader not in self._state.listed_loaders():
            raise podrun.CheckpointError(
                f"the loader went on at {places(*saved)}, and the program has skipped as many "
                "batches again; leave the skipping to the loader"
            )
