"""Makes `save_state` and `load_state` hold for any number of instances."""

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from podrun import _phases
from podrun._exact.training import check_outlasts_pod
from podrun._patches import accelerate as patches
from podrun._patches import wrap
from podrun._training import messages
from podrun.accelerate._resume import Place
from podrun.accelerate._script import Script
from podrun.torch._sharding.tensor import with_whole_state

_FILE = "podrun.json"


class Checkpoints:
    def __init__(self, script: Script) -> None:
        self._script, self._accelerator = script, script.accelerator
        self._last: str | None = None
        self._last_step = 0
        if script.accelerator.project_configuration.automatic_checkpoint_naming:
            check_outlasts_pod(script.accelerator.project_dir)
        script.stop_if_asked = self.stop_if_asked
        for name in ("save", "save_model", "save_state", "load_state"):
            setattr(script.accelerator, name, with_whole_state(getattr(script.accelerator, name)))
        wrap(script.accelerator, "save_state", self._save)
        wrap(script.accelerator, "load_state", self._load)

    def _save(
        self, original: Callable[..., Any], output_dir: Any = None, *given: Any, **options: Any
    ) -> Any:
        """It makes no collective call, since scripts call it in any turn, or on one process."""
        script, accelerator = self._script, self._accelerator
        settings = accelerator.project_configuration
        is_writer_of_host = settings.save_on_each_node and accelerator.is_local_main_process
        if not (accelerator.is_main_process or is_writer_of_host):
            settings.iteration += 1
            self._last, self._last_step = output_dir and os.fspath(output_dir), script.step
            return output_dir and Path(output_dir)
        if not settings.automatic_checkpoint_naming:
            check_outlasts_pod(output_dir)
        with script.training, patches.one_process(is_first=True), _phases.saving():
            folder = original(output_dir, *given, **options)
        state = {
            "step": script.step,
            "global_batch_size": (main := script.main_data()) and script.sizes(main).global_batch,
            "loaders": [
                {"seed": one.seed, "epoch": one.epoch, "place": one.place} for one in script.data
            ],
            "is_of_signal": script.training.must_stop,
        }
        Path(folder, _FILE).write_text(json.dumps(state))
        self._last, self._last_step = os.fspath(folder), script.step
        script.training.note_checkpoint(folder)
        return folder

    def _load(self, original: Callable[..., None], *given: Any, **options: Any) -> None:
        def note_folder(_: object, folder: str) -> None:
            self._last = os.fspath(folder)

        hook, script = self._accelerator.register_load_state_pre_hook(note_folder), self._script
        with hook, patches.one_process(is_first=True):
            original(*given, **options)
        if (settings := self._accelerator.project_configuration).automatic_checkpoint_naming:
            # Accelerate would start at 0 again, and take the highest number for the newest.
            folders = Path(settings.project_dir, "checkpoints").glob("checkpoint_*")
            numbers = (it for one in folders for it in re.findall(r"_(\d+)$", one.name))
            settings.iteration = max([settings.iteration, *(int(one) + 1 for one in numbers)])
        if not (self._last and (file := Path(self._last, _FILE)).exists()):
            return
        state = json.loads(file.read_bytes())
        script.step, script.saved_global_batch = state["step"], state["global_batch_size"]
        script.request.sizes, self._last_step = None, script.step
        for data, saved in zip(script.data, state["loaders"], strict=False):
            data.seed, data.epoch = saved["seed"], saved["epoch"]
            data.place = saved["place"] and Place(*saved["place"])
            data.loaded = data.place and (data.place, state["is_of_signal"])

    def warn_unless_resumed(self) -> None:
        """podrun cannot load it, since the loop's counters are the script's own."""
        if (newest := self._script.training.newest_checkpoint) and not self._last:
            messages.warn(
                f"the restarted script trains from the start; to go on, let it call `load_state` "
                f"on its newest checkpoint, {newest}"
            )

    def _new_folder(self) -> Path:
        """It continues the script's own names, if those count steps or batches."""
        step, accelerator = self._script.step, self._accelerator
        last = Path(self._last or Path(accelerator.project_dir or ".", "step_0"))
        prefix, number = re.findall(r"(?s)^(.*?)(\d*)$", last.name)[0]
        for factor in (1, accelerator.gradient_accumulation_steps) * ("epoch" not in prefix):
            if self._last and number and int(number) == self._last_step * factor:
                width = len(number) if number.startswith("0") else 0
                return last.with_name(prefix + str(step * factor).zfill(width))
        # The script's own `step_N` may count something else, and must not be overwritten.
        return last.with_name(f"{'podrun_' * bool(self._last and prefix == 'step_')}step_{step}")

    def stop_if_asked(self) -> None:
        script, accelerator = self._script, self._accelerator

        def save() -> str:
            with patches.as_member():
                folder = accelerator.save_state(self._new_folder())
                if accelerator.is_main_process:
                    print(f"podrun: to go on, give `load_state` {folder}", file=sys.stderr)
            return str(folder)

        script.training.between_steps(save, False)
